"""A setting that restricts something is enforced, or stops the start."""

import contextvars

import pytest

from rollserve.config.findings import Level
from rollserve.config.properties import ConfigError
from rollserve.config.server import load_server_config
from rollserve.errors import LoadFailed
from rollserve.models.store import locate
from rollserve.planning.placement import Machine
from rollserve.planning.planner import Planner
from rollserve.planning.preparation import fetch_directory
from tests.artifacts.conftest import cache, site  # noqa: F401 - fixtures
from tests.support.origins import CHECKPOINT, write_files

OFFLINE = {"DJL_OFFLINE": "true"}


def prepare(url, base):
    """In a context of its own, since a load sets where its thread's downloads go."""

    def run():
        server, source = load_server_config(None, [], OFFLINE), locate(str(url), base)
        directory = fetch_directory(source, server, lambda progress: None)
        return Planner(source, directory, server, Machine(2, 0)).prepare(lambda progress: None)

    return contextvars.copy_context().run(run)


@pytest.mark.parametrize(
    ("text", "environ", "said"),
    [
        ("apikey=hunter2", {}, r"did you mean api_key\?"),
        ("managment_address=http://127.0.0.1:1", {}, r"did you mean management_address\?"),
        ("", {"SERVING_MANAGEMENT_APIKEY": "hunter2"}, r"did you mean SERVING_MANAGEMENT_API_KEY\?"),
        ("", {"SAGEMAKER_MAX_REQUEST_SIZ": "1"}, r"did you mean SAGEMAKER_MAX_REQUEST_SIZE\?"),
        ("", {"SAGEMAKER_SECUREMODE": "true"}, r"did you mean SAGEMAKER_SECURE_MODE\?"),
        ("", {"DJL_OFLINE": "true"}, r"did you mean DJL_OFFLINE\?"),
        ("", {"DJL_OFFLINE": "ture"}, "must be true or false"),
    ],
)
def test_a_slip_stops_the_start(tmp_path, text, environ, said):
    (tmp_path / "config.properties").write_text(text)
    with pytest.raises(ConfigError, match=said) as refusal:
        load_server_config(tmp_path / "config.properties", [], environ)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(("text", "environ"), [("api_key=", {}), ("", {"SERVING_API_KEY": ""})])
def test_an_empty_key_counts_as_unset_with_a_warning(tmp_path, caplog, text, environ):
    (tmp_path / "config.properties").write_text(text)
    server = load_server_config(tmp_path / "config.properties", [], environ)
    assert server.settings.api_key is None
    assert [finding.level for finding in server.resolved.findings] == [Level.WARNING]
    assert "decoded" not in caplog.text


def test_a_near_miss_beside_the_real_setting_is_only_a_warning():
    server = load_server_config(None, [], {"SERVING_MANAGEMENT_API_KEY": "k", "SERVING_MANAGEMENT_API_KEY_FILE": "f"})
    assert [finding.level for finding in server.resolved.findings] == [Level.WARNING]


def test_a_key_in_a_models_file_does_not_leave_the_server_open(load):
    with pytest.raises(ConfigError, match="set SERVING_API_KEY"):
        load("option.api_key=hunter2")
    assert not load("option.api_key=hunter2", code="properties['api_key']").findings


def test_java_names_offline_mode_too():
    config = load_server_config(None, [], {"JAVA_OPTS": "-Dai.djl.offline=true -Dai.djl.logging.level=debug"})
    assert (config.settings.offline, config.settings.log_level, config.resolved.findings) == (True, "debug", [])


@pytest.mark.parametrize(
    ("files", "check_sees_it"),
    [
        ({"serving.properties": "option.model_id=URL/m.zip"}, True),
        ({"serving.properties": "option.entryPoint=URL/model.py"}, True),
        ({"serving.properties": "option.model_id=nobody/nothing"}, True),
        ({"serving.properties": "option.speculative_draft_model=nobody/nothing"}, False),
        ({"requirements.txt": "a @ URL/a-1-py3-none-any.whl"}, False),
    ],
)
def test_offline_nothing_is_downloaded(tmp_path, site, files, check_sees_it):  # noqa: F811
    model = write_files(tmp_path / "m", CHECKPOINT | {k: text.replace("URL", site.url) for k, text in files.items()})
    plan = Planner(locate(str(model), tmp_path), model, load_server_config(None, [], OFFLINE), Machine(2, 0)).check()
    assert any(finding.level is Level.ERROR for finding in plan.findings) >= check_sees_it
    for url in (model, f"{site.url}/m.zip"):
        with pytest.raises(LoadFailed, match="offline mode"):
            prepare(url, tmp_path)
    assert not site.requests


def test_offline_a_handler_is_offline_too(tmp_path):
    files = {"model.py": "def handle(inputs): ...", "serving.properties": "option.env=HF_HUB_OFFLINE=0"}
    assert prepare(write_files(tmp_path / "m", files), tmp_path).variables == {
        "HF_HUB_OFFLINE": "1",
        "PIP_NO_INDEX": "1",
    }


def test_the_defaults_are_logged_in_short_lines(load):
    lines = load().in_force()
    assert max(map(len, lines)) <= 110
    assert "job_queue_size=1000" in " ".join(lines)
