"""Hub ids, through a real server and against a stand-in for the hub on loopback. No worker starts."""

import hashlib
import json
from functools import partial

import pytest

from tests.support.origins import CHECKPOINT, Site, files_in
from tests.support.server import Server, write_properties

TOKEN = "hf_secret"


class Hub(Site):
    def publish(self, repository, files, revision="main", private=False):
        commit = hashlib.sha1(f"{repository}{revision}".encode()).hexdigest()
        about = json.dumps({"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]})
        tree = [
            {"type": "file", "path": name, "size": len(text), "oid": hashlib.sha1(text.encode()).hexdigest()}
            for name, text in files.items()
        ]
        api = f"/api/models/{repository}"
        pages = {f"{api}/tree/{commit}": json.dumps(tree), **({api: about} if revision == "main" else {})}
        for name in (revision, commit):
            pages[f"{api}/revision/{name}"] = about
            pages |= {f"/{repository}/resolve/{name}/{file}": text for file, text in files.items()}

        def send(text, exchange):
            if private and exchange.headers["authorization"] != f"Bearer {TOKEN}":
                self.refuse("RepoNotFound", exchange)
            else:
                exchange.send_file(text, headers={"X-Repo-Commit": commit})

        self.pages |= {path: partial(send, text) for path, text in pages.items()}
        return f"models--{repository.replace('/', '--')}/snapshots/{commit}"

    def refuse(self, code, exchange):
        exchange.answer(404, {"X-Error-Code": code, "Content-Length": 0})


@pytest.fixture(scope="module")
def hub():
    with Hub() as hub:
        yield hub


@pytest.fixture(scope="module")
def server(tmp_path_factory, hub):
    home = tmp_path_factory.mktemp("home")
    variables = {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(home / "hf"),
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_TOKEN": TOKEN,
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_XET": "1",
        "SERVING_MIN_WORKERS": "0",
    }
    with Server(home, variables=variables) as server:
        yield server.ready()


def load(server, model_id, **options):
    """Why it failed, if it did."""
    options = {f"option.{key}": value for key, value in {"model_id": model_id, **options}.items()}
    write_properties(server.home / "models/m/serving.properties", options)
    reply = server.client.post("/models", params={"url": "models/m"})
    server.client.delete("/models/m")
    return reply.json().get("message")


def test_a_private_model_at_a_revision(server, hub):
    hub.publish("org/private", CHECKPOINT, private=True)
    snapshot = hub.publish("org/private", tagged := CHECKPOINT | {"model.safetensors": "v2"}, "v2", private=True)
    hub.put("/api/models/org/private/revision/v3", partial(hub.refuse, "RevisionNotFound"))
    assert load(server, "org/private", revision="v2") is None
    assert files_in(server.home / "hub" / snapshot) == tagged
    assert "has no revision 'v3'" in load(server, "org/private", revision="v3")
    assert "if it is private, set HF_TOKEN" in load(server, "org/private", env="HF_TOKEN=hf_other")
    assert TOKEN not in server.log


def test_only_what_a_worker_reads_is_downloaded(server, hub):
    modules = json.dumps([{"path": path} for path in ("", "1_Pooling", "2_Dense", "3_Normalize")])
    names = "source.spm 1_Pooling/config.json 2_Dense/config.json 2_Dense/model.safetensors"
    wanted = CHECKPOINT | {"modules.json": modules, "additional_chat_templates/tools.jinja": "t"}
    wanted |= {name: name for name in names.split()}
    others = "pytorch_model.bin 2_Dense/pytorch_model.bin onnx/config.json onnx/model.onnx modeling.py README.md"
    snapshot = hub.publish("org/embedder", wanted | {name: name for name in others.split()})
    assert load(server, "org/embedder") is None
    assert files_in(server.home / "hub" / snapshot) == wanted


def test_an_adapter_and_its_base_each_at_its_own_revision(server, hub):
    config = json.dumps({"base_model_name_or_path": "org/base", "revision": None})
    adapter = {"adapter_config.json": config, "adapter_model.safetensors": "a"}
    snapshots = hub.publish("org/lora", adapter | {"training_args.bin": "t"}, "v2"), hub.publish("org/base", CHECKPOINT)
    assert load(server, "org/lora", revision="v2") is None
    assert [files_in(server.home / "hub" / snapshot) for snapshot in snapshots] == [adapter, CHECKPOINT]


@pytest.mark.parametrize("lost", ["model-2.safetensors", "tokenizer.json", None])
def test_without_the_hub_only_a_whole_copy_is_used(server, hub, lost):
    name = f"org/lost-{lost}"
    files = {"config.json": CHECKPOINT["config.json"], "tokenizer.json": "t"}
    hub.publish(name, files | {"model-1.safetensors": "1", "model-2.safetensors": "2"})
    hub.pages = {path: page for path, page in hub.pages.items() if not path.endswith(f"/{lost}")}
    assert bool(load(server, name)) == bool(lost)
    hub.pages.clear()
    failure = load(server, name)
    assert f"the cached copy is incomplete, and lacks {lost}" in failure if lost else failure is None
