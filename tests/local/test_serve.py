"""`rollserve.serve`. Its models are handlers, which start quickly."""

import asyncio
import re
import signal
import subprocess
import sys
import textwrap

import httpx
import psutil
import pytest

import rollserve
from tests.support.server import REPOSITORY, handler_model, is_gone, wait_until

# Like a library that keeps a helper, and takes it out of its process group.
HANDLER = """
import os, subprocess, sys, time
from pathlib import Path
from djl_python import Output

helper = subprocess.Popen(["sleep", "600"], start_new_session=True)
if "STALL" in os.environ:
    Path(os.environ["STALL"]).touch()
    time.sleep(600)

def handle(inputs):
    if not inputs.is_empty():
        return Output().add_as_json({"python": sys.executable})
"""


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return handler_model(tmp_path / "a model, = é", HANDLER, {"job_queue_size": 3})


def family(pid):
    return [process.pid for process in psutil.Process(pid).children(recursive=True)]


def test_it_serves_under_a_running_loop_with_its_settings_and_leaves_nothing(model, monkeypatch):
    (model.parent / "config.properties").write_text("max_request_size=1")
    monkeypatch.setenv("SERVING_INFERENCE_ADDRESS", "unix:elsewhere")
    monkeypatch.setenv("SERVING_API_KEY", "other")
    settings = {"api_key": "hunter2", "access_log": "json", "spare_process": False, "acess_log": "off"}

    async def cell():
        with pytest.warns(UserWarning, match="acess_log"):
            server = rollserve.serve(model, f"b={model}", settings=settings, model_settings={"job_queue_size": 9})
        with server:
            async with httpx.AsyncClient(base_url=server.url, trust_env=False) as client:
                assert (await client.post("/predictions/b", json={})).status_code == 401
                client.headers["authorization"] = "Bearer hunter2"
                for name in server.models:
                    assert (await client.post(f"/predictions/{name}", json={})).json() == {"python": sys.executable}
                assert (await client.get("/models/b")).json()[0]["models"][0]["queueSize"] == 9
            assert "hunter2" not in str(psutil.Process(server.pid).cmdline())
            return server, [server.pid, *family(server.pid)]

    server, pids = asyncio.run(cell())
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+", server.url)
    assert (len(server.models), len(pids) >= 5, all(map(is_gone, pids))) == (2, True, True)
    assert '"status":401' in server.log.replace(" ", "")
    server.close()
    assert "stopped" in repr(server)


@pytest.mark.parametrize(
    ("source", "arguments", "cause"),
    [
        ("raise ValueError('not today')\ndef handle(inputs): ...", {}, "m failed to load: .*not today"),
        ("def handle(inputs): ...", {"settings": {"shutdown_timeout": "soon"}}, "settings: shutdown_timeout must be"),
        ("def handle(inputs): ...", {"model_settings": {"minWorkers": -1}}, "model_settings: minWorkers must be"),
        ("import time\ntime.sleep(600)\ndef handle(inputs): ...", {"timeout": 1}, "not ready within 1 s"),
    ],
)
def test_a_failed_start_raises_its_cause(tmp_path, source, arguments, cause):
    before = set(family(None))
    with pytest.raises(rollserve.StartError, match=f"(?s){cause}"):
        rollserve.serve(handler_model(tmp_path / "m", source), **arguments)
    assert all(map(is_gone, set(family(None)) - before))


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(TypeError, match="not list"):
        rollserve.serve(["a"])
    with pytest.raises(TypeError, match=r"option\.env must be text"):
        rollserve.serve("a", model_settings={"option.env": {}})


CALLER = """
import os, sys, time, rollserve
try:
    with rollserve.serve(sys.argv[1]) as server:
        if not (fork := os.fork()):  # As a data loader's does, it holds all of the caller's pipes.
            server.close()
            sys.stdin.read()
            os._exit(0)
        print(fork, flush=True)
        time.sleep(600)
except KeyboardInterrupt:
    print("interrupted", flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.parametrize("loading", [False, True])
def test_nothing_outlives_a_caller_that_is_killed_or_interrupted(model, gate, monkeypatch, number, loading):
    if loading:
        monkeypatch.setenv("STALL", str(gate))
    command = [sys.executable, "-c", CALLER, f"m={model}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as caller:
        try:
            fork = wait_until(gate.exists) if loading else int(caller.stdout.readline())
            pids = set(family(caller.pid)) - {fork}
            assert len(pids) >= 3
            caller.send_signal(number)
            if number == signal.SIGINT:
                assert (caller.stdout.readline(), all(map(is_gone, pids))) == ("interrupted\n", True)
            wait_until(lambda: all(map(is_gone, pids)), timeout=20)
        finally:
            caller.kill()


def test_the_package_imports_nothing_until_it_is_asked():
    script = """
    import sys
    before = set(sys.modules)
    import rollserve
    assert set(sys.modules) - before == {"rollserve"}
    from rollserve import serve
    assert not {"torch", "starlette", "uvloop", "httpx"} & set(sys.modules)
    """
    assert subprocess.run([sys.executable, "-c", textwrap.dedent(script)]).returncode == 0


@pytest.mark.slow
def test_the_first_example_of_the_docs_runs(capsys):
    exec(re.search(r"```python\n(.*?)```", (REPOSITORY / "docs/python.md").read_text(), re.DOTALL)[1], {})
    assert capsys.readouterr().out.strip()
