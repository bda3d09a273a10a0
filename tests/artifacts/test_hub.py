"""Hub ids, through a real server and against a stand-in for the hub on loopback. No worker starts."""

import hashlib
import json
import subprocess
import sys
import time
from email.utils import formatdate
from functools import partial

import pytest

from tests.support.origins import CHECKPOINT, Site, files_in, gguf_parts, safetensors
from tests.support.server import TIMEOUT, Server, write_properties

TOKEN = "hf_secret"


class Hub(Site):
    def publish(self, repository, files, revision="main", private=False):
        commit = hashlib.sha1(f"{repository}{revision}{files}".encode()).hexdigest()
        siblings = [{"rfilename": name, "size": len(text)} for name, text in files.items()]
        about = json.dumps({"id": repository, "sha": commit, "siblings": siblings})
        tree = [
            {"type": "file", "path": name, "size": len(text), "oid": hashlib.sha1(repr(text).encode()).hexdigest()}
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
        "SERVING_ALLOWED_MODEL_URLS": "org/allowed-GGUF",
    }
    with Server(home, variables=variables) as server:
        yield server.ready()


def sharded(*shards):
    index = json.dumps({"metadata": {}, "weight_map": {f"weight of {shard}": shard for shard in shards}})
    files = {name: text for name, text in CHECKPOINT.items() if name != "model.safetensors"}
    return files | {"model.safetensors.index.json": index} | {shard: safetensors(shard) for shard in shards}


def load(server, model_id, **options):
    """Why it failed, if it did."""
    options = {f"option.{key}": value for key, value in {"model_id": model_id, **options}.items()}
    write_properties(server.home / "models/m/serving.properties", options)
    reply = server.client.post("/models", params={"url": "models/m"})
    server.client.delete("/models/m")
    return reply.json().get("message")


def test_a_private_model_at_a_revision(server, hub):
    hub.publish("org/private", CHECKPOINT, private=True)
    snapshot = hub.publish(
        "org/private", tagged := CHECKPOINT | {"model.safetensors": safetensors("v2")}, "v2", private=True
    )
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
    adapter = {"adapter_config.json": config, "adapter_model.safetensors": safetensors()}
    snapshots = hub.publish("org/lora", adapter | {"training_args.bin": "t"}, "v2"), hub.publish("org/base", CHECKPOINT)
    assert load(server, "org/lora", revision="v2") is None
    assert [files_in(server.home / "hub" / snapshot) for snapshot in snapshots] == [adapter, CHECKPOINT]


@pytest.mark.parametrize("lost", ["model-2.safetensors", "tokenizer.json", None])
def test_without_the_hub_only_a_whole_copy_is_used(server, hub, lost):
    name = f"org/lost-{lost}"
    hub.publish(name, sharded("model-1.safetensors", "model-2.safetensors"))
    hub.pages = {path: page for path, page in hub.pages.items() if not path.endswith(f"/{lost}")}
    assert bool(load(server, name)) == bool(lost)
    hub.pages.clear()
    failure = load(server, name)
    assert f"the cached copy is incomplete, and lacks {lost}" in failure if lost else failure is None


def test_the_index_says_which_files_are_the_weights(server, hub):
    wanted = sharded("part a.safetensors", "more/part b.safetensors")
    leftovers = ("consolidated.safetensors", "model-00001-of-00009.safetensors", "._config.json")
    snapshot = hub.publish("org/shards", wanted | dict.fromkeys(leftovers, "old"))
    assert load(server, "org/shards") is None
    assert files_in(server.home / "hub" / snapshot) == wanted


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (dict.fromkeys(("m.Q8_0.gguf", "m.Q2_K.gguf"), "GGUF"), "org/refused-2:TAG, with one of Q2_K, Q8_0"),
        ({"m-00001-of-00002.gguf": "GGUF"}, "lacks its part m-00002-of-00002.gguf"),
        (CHECKPOINT | {"config.json": '{"model_type": "next_year"}'}, "does not know the model_type 'next_year'"),
    ],
)
def test_what_cannot_be_served_is_refused_before_its_weights_come(server, hub, files, cause):
    hub.publish(name := f"org/refused-{len(files)}", files)
    hub.requests.clear()
    assert cause in load(server, name)
    assert not [path for path, _ in hub.requests if path.endswith((".gguf", ".safetensors"))]


def downloaded(hub):
    return sorted({path.split("/", 5)[5] for path, _ in hub.requests if "/resolve/" in path})


def test_a_tag_brings_one_gguf_model_which_then_loads_without_the_hub(server, hub):
    split = gguf_parts("Q8_0/m-Q8_0.gguf", parts=2)
    others = dict.fromkeys(("mmproj-Q8_0.gguf", "m-Q2_K.gguf", "config.json"), "{}")
    snapshot = hub.publish("org/m-GGUF", split | gguf_parts("m-Q4_K_M.gguf") | others)
    for model_id, wanted in {"org/m-GGUF:q8_0": [*split], "org/m-GGUF": ["m-Q4_K_M.gguf"]}.items():
        hub.requests.clear()
        assert (load(server, model_id), downloaded(hub)) == (None, wanted)
    assert "no GGUF files for the tag Q3; write org/m-GGUF:TAG, with one of Q8_0, Q2_K" in load(server, "org/m-GGUF:Q3")

    hub.pages.clear()
    assert load(server, "org/m-GGUF:Q8_0") is load(server, "org/m-GGUF") is None
    assert "the cached copy is incomplete, and lacks m-Q2_K.gguf" in load(server, "org/m-GGUF:Q2_K")
    command = [sys.executable, "-m", "rollserve", "check", "org/m-GGUF:Q8_0"]
    variables = {"HF_HUB_CACHE": str(server.home / "hub"), "HF_ENDPOINT": hub.url, "SERVING_OFFLINE": "true"}
    assert b"(llama; GGUF, Q4_0)" in subprocess.check_output(command, env=variables, cwd=server.home, timeout=TIMEOUT)
    (server.home / "hub" / snapshot / max(split)).unlink()
    assert f"lacks {max(split)}" in load(server, "org/m-GGUF:Q8_0")


def test_without_a_tag_safetensors_come_before_gguf_files(server, hub):
    wanted = CHECKPOINT | {"quantize_config.json": "{}", "quant_config.json": "{}"}
    hub.publish("org/both", wanted | gguf_parts("m.Q4_K_M.gguf"))
    for model_id, names in {"org/both:Q4_K_M": ["m.Q4_K_M.gguf"], "org/both": sorted(wanted)}.items():
        hub.requests.clear()
        assert (load(server, model_id), downloaded(hub)) == (None, names)


def test_an_allowed_repository_is_allowed_with_any_tag(server, hub):
    hub.publish("org/allowed-GGUF", gguf_parts("m.Q8_0.gguf"))
    assert server.client.post("/models", params={"url": "org/allowed-GGUF:Q8_0"}).status_code == 200
    assert server.client.delete("/models/org_allowed_GGUF_Q8_0").status_code == 200
    assert server.client.post("/models", params={"url": "org/other:allowed-GGUF"}).status_code == 403


def limit(hub, path, retry_after):
    """The next request for this path gets a 429."""
    page = hub.pages[path]

    def refuse(exchange):
        hub.pages[path] = page
        exchange.answer(429, {"Retry-After": retry_after(), "Content-Length": 0})

    hub.pages[path] = refuse


@pytest.mark.parametrize("form", ["seconds", "date"])
def test_a_429_is_retried_when_the_hub_says(server, hub, form):
    hub.publish(name := f"org/busy-{form}", CHECKPOINT)
    limit(hub, f"/api/models/{name}", lambda: 1 if form == "seconds" else formatdate(time.time() + 1, usegmt=True))
    assert load(server, name) is None
    assert "since the hub limits our requests, 0 of 1 seconds" in server.log


def test_a_429_for_hours_fails_the_load_at_once(server, hub):
    hub.publish("org/barred", CHECKPOINT)
    limit(hub, "/api/models/org/barred", lambda: 7200)
    assert "(429); try again in 7200 s" in load(server, "org/barred")


def test_progress_never_runs_backward(hub, tmp_path):
    files = sharded("a.safetensors", "b.safetensors") | {"a.safetensors": "a" * 300_000, "vocab.txt": "v" * 5000}
    hub.publish("org/progress", files)
    script = """
import json
from rollserve.artifacts.fetch import fetch
from rollserve.config.settings.model import ModelSettings
seen = []
fetch(ModelSettings(model_id="org/progress"), None, seen.append, id)
print(json.dumps([(one.done, one.total) for one in seen if one.unit == "bytes"]))
"""
    variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
    output = subprocess.check_output([sys.executable, "-c", script], env=variables, timeout=TIMEOUT)
    done, totals = zip(*json.loads(output), strict=True)
    size = sum(map(len, files.values()))
    assert (list(done), done[-1], set(totals)) == (sorted(done), size, {size})


def test_a_fault_in_the_cached_copy_does_not_hide_a_corrected_commit(server, hub):
    def adapter(base):
        config = json.dumps({"base_model_name_or_path": base})
        return {"adapter_config.json": config, "adapter_model.safetensors": safetensors()}

    hub.publish("org/its-base", CHECKPOINT)
    hub.publish("org/corrected", adapter("/home/author/base"))
    assert "/home/author/base" in load(server, "org/corrected")
    hub.publish("org/corrected", adapter("org/its-base"))
    assert load(server, "org/corrected") is None
