"""SageMaker's secure mode: `check` and a load refuse the same things, before anything is fetched or run."""

import contextvars
import json
import sys

import pytest

from rollserve.config.findings import Level
from rollserve.config.properties import ConfigError
from rollserve.config.secure_mode import Control
from rollserve.config.server import load_server_config
from rollserve.errors import LoadFailed
from rollserve.models.store import locate
from rollserve.planning.placement import Machine
from rollserve.planning.planner import Planner
from rollserve.planning.preparation import fetch_directory
from rollserve.replicas.ray.assignment import Assignment
from tests.artifacts.conftest import cache, site  # noqa: F401 - fixtures
from tests.support.origins import CHECKPOINT, write_files, zip_of
from tests.support.server import Server

PROPERTIES = "serving.properties"
HANDLER = "open(__file__ + '.ran', 'w')\ndef handle(inputs): ..."
TEMPLATE = json.dumps({"chat_template": "{{ messages }}"})
LORA_CONFIG = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["q_proj"]}
LORA = {"adapter_config.json": json.dumps(LORA_CONFIG), "adapter_model.safetensors": ""}


def secure(*controls, channels=""):
    return {
        "SAGEMAKER_SECURE_MODE": "true",
        "SAGEMAKER_SECURITY_CONTROLS": " , ".join(controls or Control),
        "SAGEMAKER_UNTRUSTED_CHANNELS": str(channels),
    }


def under(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


def planner(place, environ):
    server, source = load_server_config(None, [], environ), locate(str(place), place.parent)
    # That call also sets where this thread's later downloads go.
    directory = contextvars.copy_context().run(fetch_directory, source, server, lambda progress: None)
    return Planner(source, directory, server, Machine(2, 0))


def prepare(place, environ):
    return planner(place, environ).prepare(lambda progress: None)


def refusal(place, environ):
    (found,) = [finding for finding in planner(place, environ).check().findings if finding.level is Level.ERROR]
    with pytest.raises(LoadFailed) as failure:
        prepare(place, environ)
    assert str(failure.value) == str(found)
    return str(found)


@pytest.mark.parametrize(
    ("control", "files"),
    [
        (Control.SCRIPTS, {"model.py": HANDLER}),
        (Control.SCRIPTS, {"model.py": "def input_fn(): ...", PROPERTIES: "option.entryPoint=djl_python.huggingface"}),
        (Control.SCRIPTS, {"other.py": HANDLER, PROPERTIES: "option.entryPoint=other.py"}),
        (Control.SCRIPTS, {PROPERTIES: "ENTRYPOINT=json"}),
        (Control.REQUIREMENTS, {"requirements.txt": ""}),
        (Control.REQUIREMENTS, {"requirements/a.whl": ""}),
        (Control.REMOTE_CODE, {PROPERTIES: "option.trust_remote_code=yes"}),
        *((Control.PICKLES, {f"a/.b/c.{suffix}": ""}) for suffix in ("bin", "PT", "pth", "Ckpt", "pkl")),
        (Control.PICKLES, {"a/model.safetensors.index.json": '{"weight_map": {"w": "shard.dat"}}'}),
        (Control.CHAT_TEMPLATE, {"tokenizer_config.json": TEMPLATE}),
        (Control.CHAT_TEMPLATE, {"a/tokenizer_config.json": "{"}),
        (Control.CHAT_TEMPLATE, {"special_tokens_map.json": TEMPLATE}),
        (Control.CHAT_TEMPLATE, {"chat_template.json": TEMPLATE}),
        (Control.CHAT_TEMPLATE, {"chat_template.jinja": ""}),
        (Control.CHAT_TEMPLATE, {"additional_chat_templates/tools.jinja": ""}),
    ],
)
def test_each_control_refuses_its_own_and_no_other_does(tmp_path, control, files):
    model = write_files(tmp_path / "m", CHECKPOINT | files)
    assert control in refusal(model, secure(control, channels=model))
    others = secure(*({*Control} - {control}), channels=model)
    assert not [finding for finding in planner(model, others).check().findings if "secure mode" in finding.problem]


@pytest.mark.parametrize(
    ("line", "variables", "said"),
    [
        ("option.backend_class=a:B", {}, Control.SCRIPTS),
        ("option.env=PYTHONPATH=.", {}, Control.SCRIPTS),
        ("option.chat_template={{ 1 }}", {}, Control.CHAT_TEMPLATE),
        ("option.adapter_path=/a", {}, "option.adapter_path is not a key that secure mode allows"),
        ("", {"OPTION_PREDICT_TIMEOUT": "9"}, "is not a key that secure mode allows"),
        ("option.pythonExecutable=/bin/sh", {}, "does not allow /bin/sh"),
        ("", {"PYTHON_EXECUTABLE": "/bin/sh"}, "does not allow /bin/sh"),
        ("", {"DJL_ENTRY_POINT": "json"}, Control.SCRIPTS),
        ("", {"HF_MODEL_TRUST_REMOTE_CODE": "true"}, Control.REMOTE_CODE),
    ],
)
def test_keys_and_variables(tmp_path, monkeypatch, line, variables, said):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert said in refusal(write_files(tmp_path / "m", CHECKPOINT | {PROPERTIES: line}), secure())


def test_listed_keys_and_trusted_files_are_served(tmp_path, monkeypatch):
    monkeypatch.setenv("PREDICT_TIMEOUT", "9")
    keys = f"option.max_num_seqs=2\noption.batch_size=2\nminWorkers=1\noption.pythonExecutable={sys.executable}"
    trusted = {PROPERTIES: keys, "training_args.bin": "", "tokenizer_config.json": TEMPLATE}
    model = write_files(tmp_path / "m", CHECKPOINT | trusted)
    channel = write_files(tmp_path / "channel", {"tokenizer_config.json": "{}", "binary": ""})
    environ = secure(channels=channel) | {"SERVING_RETRY_THRESHOLD": "1"}
    assert not [finding for finding in planner(model, environ).check().findings if finding.level is Level.ERROR]
    write_files(tmp_path / "second", {"a.pkl": ""})
    assert "second/a.pkl" in refusal(model, secure(channels=f"{channel}, {tmp_path / 'second'}"))


def test_an_entry_point_is_refused_before_it_is_downloaded(tmp_path, site):  # noqa: F811
    model = write_files(tmp_path / "m", {PROPERTIES: f"option.entryPoint={site.url}/model.py"})
    assert Control.SCRIPTS in refusal(model, secure())
    assert Control.PICKLES in refusal(model, secure(Control.PICKLES, channels=write_files(model, {"a.pt": ""})))
    assert not site.requests


@pytest.mark.parametrize("key", ["option.model_id", "option.speculative_draft_model"])
@pytest.mark.parametrize(("control", "name"), [(Control.PICKLES, "a.bin"), (Control.CHAT_TEMPLATE, "a.jinja")])
def test_what_is_fetched_is_not_trusted(tmp_path, key, control, name):
    archive = zip_of(CHECKPOINT | {name: ""})
    model = write_files(tmp_path / "m", CHECKPOINT | {PROPERTIES: f"{key}=w.zip", "w.zip": archive})
    with pytest.raises(LoadFailed, match=f"{name}: .*{control}"):
        prepare(model, secure())
    assert control in refusal(model / "w.zip", secure())


@pytest.mark.parametrize(
    ("control", "name"),
    [(Control.PICKLES, "training_args.bin"), (Control.SCRIPTS, "model.py"), (Control.REQUIREMENTS, "requirements.txt")],
)
def test_no_adapter_is_trusted(tmp_path, control, name):
    adapter = LORA | {name: ""}
    files = CHECKPOINT | {PROPERTIES: "option.enable_lora=true"} | under("adapters/a", adapter)
    assert control in refusal(write_files(tmp_path / "lora", files), secure())
    files = {PROPERTIES: "option.model_id=peft"} | under("peft", adapter | CHECKPOINT)
    assert control in refusal(write_files(tmp_path / "peft", files), secure())


@pytest.mark.parametrize(("control", "name"), [(Control.REQUIREMENTS, "requirements.txt"), (Control.PICKLES, "a.pt")])
def test_a_ray_node_checks_its_own_copy(tmp_path, control, name):
    model = write_files(tmp_path / "m", CHECKPOINT)
    assignment = Assignment(prepare(model, secure(channels=model)), 0, 1, 0, "127.0.0.1", 1, 1.0, 0)
    assert assignment.localize(lambda progress: None) == assignment.spec
    write_files(model, {name: ""})
    with pytest.raises(LoadFailed, match=control):
        assignment.localize(lambda progress: None)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"SAGEMAKER_SECURE_MODE": "ture"}, "must be true or false"),
        ({"SAGEMAKER_SECURE_MODE": ""}, "secure mode is off"),
        ({"SAGEMAKER_SECURITY_CONTROLS": ""}, "needs its list of controls"),
        ({"SAGEMAKER_SECURITY_CONTROLS": "DISALLOW_PICKLE_FILE"}, r"did you mean DISALLOW_PICKLE_FILES\?"),
        ({"SAGEMAKER_UNTRUSTED_CHANNELS": "/no/such"}, "/no/such is not a directory"),
        ({"SAGEMAKER_UNTRUSTED_CHANNEL": "/opt"}, r"did you mean SAGEMAKER_UNTRUSTED_CHANNELS\?"),
        ({"ALLOW_REQUEST_HANDLER_OVERRIDE": "true"}, "the `handler` header"),
        ({"ARGS_TRUST_REMOTE_CODE": "true"}, "allows no ARGS_ variable"),
        ({"SERVING_LOGGING_CONFIG": "models/log.yaml"}, "a logging configuration"),
    ],
)
def test_the_start_is_refused(tmp_path, changes, said):
    write_files(tmp_path, {"models/log.yaml": ""})
    with pytest.raises(ConfigError, match=said):
        load_server_config(None, [], secure() | {"MODEL_SERVER_HOME": str(tmp_path)} | changes)


def test_models_and_adapters_that_arrive_later_are_refused(tmp_path):
    store = tmp_path / "models"
    write_files(store / "m", CHECKPOINT | {PROPERTIES: "option.enable_lora=true\nminWorkers=0"})
    with Server(tmp_path, "--watch", variables=secure()) as server:
        server.ready().wait_for_log("Watching")
        late = write_files(store / "late", {"model.py": HANDLER})
        reply = server.client.post("/models", params={"url": str(late), "model_name": "other"})
        assert (reply.status_code, Control.SCRIPTS in reply.text) == (400, True)
        adapter = write_files(store / "m/.later", LORA | {"optimizer.pt": ""})
        reply = server.client.post("/models/m/adapters", params={"name": "a", "src": str(adapter)})
        assert (reply.is_client_error, Control.PICKLES in reply.text) == (True, True)
        server.wait_for_log(f"late is not served: .*{Control.SCRIPTS}")
    assert not (late / "model.py.ran").exists()
