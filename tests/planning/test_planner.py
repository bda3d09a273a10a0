"""`check`, `prepare` and `serve` come to the same verdict, in the same words."""

import json
import subprocess
import sys

import pytest

from rollserve.config.findings import Level
from rollserve.config.server import load_server_config
from rollserve.errors import LoadFailed
from rollserve.models.store import locate
from rollserve.planning.placement import Machine
from rollserve.planning.planner import Planner
from tests.support.origins import CHECKPOINT, write_files, zip_of
from tests.support.server import TIMEOUT

WHISPER = json.dumps({"model_type": "whisper"})
PROPERTIES = "serving.properties"


def planner(directory, **variables):
    server = load_server_config(None, [], variables)
    return Planner(locate(str(directory), directory), directory, server, Machine(2, 0))


@pytest.mark.parametrize(
    ("files", "line", "problem"),
    [
        ({PROPERTIES: "engine=Python"}, None, "no model is named"),
        ({"config.json": "{}"}, None, "has no weights"),
        (CHECKPOINT | {"config.json": WHISPER}, None, "its input is sound"),
        (CHECKPOINT | {PROPERTIES: "\noption.task=poetry"}, 2, "the task 'poetry' is not built in"),
        (CHECKPOINT | {PROPERTIES: "\noption.chat_template={% for %}"}, 2, "option.chat_template, line 1"),
        (CHECKPOINT | {PROPERTIES: "\noption.speculative_draft_model=./none"}, 2, "there is no directory './none'"),
        (
            CHECKPOINT | {PROPERTIES: "option.rolling_batch=disable\nbatch_size=2\noption.enable_streaming=1"},
            3,
            "batch",
        ),
        ({PROPERTIES: "\noption.entryPoint=nowhere"}, 2, "there is no module nowhere"),
        ({"model.py": "def handle(inputs): ...", PROPERTIES: "option.model_id=gone.zip"}, 1, "there is no archive"),
        ({"model.py": "\n\ndef handle(:"}, 3, "invalid syntax"),
        (
            {
                "adapter_config.json": '{"base_model_name_or_path": "base"}',
                "adapter_model.safetensors": "",
                "base/config.json": "{}",
            },
            None,
            "base has no weights",
        ),
    ],
)
def test_a_load_is_refused_with_the_errors_that_check_finds(tmp_path, files, line, problem):
    write_files(tmp_path, files)
    (found,) = [finding for finding in planner(tmp_path).check().findings if finding.level is Level.ERROR]
    assert problem in found.problem
    assert found.place[1] == line
    with pytest.raises(LoadFailed) as refusal:
        planner(tmp_path).prepare(lambda progress: None)
    assert str(refusal.value) == str(found)


def test_what_check_plans_is_what_is_loaded(tmp_path):
    write_files(tmp_path, CHECKPOINT | {PROPERTIES: "option.rolling_batch=disable"})
    spec = planner(tmp_path).prepare(lambda progress: None)
    assert (spec.plan, spec.plan.mode) == (planner(tmp_path).check().handling, "plain")


def test_prepare_downloads_where_serve_will_look(tmp_path):
    write_files(tmp_path, {"m.zip": zip_of(CHECKPOINT), "server.properties": "download_dir=elsewhere"})
    command = [sys.executable, "-m", "rollserve", "prepare", "m.zip", "-f", "server.properties"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=TIMEOUT)
    assert f"files:  {tmp_path / 'elsewhere'}/" in output


@pytest.mark.parametrize("line", ["option.chat_template=/mounted/later.jinja", "option.entryPoint=installed.later"])
def test_prepare_only_warns_of_what_an_image_may_get_later(tmp_path, line):
    write_files(tmp_path / "m", CHECKPOINT | {PROPERTIES: line})
    command = [sys.executable, "-m", "rollserve", "prepare", "m"]
    done = subprocess.run(command, cwd=tmp_path, text=True, timeout=TIMEOUT, capture_output=True, check=True)
    assert line.partition("=")[2] in done.stderr


def test_on_ray_a_module_may_be_on_the_workers_alone(tmp_path):
    write_files(tmp_path, {PROPERTIES: "option.entryPoint=installed.there"})
    spec = planner(tmp_path, SERVING_RAY_ADDRESS="127.0.0.1:6379").prepare(lambda progress: None)
    assert spec.plan.code.entry == "installed.there"


@pytest.mark.parametrize("key", ["chat_template", "entryPoint"])
def test_check_prints_no_credentials(tmp_path, key):
    write_files(tmp_path, CHECKPOINT | {PROPERTIES: f"option.{key}=https://me:hunter2@127.0.0.1/h.py?sig=hunter2"})
    command = [sys.executable, "-m", "rollserve", "check", "--json", str(tmp_path)]
    output = subprocess.run(command, text=True, timeout=TIMEOUT, capture_output=True, check=False).stdout
    assert "127.0.0.1/h.py" in output
    assert "hunter2" not in output
