import re

import pytest

from rollserve.config.entries import ConfigError, Entry, parse_properties
from rollserve.config.kinds import Address, Rate
from rollserve.config.model import load_model_config
from rollserve.config.reference import rewritten
from rollserve.config.server import load_server_config
from tests.support.server import REPOSITORY

CLEAN = "engine=Python\noption.model_id=org/naïve\noption.dtype=fp16\noption.tgi_compat=true\nminWorkers=2\n"
PUBLIC_FILES = sorted((REPOSITORY.parent / "shared/data/properties").glob("*.properties"))


@pytest.fixture
def load(tmp_path):
    def load(text, registration=(), defaults=(), **environ):
        (tmp_path / "serving.properties").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_model_config(tmp_path, registration, environ, defaults)

    return load


def test_javas_grammar_with_line_numbers():
    text = "a = 1\r\n# no \\\nb:2\r! c\nc 3\nf==1\nlong=x\\\n   y\\u00e9\\t\n\nbare\nurl=s3://b/k # kept "
    entries = [(entry.key, entry.value, entry.origin) for entry in parse_properties(text, "f")]
    assert entries == [
        *[("a", "1", "f:1"), ("b", "2", "f:3"), ("c", "3", "f:5"), ("f", "=1", "f:6")],
        *[("long", "xyé\t", "f:7"), ("bare", "", "f:10"), ("url", "s3://b/k # kept ", "f:11")],
    ]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("latin-1"),
        CLEAN.replace("\n", " \r\n"),
        CLEAN.replace("=", " = ").rstrip(),
        CLEAN.replace("=", ": "),
        CLEAN.replace("true", "TRUE").replace("minWorkers", "option.min_workers").replace("fp16", "float16"),
        re.sub("=(.*)", r'="\1"', CLEAN),
        CLEAN.replace("\n", "  # why\n"),
    ],
)
def test_files_as_people_save_them_mean_the_same(load, saved):
    settings = load(saved).settings
    assert settings == load(CLEAN).settings
    assert (settings.model_id, settings.dtype, settings.tgi_compat, settings.min_workers) == (
        "org/naïve",
        "fp16",
        True,
        2,
    )


def test_precedence_of_a_models_keys(load):
    sources = {
        "registration": [Entry("job_queue_size", "1", "api")],
        "text": "job_queue_size=2",
        "OPTION_JOB_QUEUE_SIZE": "3",
        "MAX_CONCURRENT_REQUESTS": "4",
        "defaults": [[Entry("job_queue_size", "5", "config")]],
    }
    for expected, strongest in enumerate(list(sources), 1):
        assert load(**{"text": "", **sources}).settings.job_queue_size == expected
        del sources[strongest]
    assert load("").settings.job_queue_size == 1000


@pytest.mark.parametrize(
    ("text", "environ", "warning"),
    [
        ("\nopiton.dtype=fp16", {}, r"properties:2: 'opiton.dtype' .* did you mean option.dtype\?"),
        ("option.max_rolling_batch_prefill_tokes=9", {}, "did you mean option.max_rolling_batch_prefill_tokens"),
        ("option.paged_attention=true", {}, "option.paged_attention has no effect"),
        ("option.quantize=awq", {}, "served unquantized"),
        ("inference_address=http://a", {}, "server key"),
        ("minWorkers=1\nminWorkers=2", {}, r"properties:2: minWorkers is set again, and replaces .*:1"),
        ("option.dtype=fp16 # half", {}, "is read as 'fp16'"),
        ("option.rolling_batch=lmi-dist", {}, "lmi-dist is served by rollserve's own"),
        ("option.enable_streaming=deepspeed", {}, "option.output_formatter=json$"),
        ("option.enable_streaming=true\noption.output_formatter=sse", {}, "enable_streaming=true has no effect"),
        ("option.dtype=fp16", {"OPTION_DTYPE": "bf16"}, r"\$OPTION_DTYPE has no effect"),
        ("", {"OPTION_DTPYE": "bf16"}, "did you mean option.dtype"),
        ("", {"PREDICT_TIMEOUT": "5"}, "OPTION_PREDICT_TIMEOUT"),
        ("", {"MAX_MODEL_LEN": "5"}, "has no effect.* OPTION_MAX_MODEL_LEN"),
    ],
)
def test_nothing_is_ignored_in_silence(load, text, environ, warning):
    (only,) = load(text, **environ).warnings
    assert re.search(warning, only)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (
            "\noption.max_rolling_batch_size=lots",
            r"properties:2: option.max_rolling_batch_size must be a whole number.*'lots'",
        ),
        ("chunked_read_timeout=0\nengine=PyTorch", r"(?s)above 0.*engine must be one of Python"),
        ("option.model_id={{s3url}}", "unfilled placeholder"),
        ("minWorkers=" + "9" * 400, "minWorkers must be a whole number"),
        ("\n\noption.model_id=C:\\users", r"properties:3: .*backslash"),
    ],
)
def test_errors_give_the_place_and_the_fix(load, text, error):
    with pytest.raises(ConfigError, match=error):
        load(text)


def test_files_that_would_be_passed_over_are_named(load, tmp_path):
    (tmp_path / "serving.properties.txt").touch()
    assert "serving.properties.txt is not read" in load("").warnings[0]


def test_the_settings_in_force_show_their_origin_and_no_secret(load):
    resolved = load("option.env=TOKEN=hunter2\nmy_password=hunter2", OPTION_MAX_NUM_SEQS="4")
    text = "\n".join(resolved.in_force() + resolved.warnings)
    assert "option.max_rolling_batch_size=4  ($OPTION_MAX_NUM_SEQS)" in text
    assert "hunter2" not in text


def test_the_timers_follow_predict_timeout(load):
    settings = load("option.predict_timeout=600").settings
    assert (settings.wait_limit, settings.silence_limit) == (600, 610)
    assert load("chunked_read_timeout=0.5").settings.silence_limit == 0.5


def test_precedence_of_the_servers_keys(tmp_path):
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/config.properties").write_text(
        "model_store=file\ninference_address=https://[::1]\nchunked_read_timeout=3\nerror_rate_any=5/PT1M30S\nio_ratio=1\nmodel_stor=x"
    )
    home, flag = {"MODEL_SERVER_HOME": str(tmp_path)}, [Entry("model_store", "flag", "-s")]
    config = load_server_config(None, [], home)
    assert (config.settings.model_store, config.settings.error_rate_any) == ("file", Rate(5, 90))
    assert config.settings.inference_address == Address("https", "::1", 443)
    assert load_model_config(None, [], {}, config.model_defaults).settings.chunked_read_timeout == 3
    assert [warning.split(": ", 1)[1] for warning in config.resolved.warnings] == [
        "io_ratio has no effect: it is for DJL's Java server",
        "'model_stor' is not a setting and has no effect; did you mean model_store?",
    ]
    assert load_server_config(None, flag, home, port=9).settings.inference_address == Address("https", "::1", 9)
    assert load_server_config(None, flag, home).settings.model_store == "flag"
    config = load_server_config(None, flag, home | {"SERVING_MODEL_STORE": "variable", "SERVING_MIN_WORKERS": "3"})
    assert config.settings.model_store == "variable"
    assert "-s has no effect: $SERVING_MODEL_STORE wins" in config.resolved.warnings
    assert load_model_config(None, [], {}, config.model_defaults).settings.min_workers == 3


@pytest.mark.skipif(not PUBLIC_FILES, reason="the collection of public files is not beside the repository")
def test_public_files_load_or_are_refused_with_a_line_number(load):
    for file in PUBLIC_FILES:
        try:
            lines = load(file.read_bytes()).warnings
        except ConfigError as error:
            lines = str(error).splitlines()
        assert all(re.search(r"serving\.properties:\d+: ", line) for line in lines), file


def test_the_reference_page_matches_the_tables():
    page = (REPOSITORY / "docs/configuration.md").read_text()
    assert page == rewritten(page), "run `make docs`"
