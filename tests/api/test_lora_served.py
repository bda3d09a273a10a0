"""Adapters through a real server: its routes, its selectors, and workers that come and go."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import openai
import peft
import pytest
import transformers

from rollserve.artifacts.adapters import adapter_unsupported_reason
from rollserve.config.settings.model import ModelSettings
from tests.runners.test_lora import ENDS, UNEVEN, VARIED
from tests.runners.test_peft_adapter import lora
from tests.support.checkpoints import SERVED, assert_greedy, save_adapter, save_tiny, transformers_model
from tests.support.server import Server, body, handler_model, scripted_model, text_of, wait_until, write_properties

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PROMPT = "The quick brown fox jumps over the lazy dog, and the dog sleeps on. " * 3
SETTINGS = {"ignore_eos_token": True, **VARIED}
LORA = {"option.enable_lora": "true"}
HANDLER = """
import os
from djl_python import Output

calls = []

def note(what):
    def function(inputs):
        name = inputs.get_property("name")
        if name == "bad":
            raise ValueError("no good")
        colour = inputs.get_as_string("colour") if inputs.contains_key("colour") else None
        calls.append([what, name, os.path.basename(inputs.get_property("src")), colour])
        return Output()
    return function

register_adapter, update_adapter, unregister_adapter = note("register"), note("update"), note("unregister")

def handle(inputs):
    if not inputs.is_empty():
        return Output().add_as_json({"calls": calls, "header": inputs.get_property("adapter"), "pid": os.getpid()})
"""


def lora_model(directory, properties=None):
    path = save_tiny(write_properties(directory / "serving.properties", LORA | (properties or {})), *SERVED["llama"])
    for name, options in (("one", {}), ("two", UNEVEN)):
        save_adapter(path / "adapters" / name, transformers_model(path), lora(**options))
    return path


def check_mixed_batch(server, path, names=("one", "two", None), folder=None):
    """One request, so that its texts share their steps."""
    document = body([PROMPT] * len(names), 12, details=True, **SETTINGS) | {"adapters": list(names)}
    reply = server.post(document, f"/predictions/{path.name}")
    assert reply.status_code == 200, reply.text
    prompt_ids = transformers.AutoTokenizer.from_pretrained(path).encode(PROMPT)
    for name, result in zip(names, reply.json(), strict=True):
        model = transformers_model(path)
        model = peft.PeftModel.from_pretrained(model, (folder or path / "adapters") / name) if name else model
        tokens = [token["id"] for token in result["details"]["tokens"]]
        assert_greedy(model, prompt_ids, tokens, 12, eos_token_id=None, **VARIED)
    texts = [result["generated_text"] for result in reply.json()]
    assert len(set(texts)) == len(names)
    return dict(zip(names, texts, strict=True))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    path = lora_model(home / "models/m", {"option.max_cpu_loras": 2, "option.max_lora_rank": 8})
    save_adapter(path / "spare", transformers_model(path), lora(**ENDS))
    handler_model(home / "models/own", HANDLER, LORA | {"minWorkers": 2, "maxWorkers": 2})
    (home / "models/own/adapters/first").mkdir(parents=True)
    handler_model(home / "models/without", HANDLER)
    with Server(home, variables={"ROLLSERVE_CACHE_DIR": str(home / "cache")}) as running:
        yield running.ready()


@pytest.fixture(scope="module")
def texts(server):
    return check_mixed_batch(server, server.home / "models/m")


def generate(server, adapter, length=12):
    return server.generate(PROMPT, length, "/predictions/m", adapter_id=adapter, **SETTINGS)


def register(server, name, src, model="m", **more):
    return server.client.post(f"/models/{model}/adapters", params={"name": name, "src": str(src), **more})


def test_each_selector_and_their_order(server, texts):
    def ask(extra=None, path="/predictions/m", **options):
        return server.post(body(PROMPT, 12, **SETTINGS) | (extra or {}), path, **options).json()["generated_text"]

    sagemaker = "X-Amzn-SageMaker-Adapter-Identifier"
    assert ask() == ask({"adapters": ""}) == texts[None]
    assert ask({"adapters": "one"}) == ask({"adapters": ["one"]}) == generate(server, "one") == texts["one"]
    assert ask({"adapters": "one"}, params={"adapter": "two"}) == texts["two"]
    assert ask(params={"adapter": "two"}, headers={"adapter": "one"}) == texts["one"]
    assert ask(headers={"adapter": "one", sagemaker: "two"}) == texts["two"]
    assert ask(body(PROMPT, 12, adapter_id="two", **SETTINGS), "/generate?model_name=m") == texts["two"]
    form = {"inputs": PROMPT, "parameters": json.dumps({"max_new_tokens": 12, **SETTINGS}), "adapter": "two"}
    reply = server.client.post("/predictions/m", data=form)
    assert (reply.json()["generated_text"], reply.headers.get("x-ignored-fields")) == (texts["two"], None)

    for adapters, words in [("three", "its adapters are: one, two"), (["one", "two"], "2 names for 1"), (5, "string")]:
        reply = server.post(body(PROMPT) | {"adapters": adapters}, "/predictions/m")
        assert (reply.status_code, words in reply.text) == (424, True), reply.text


def test_an_adapter_is_an_openai_model(server, texts):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    parents = {entry.id: entry.model_extra.get("parent") for entry in client.models.list()}
    assert parents == {"m": None, "own": None, "without": None, "one": "m", "two": "m", "first": "own"}
    assert client.models.retrieve("two").model_extra["parent"] == "m"
    for model, name in (("one", "one"), ("m:two", "two"), ("m", None)):
        reply = client.completions.create(model=model, prompt=PROMPT, max_tokens=12, temperature=0, extra_body=SETTINGS)
        assert (reply.model, reply.choices[0].text) == (model, texts[name])
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="three", prompt=PROMPT)

    assert register(server, "one", "models/own/adapters/first", "own").status_code == 200
    assert {"m:one", "own:one"} <= {entry.id for entry in client.models.list()}
    with pytest.raises(openai.BadRequestError, match="m:one"):
        client.completions.create(model="one", prompt=PROMPT)
    server.client.delete("/models/own/adapters/one")


def test_the_routes(server, texts):
    client, spare = server.client, server.home / "models/m/spare"
    assert register(server, "é x", spare, preload="false").json() == {"status": "Adapter é x registered"}
    assert generate(server, "é x") not in texts.values()
    assert register(server, "é x", spare).status_code == 409
    described = {"name": "é x", "src": str(spare), "preload": False, "pin": False}
    assert client.get("/models/m/adapters/é x").json() == described
    first = client.get("/models/m/adapters", params={"limit": 2}).json()
    assert [entry["name"] for entry in first["adapters"]] == ["one", "two"]
    assert client.get("/models/m/adapters", params={"next_page_token": first["nextPageToken"]}).json() == {
        "adapters": [described]
    }

    def update(name, **parameters):
        return client.post(f"/models/m/adapters/{name}/update", params=parameters)

    assert update("one", pin="true").json() == {"status": "Adapter one updated"}
    assert client.get("/models/m/adapters/one").json()["pin"] is True
    assert [update("two", pin="true").status_code, update("é x", pin="true", preload="true").status_code] == [200, 507]
    assert [update("one", **{key: "x"}).status_code for key in ("src", "pin", "colour")] == [400] * 3
    assert [update(name, pin="false").status_code for name in ("one", "two", "three")] == [200, 200, 404]

    assert client.delete("/models/m/adapters/é x").json() == {"status": "Adapter é x unregistered"}
    assert [client.request(method, "/models/m/adapters/é x").status_code for method in ("GET", "DELETE")] == [404] * 2
    assert [register(server, *pair).status_code for pair in (("", spare), ("a", ""), ("a/b", spare))] == [400] * 3
    assert "option.enable_lora" in client.get("/models/without/adapters").json()["message"]
    assert [client.get(path).status_code for path in ("/adapters", "/models/nope/adapters")] == [400, 404]


def test_only_allowed_places(server, tmp_path):
    store, outside = server.home / "models", shutil.copytree(server.home / "models/m/spare", tmp_path / "outside")
    (store / "m/link").symlink_to(outside)
    half = shutil.copytree(outside, store / "m/half", ignore=shutil.ignore_patterns("*.safetensors"))
    (half / "adapter_model.safetensors").symlink_to(outside / "adapter_model.safetensors")
    for src in (outside, tmp_path / "nothing", store / "m/link", half, store / os.path.relpath(outside, store)):
        assert register(server, "a", src).status_code == 403, src
    assert [register(server, "a", src).status_code for src in (store / "no", store / "own", "a\0")] == [424, 424, 400]


@pytest.mark.parametrize(
    ("change", "words"),
    [({"use_dora": True}, "use_dora"), ({"r": 2}, "has the shape"), ({"r": 16}, "option.max_lora_rank=8")],
)
def test_a_wrong_adapter_is_refused_at_registration(server, change, words):
    folder = shutil.copytree(server.home / "models/m/spare", server.home / "models/m/wrong", dirs_exist_ok=True)
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    reply = register(server, "wrong", folder)
    assert (reply.status_code, words in reply.text, "'wrong'" in reply.text) == (424, True, True), reply.text
    assert server.client.get("/models/m/adapters/wrong").status_code == 404


@pytest.mark.parametrize(
    ("base", "fits"),
    [
        ("unsloth/Meta-Llama-3-8B-bnb-4bit", True),
        ("/trainer/checkpoints/base", True),
        (None, True),
        ("meta-llama/Meta-Llama-3-8B-Instruct", False),
        ("/hub/models--mistralai--Mistral-7B-v0.1/snapshots/abc", False),
    ],
)
def test_the_base_models_name_is_compared(tmp_path, base, fits):
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["q"], "base_model_name_or_path": base}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    (tmp_path / "adapter_model.bin").touch()
    reason = adapter_unsupported_reason(tmp_path, ModelSettings(model_id="meta-llama/Meta-Llama-3-8B"), tmp_path)
    assert reason is None if fits else f"it was trained on {base}" in reason


def test_a_stream_keeps_its_weights_whatever_happens(server, texts):
    """Its worker dies, its adapter is unregistered, and both the files and the name go to other weights."""
    adapters, folder = server.home / "models/m/adapters", server.home / "models/m/changing"
    assert register(server, "changing", shutil.copytree(adapters / "one", folder)).status_code == 200
    whole = generate(server, "changing", 150)
    (worker,) = server.workers()

    def freeze_midway():
        """The worker runs in short bursts, since it could finish before a client has read one line."""
        with ThreadPoolExecutor() as threads:
            opening = threads.submit(server.stream, PROMPT, 150, "/predictions/m", adapter_id="changing", **SETTINGS)
            while True:
                for number in (signal.SIGCONT, signal.SIGSTOP):
                    os.kill(worker["pid"], number)
                if wait([opening], timeout=0.002).done:
                    return opening.result() if server.workers()[0]["jobs"] else opening.result().reply.close()

    stream = wait_until(freeze_midway).read(1)
    assert server.client.delete("/models/m/adapters/changing").status_code == 200
    shutil.copytree(adapters / "two", folder, dirs_exist_ok=True)
    os.kill(worker["pid"], signal.SIGKILL)

    assert register(server, "changing", folder).status_code == 200
    assert text_of(stream.read().records) == whole
    assert server.metric("resumptions_total", model="m") == 1
    assert generate(server, "changing") == texts["two"]
    assert generate(server, "one") == texts["one"]
    server.client.delete("/models/m/adapters/changing")


def test_a_handlers_own_functions_reach_every_worker(server):
    def seen_by_both():
        seen = {}

        def ask():
            with ThreadPoolExecutor() as threads:
                replies = threads.map(lambda _: server.post({}, "/predictions/own", headers={"adapter": "z"}), range(4))
            seen.update({reply.json()["pid"]: reply.json() for reply in replies})
            return len(seen) == 2

        wait_until(ask)
        assert [answer["header"] for answer in seen.values()] == ["z", "z"]
        return sorted(([call for call in answer["calls"] if call[1] != "one"] for answer in seen.values()), key=len)

    src = server.home / "models/own/adapters/first"
    refused = register(server, "bad", src, "own")
    assert (refused.status_code, "no good" in refused.text) == (424, True)
    assert [register(server, name, src, "own", colour="red").status_code for name in "ab"] == [200, 200]
    assert server.client.post("/models/own/adapters/a/update", params={"colour": "blue"}).status_code == 200
    assert server.client.delete("/models/own/adapters/b").status_code == 200
    at_startup = ["register", "first", "first", None]
    history = [at_startup, ["register", "a", "first", "red"], ["register", "b", "first", "red"]]
    history += [["update", "a", "first", "blue"], ["unregister", "b", "first", "red"]]
    assert seen_by_both() == [history, history]

    os.kill(pid := server.workers("own")[0]["pid"], signal.SIGKILL)
    wait_until(lambda: sum(worker["pid"] != pid for worker in server.workers("own", "READY")) == 2)
    assert seen_by_both() == [[at_startup, ["register", "a", "first", "blue"]], history]


def test_check_reports_on_adapters(server, tmp_path):
    def check():
        command = [sys.executable, "-m", "rollserve", "check", tmp_path / "m"]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    config = shutil.copytree(server.home / "models/m", tmp_path / "m") / "adapters/two/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_dora": True}))
    result = check()
    assert result.returncode == 1
    assert "adapters: one, two" in result.stdout
    assert "the adapter 'two' cannot be served: it has use_dora=true" in result.stdout
    write_properties(tmp_path / "m/serving.properties", {})
    assert "these adapters are not served" in check().stdout


@pytest.mark.slow
def test_a_back_end_without_adapters_fails_the_load_by_name(server, start, tmp_path):
    scripted_model(tmp_path / "models/m", LORA)
    shutil.copytree(server.home / "models/m/adapters", tmp_path / "models/m/adapters")
    start().wait_for_log("m failed to load: the adapter 'one' cannot be served: only the HuggingFace back end")


@pytest.mark.slow
def test_the_flat_runner_from_zero_workers_to_two_and_through_a_reload(start, tmp_path):
    path = lora_model(tmp_path / "models/m", {"option.runner": "flat", "minWorkers": 0, "max_idle_time": 1})
    shutil.move(path / "adapters", tmp_path / "kept")
    server = start("--watch", settings={"allowed_model_urls": tmp_path / "kept"}).ready()
    assert not server.workers()
    for name in ("one", "two"):
        reply = server.client.post("/adapters", params={"name": name, "src": str(tmp_path / "kept" / name)})
        assert reply.status_code == 200, reply.text
    wait_until(lambda: not server.workers())

    write_properties(path / "serving.properties", LORA | {"option.runner": "flat", "minWorkers": 2, "maxWorkers": 2})
    wait_until(lambda: len(server.workers(status="READY")) == 2)
    assert "flat runner" in server.workers()[0]["backend"]
    check_mixed_batch(server, path, folder=tmp_path / "kept")


@pytest.mark.slow
def test_two_deepspeed_ranks(start, tmp_path):
    properties = {"engine": "DeepSpeed", "option.tensor_parallel_degree": 2, "option.max_cpu_loras": 1}
    path = lora_model(tmp_path / "models/m", properties)
    save_adapter(path / "adapters/ends", transformers_model(path), lora(**ENDS))
    server = start().ready()
    assert "DeepSpeed on 2 rank(s)" in server.log
    for _ in range(2):  # The second time, some have been dropped and are read again.
        check_mixed_batch(server, path, ("one", "two", "ends", None))
