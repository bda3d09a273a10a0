"""Starting: what the terminal and /ping say, and how a start fails."""

import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import checkpoints
from tests.support.server import REPOSITORY, TIMEOUT, body, is_gone, scripted_model, write_properties


def test_the_port_opens_at_once_and_ping_is_503_until_the_model_can_serve(start, gate):
    server = start(model={"option.load_gate": gate, "queue_timeout": 0.1}).listening()
    with ThreadPoolExecutor(1) as pool:
        early = pool.submit(server.generate, "say=held>")
        server.wait_for_log("waiting at the gate, 1 of 4 parts")
        reply = server.client.get("/ping")
        assert (reply.status_code, reply.json()["m"]) == (
            503,
            {"status": "PENDING", "phase": "waiting at the gate, 1 of 4 parts"},
        )
        assert server.describe()["loading"] == {"phase": "waiting at the gate", "done": 1, "total": 4, "unit": "parts"}
        gate.touch()
        assert early.result() == "held"
    reply = server.client.get("/ping")
    assert (reply.status_code, reply.json()) == (200, {"m": {"status": "Healthy"}})


def test_several_models_each_with_its_own_worker_and_settings(start, tmp_path):
    scripted_model(tmp_path / "my store/first-one", {"option.output_formatter": "sse"})
    scripted_model(tmp_path / "my store/second")
    server = start("-s", "my store", variables={"OPTION_TGI_COMPAT": "True"}).ready()
    assert server.workers("first_one")[0]["pid"] != server.workers("second")[0]["pid"]
    assert "second:   option.tgi_compat=true  ($OPTION_TGI_COMPAT)" in server.log
    document = body("say=a>")
    assert server.post(document, "/predictions/first_one").headers["content-type"] == "text/event-stream"
    for options in (
        {"params": {"model_name": "second"}},
        {"headers": {"model_name": "second"}},
        {"headers": {"X-Amzn-SageMaker-Custom-Attributes": "a=b; model_name = second"}},
    ):
        assert server.post(document, **options).json()[0]["generated_text"] == "a"
    ambiguous = server.post(document)
    assert ambiguous.status_code == 400
    assert "first_one, second" in ambiguous.json()["message"]


def test_models_flag_takes_a_bare_hub_id_and_several_entries(start, tmp_path):
    scripted_model(tmp_path / "with, space")
    server = start("-m", checkpoints.DISTILGPT2, "named=with, space", model={}).ready()
    assert list(server.client.get("/ping").json()) == ["distilbert_distilgpt2", "named"]
    reply = server.post(
        {"model": checkpoints.DISTILGPT2, "prompt": "1, 2, 3,", "max_tokens": 2, "temperature": 0}, "/v1/completions"
    )
    assert reply.json()["choices"][0]["text"] == " 4,"


def test_a_cached_model_loads_without_the_hub(start):
    checkpoints.from_hub(checkpoints.DISTILGPT2)
    server = start("-m", checkpoints.DISTILGPT2, variables={"HF_HUB_OFFLINE": "1", "SERVING_MIN_WORKERS": "0"}).ready()
    assert "Using the cached copy" in server.log


def test_a_download_shows_its_progress(start, tmp_path):
    variables = {"HF_HUB_CACHE": str(tmp_path / "cache"), "SERVING_MIN_WORKERS": "0"}
    server = start("-m", checkpoints.SMOLLM2, variables=variables).ready()
    assert f"downloading {checkpoints.SMOLLM2}" in server.log
    assert [file.name for file in (tmp_path / "cache").rglob("*.safetensors")] == ["model.safetensors"]
    shutil.rmtree(tmp_path / "cache")


def test_an_empty_store_gives_a_running_server_and_says_so(start):
    server = start().ready()
    assert server.client.get("/ping").json() == {}
    assert "does not exist" in server.log


@pytest.mark.parametrize(
    ("properties", "config", "reason"),
    [
        (
            {"option.max_rolling_batch_size": "many"},
            None,
            "serving.properties:1: option.max_rolling_batch_size must be",
        ),
        ({}, None, "has no config.json"),
        ({"option.model_id": "/no/such"}, None, "no directory '/no/such'"),
        ({"option.model_id": "org/uncached"}, None, "cannot download org/uncached"),
        ({}, {"model_type": "whisper"}, "'whisper' is not supported"),
        ({}, {"model_type": "llama"}, "has no weights"),
        ({"option.backend_class": "no.such:Thing"}, None, "cannot import the back end no.such:Thing"),
    ],
)
def test_a_load_that_fails_says_why_and_exits_1(start, tmp_path, properties, config, reason):
    directory = write_properties(tmp_path / "models/m/serving.properties", properties)
    if config:
        (directory / "config.json").write_text(json.dumps(config))
    server = start(variables={"HF_HUB_OFFLINE": "1"})
    assert server.process.wait(TIMEOUT) == 1
    assert reason in server.log


def test_one_failed_load_does_not_wait_for_the_others(start, tmp_path, gate):
    scripted_model(tmp_path / "models/bad", {"option.load_error": tmp_path})
    server = start(model={"option.load_gate": gate})
    pid = int(server.wait_for_log(r"m worker \d+: started on cpu, pid (\d+)")[1])
    assert server.process.wait(TIMEOUT) == 1
    assert "bad failed to load: the script says no" in server.log
    assert is_gone(pid)


@pytest.mark.slow
def test_the_loading_timeout_bounds_silence_and_names_the_phase(start, gate):
    server = start(model={"option.load_steps": 45, "option.load_gate": gate, "option.model_loading_timeout": 8})
    assert server.process.wait(TIMEOUT) == 1
    assert "no progress for 8 s (option.model_loading_timeout) while waiting at the gate" in server.log


def test_a_taken_port_and_a_bad_flag_exit_1(start):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        server = start("--port", taken.getsockname()[1])
        assert server.process.wait(TIMEOUT) == 1
    assert "choose another with --port" in server.log
    assert start("--prot", 1).process.wait(TIMEOUT) == 1


@pytest.mark.slow
@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_installed_copy_serves_from_another_folder(start, tmp_path, form):
    environment = tmp_path / "other env"
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    if form == "wheel":
        subprocess.run([sys.executable, "-m", "build", "-o", tmp_path, REPOSITORY], check=True)
    package = next(tmp_path.glob("*.whl")) if form == "wheel" else f"git+{REPOSITORY.as_uri()}"
    # The wheel gets its dependencies as a user would, which checks their list; the other borrows ours, for speed.
    installs = [["torch==2.13.0"], [package]] if form == "wheel" else [["--no-deps", package]]
    for arguments in installs:
        subprocess.run([environment / "bin/python", "-m", "pip", "install", "-q", *arguments], check=True)
    borrowed = "" if form == "wheel" else sysconfig.get_path("purelib")
    server = start(
        "-m", checkpoints.SMOLLM2, command=[environment / "bin/rollserve"], variables={"PYTHONPATH": borrowed}
    ).ready()
    assert server.generate("1, 2, 3, 4,", 2) == " 5"
    where = [environment / "bin/python", "-c", "import rollserve_engine as e; print(e.__file__)"]
    assert subprocess.check_output(where, env=os.environ | {"PYTHONPATH": borrowed}, text=True).startswith(
        str(environment)
    )
    shutil.rmtree(environment)
