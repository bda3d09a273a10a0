"""Real virtual environments, filled by the real pip from tiny local wheels."""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from rollserve.artifacts.environments import virtualenv
from rollserve.artifacts.environments.interpreter import find_interpreter
from rollserve.artifacts.environments.python import Interpreter
from rollserve.artifacts.environments.requirements import Requirements
from rollserve.artifacts.environments.steps import Steps
from rollserve.config.settings.model import ModelSettings
from rollserve.errors import LoadFailed
from tests.support.cluster import Cluster, ClusterServer
from tests.support.server import TIMEOUT, is_gone, scripted_model, wait_until, write_properties
from tests.support.wheels import write_project, write_wheel

HANDLER = """
import sys
import greeting, tqdm, pytest
from djl_python import Output

def handle(inputs):
    if not inputs.is_empty():
        return Output().add_as_json([greeting.TEXT, tqdm.SHADOW, pytest.__file__, sys.prefix])
"""
BARE_HANDLER = """
import importlib.util, sys
from djl_python import Output

def handle(inputs):
    if not inputs.is_empty():
        return Output().add_as_json([sys.prefix, bool(importlib.util.find_spec("starlette"))])
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLSERVE_CACHE_DIR", str(tmp_path / "cache é"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.delenv("DJL_VENV_DIR", raising=False)
    return tmp_path / "cache é/environments"


@pytest.fixture
def model(tmp_path):
    (tmp_path / "a 模型").mkdir()
    return tmp_path / "a 模型"


def find(directory, **settings):
    return find_interpreter(ModelSettings(**settings), directory, lambda progress: None)


def files_of(directory):
    return sorted(directory.rglob("*"))


def test_handlers_run_in_their_own_environments(start, tmp_path, cache):
    own = tmp_path / "models/own"
    write_wheel(own / "requirements", "words", source="HELLO = 'hello'")
    write_wheel(own / "requirements", "tqdm", "99", "SHADOW = True")  # The server has an older one.
    bundled = write_wheel(own / "lib", "greeting", source="from words import HELLO as TEXT", needs=["words"])
    (own / "requirements.txt").write_text(f"./lib/{bundled.name}  # bundled\ntqdm>=99\npytest\n")
    (own / "model.py").write_text(HANDLER)
    bare = write_properties(tmp_path / "models/bare/serving.properties", {"option.pythonExecutable": "py/bin/python"})
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", bare / "py"], check=True)
    (bare / "model.py").write_text(BARE_HANDLER)
    before, version = files_of(tmp_path / "models"), metadata.version("tqdm")

    server = start().ready()
    text, shadowed, borrowed, prefix = server.post({}, "/predictions/own").json()
    assert (text, shadowed, borrowed) == ("hello", True, pytest.__file__)
    assert Path(prefix).is_relative_to(cache)
    assert "own: installing requirements.txt from its wheels" in server.log
    assert server.post({}, "/predictions/bare").json() == [str(bare / "py"), False]
    assert files_of(tmp_path / "models") == before
    assert metadata.version("tqdm") == version

    # Another process, and another place: the content is the same, so nothing is built.
    moved, phases = own.rename(tmp_path / "moved"), []
    again = find_interpreter(ModelSettings(), moved, lambda progress: phases.append(progress.phase))
    assert again.executable == f"{prefix}/bin/python"
    assert phases == ["looking for its environment"]


def test_a_failed_install_gives_pips_output_and_leaves_nothing(model, cache):
    # It would replace the server's torch with another build.
    wheel = write_wheel(model, "vision", needs=["torch==1.0"])
    write_wheel(model / "more", "torch", "1.0")
    (model / "requirements.txt").write_text(f"--find-links more\n{wheel.name}\n")
    with pytest.raises(LoadFailed, match=r"(?s)installing requirements.txt failed:.*vision 1.0 depends on torch==1.0"):
        find(model)
    assert not list(cache.glob("model-*/build-*"))


def test_a_build_survives_being_killed_and_being_asked_for_twice(model, gate, cache):
    scripted_model(model)
    write_project(model / "project", "greeting", "TEXT = 'built'")
    (model / "requirements.txt").write_text("./project\n")
    before, builders = files_of(model), Path(f"{gate}.builders")

    def prepare():
        command, variables = [sys.executable, "-m", "rollserve", "prepare", model], {"BUILD_GATE": str(gate)}
        return subprocess.Popen(
            command, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )

    def started(count):
        return wait_until(lambda: builders.exists() and builders.read_text().split()[count - 1 :], "a build")

    with prepare() as killed:
        (orphan,) = started(1)
        killed.kill()
    wait_until(lambda: is_gone(int(orphan)), "pip to end with its parent")

    with prepare() as first:
        started(2)
        with prepare() as second:
            try:
                assert any("waiting for another build" in line for line in second.stderr)
            finally:
                gate.touch()
            outputs = [process.communicate(timeout=TIMEOUT)[0] for process in (first, second)]
    assert (first.returncode, second.returncode, outputs[0]) == (0, 0, outputs[1])
    assert len(builders.read_text().split()) == 2
    assert len(list(cache.glob("model-*/build-*"))) == 1
    python = outputs[0].partition("python: ")[2].strip()
    assert subprocess.check_output([python, "-c", "import greeting; print(greeting.TEXT)"], text=True) == "built\n"
    assert files_of(model) == before


def test_a_stalled_command_is_ended_and_shows_no_password(tmp_path):
    command = ["sh", "-c", "echo $$ https://me:secret@index/; exec sleep 600"]
    with pytest.raises(
        LoadFailed, match=r"no progress for 1.5 s .* while waiting\n\d+ https://\*\*\*@index/"
    ) as caught:
        Steps(tmp_path, lambda progress: None, 1.5).run("waiting", command, os.environ)
    assert is_gone(int(str(caught.value).split()[-2]))


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("./a b/x-1-py3-none-any.whl[extra] ; python_version > '3'", "a b/x-1-py3-none-any.whl"),
        ("x.tar.gz --hash=sha256:00", "x.tar.gz"),
        ("x @ file://MODEL/lib/x%20y.zip", "lib/x y.zip"),
        ("-e ./project", "project/deep/code.py"),
        (".", "setup.py"),
        ("--find-links=wheels", "wheels/x.whl"),
        ("-r \\\n  nested/more.txt", "nested/deeper.txt"),
        ("x", "requirements/x.whl"),
        ("../beside/x.whl", "../beside/x.whl"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_key_follows_every_file_that_pip_reads(model, tmp_path, line, file, encoding):
    (model / "requirements.txt").write_text(line.replace("MODEL", model.as_uri()[7:]), encoding)
    for name, text in {"nested/more.txt": "-c deeper.txt", file: "one"}.items():
        (model / name).parent.mkdir(parents=True, exist_ok=True)
        (model / name).write_text(text)
    first = Requirements.of(model).fingerprint()
    (model / "model.safetensors").write_text("weights")
    assert Requirements.of(model).fingerprint() == first
    (model / file).write_text("two")
    assert Requirements.of(model).fingerprint() != first
    assert (Requirements.of(model).stage(tmp_path / "stage") / file).read_text() == "two"


def test_a_model_with_nothing_to_install_uses_the_servers_python(model, cache, caplog):
    (model / "requirements.txt").write_text("# nothing yet\n\n")
    (model / "requirements").mkdir()
    assert find(model) == Interpreter()
    assert "requirements is not used" in caplog.text
    assert not cache.exists()


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (None, "there is no program .*/bin/python"),
        ("echo broken >&2; exit 1", "is not a working Python 3.11 or newer: broken"),
        ("""echo '{"version": [3, 9]}'""", "is Python 3.9, but workers need"),
    ],
)
def test_an_unusable_interpreter_is_named(model, script, message):
    if script:
        (model / "bin").mkdir()
        (model / "bin/python").write_text(f"#!/bin/sh\n{script}\n")
        (model / "bin/python").chmod(0o755)
    with pytest.raises(LoadFailed, match=f"option.pythonExecutable: .*{message}"):
        find(model, python_executable="bin/python")


def test_a_cache_that_cannot_be_written_is_named(model, cache):
    cache.parent.touch()
    with pytest.raises(LoadFailed, match=r"cannot write to .*ROLLSERVE_CACHE_DIR"):
        find(model, python_executable=sys.executable)


def test_a_linked_package_comes_with_what_it_needs_and_no_more():
    linked = virtualenv.with_dependencies(["torch"], without={"jinja2"})
    assert {"torch", "sympy", "mpmath"} <= linked.keys()
    assert not {"jinja2", "markupsafe", "numpy", "transformers"} & linked.keys()
    assert {"torch", "torchgen"} <= {entry.name for entry in virtualenv.top_level_entries(linked["torch"])}


@pytest.mark.slow
def test_a_ray_node_builds_its_own(tmp_path):
    model = tmp_path / "models/m"
    write_wheel(model / "requirements", "greeting", source="TEXT = 'hello'")
    write_wheel(model / "requirements", "tqdm", "99", "SHADOW = True")
    (model / "requirements.txt").write_text("greeting\ntqdm>=99\n")
    (model / "model.py").write_text(HANDLER)
    with Cluster() as cluster:
        cluster.variables["ROLLSERVE_CACHE_DIR"] = str(tmp_path / "node")
        cluster.start_node("head")
        with ClusterServer(cluster, tmp_path, variables={"ROLLSERVE_CACHE_DIR": str(tmp_path / "front")}) as server:
            text, *_, prefix = server.ready().post({}).json()
    assert text == "hello"
    assert Path(prefix).is_relative_to(tmp_path / "node")
