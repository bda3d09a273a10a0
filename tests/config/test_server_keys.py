"""The server's keys, flags and variables."""

import re

import pytest

from rollserve.config.model import load_model_config
from rollserve.config.properties import ConfigError, Entry
from rollserve.config.server import load_server_config
from rollserve.config.settings.value_types import Address, Rate


@pytest.fixture
def load(tmp_path):
    def load(text="", flags=(), port=None, **environ):
        (tmp_path / "conf").mkdir(exist_ok=True)
        (tmp_path / "conf/config.properties").write_text(text)
        return load_server_config(None, flags, {"MODEL_SERVER_HOME": str(tmp_path), **environ}, port=port)

    return load


def test_precedence(load):
    sources = {
        "SAGEMAKER_MAX_REQUEST_SIZE": ("1", 1),
        "SAGEMAKER_MAX_PAYLOAD_IN_MB": ("2", 2 << 20),
        "SERVING_MAX_REQUEST_SIZE": ("3", 3),
        "flags": ([Entry("max_request_size", "4", "--flag")], 4),
        "text": ("max_request_size=5", 5),
    }
    for strongest, (_, expected) in list(sources.items()):
        assert load(**{name: value for name, (value, _) in sources.items()}).settings.max_request_size == expected
        del sources[strongest]


def test_values_and_the_defaults_for_models(load):
    config = load(
        "inference_address=https://[::1]\nchunked_read_timeout=3\nerror_rate_any=5/PT1M30S", SERVING_MIN_WORKERS="3"
    )
    assert (config.settings.inference_address, config.settings.error_rate_any) == (("https", "::1", 443), Rate(5, 90))
    settings = load_model_config(None, [], {}, config.model_defaults).settings
    assert (settings.chunked_read_timeout, settings.min_workers) == (3, 3)
    assert not config.resolved.warnings


def test_sagemakers_port_beats_every_other_and_management_follows(load):
    text = "inference_address=http://0.0.0.0:1\nmanagement_address=http://0.0.0.0:1"
    assert load(text, port=2).settings.inference_address.port == 2
    settings = load(text, port=2, SAGEMAKER_BIND_TO_PORT="3").settings
    assert settings.inference_address == settings.management_address == Address("http", "0.0.0.0", 3)
    settings = load(text, SERVING_INFERENCE_ADDRESS="http://a:4", SAGEMAKER_BIND_TO_PORT="3").settings
    assert (settings.inference_address, settings.management_address.port) == (("http", "a", 3), 1)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"text": "io_ratio=1"}, "io_ratio has no effect: it is for DJL's Java server"),
        ({"text": "model_stor=x"}, r"did you mean model_store\?"),
        ({"text": "job_queue_sise=1"}, r"did you mean job_queue_size\?"),
        ({"text": "certificate_file=a.pem"}, "nothing is encrypted"),
        ({"text": "api_key='hunter2'"}, "api_key is read as it stands"),
        (
            {"flags": [Entry("model_store", "a", "-s")], "SERVING_MODEL_STORE": "b"},
            r"-s: .*no effect: \$SERVING_MODEL_S",
        ),
        ({"port": 1, "SERVING_INFERENCE_ADDRESS": "http://a"}, "--port: these flags have no effect"),
        ({"SERVING_ENGINE": "MPI"}, "a model's key.* OPTION_ENGINE"),
        ({"SERVING_LOAD_MODEL": "a"}, r"did you mean SERVING_LOAD_MODELS\?"),
        ({"SERVING_OPTS": "-Xmx1g"}, "there is no Java"),
        ({"LOAD_MODELS": "a"}, "is SERVING_LOAD_MODELS"),
        ({"OPTIONS_DTYPE": "fp16"}, r"did you mean OPTION_DTYPE\?"),
        ({"HF_TASK": "a"}, "without HF_MODEL_ID; set OPTION_TASK"),
        ({"HF_MODELID": "a"}, r"did you mean HF_MODEL_ID\?"),
        ({"MAX_TOTAL_TOKENS": "9"}, "OPTION_MAX_MODEL_LEN"),
        ({"SAGEMAKER_MODEL_SERVER_TIMEOUT": "9"}, r"did you mean SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS\?"),
        ({"SAGEMAKER_HEALTH_CHECK_OVERRIDE": "true"}, "has no effect: /ping"),
    ],
)
def test_nothing_is_ignored_in_silence(load, options, said):
    (only,) = load(**options, SAGEMAKER_REGION="eu-west-1", SAGEMAKER_SAFE_PORT_RANGE="1-2").resolved.warnings
    assert re.search(said, str(only))
    assert "hunter2" not in str(only)


@pytest.mark.parametrize(
    "name", ["SAGEMAKER_BIND_TO_PORT", "SAGEMAKER_MAX_PAYLOAD_IN_MB", "SERVING_MAX_WORKERS", "SERVING_KEYSTORE_TYPE"]
)
def test_a_bad_variable_is_named(load, name):
    with pytest.raises(ConfigError, match=rf"\${name}: .*must be"):
        load(**{name: "JKS"})


def test_a_slip_for_all_is_not_taken_for_a_hub_id(load):
    assert load("load_models=all").settings.load_models == "all"
    with pytest.raises(ConfigError, match=r"did you mean ALL\?"):
        load("load_models=ALL.")


def test_a_flags_value_is_taken_as_it_is(load):
    config = load(flags=[Entry("model_store", "/a #b ", "--model-store")])
    assert (config.settings.model_store, config.resolved.warnings) == ("/a #b ", [])


def test_the_java_log_level_and_sagemakers_port_reach_a_running_server(start):
    variables = {"SERVING_OPTS": "-Dai.djl.logging.level=DEBUG", "SAGEMAKER_BIND_TO_PORT": "0"}
    server = start(settings={"inference_address": "http://127.0.0.1:1"}, variables=variables).ready()
    assert server.client.get("/ping").status_code == 200
    assert not server.url.endswith(":1")
    server.wait_for_log("DEBUG .*/ping")
