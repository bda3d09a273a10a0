"""Runs `rollserve swarm` and its clients in a network namespace with only loopback, where the machine allows one."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import warnings
from itertools import count
from pathlib import Path

import httpx
import psutil
import pytest

from rollserve.artifacts.environments.interpreter import find_interpreter
from rollserve.config.model import load_model_config

from .cluster import NAMESPACE, PIPES
from .server import OUTSIDE_SETTINGS, REPOSITORY, TIMEOUT, Server, is_gone, wait_until

EXAMPLE = REPOSITORY / "examples/petals"


def family_of(pid):
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def wait_for_end(processes):
    wait_until(lambda: all(is_gone(process.pid) for process in processes), "the processes to end")


class SwarmClient(Server):
    """Serves on a Unix socket, which can be reached from outside the namespace."""

    def __init__(self, site, home):
        self._socket = site.new_file(".sock")
        settings = {"inference_address": f"unix:{self._socket}"}
        super().__init__(home, settings=settings, variables=site.variables, command=site.rollserve)

    def listening(self):
        self.wait_for_log("Listening on ")
        transport = httpx.HTTPTransport(uds=str(self._socket))
        self.client = self.client or httpx.Client(base_url="http://localhost", transport=transport, timeout=TIMEOUT)
        return self


class Command:
    def __init__(self, site, *arguments):
        self._out, self._err = site.new_file(".out"), site.new_file(".err")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(OUTSIDE_SETTINGS)}
        with self._out.open("w") as out, self._err.open("w") as err:
            command = [*site.rollserve, "swarm", *map(str, arguments)]
            self.process = subprocess.Popen(command, env=inherited | site.variables, stdout=out, stderr=err)

    @property
    def output(self):
        return self._out.read_text()

    @property
    def log(self):
        return self._err.read_text()

    @property
    def pids(self):
        """Of its servers, by their blocks."""
        return {blocks: int(pid) for blocks, pid in re.findall(r"blocks (\S+)\) is ready, pid (\d+)", self.log)}

    def ready(self):
        wait_until(lambda: "Ctrl-C" in self.log or self.process.poll() is not None, "the servers", 2 * TIMEOUT)
        assert self.process.poll() is None, self.log
        return self

    def stop(self):
        if self.process.poll() is None:
            family = family_of(self.process.pid)
            self.process.terminate()
            assert self.process.wait(TIMEOUT) == 0
            wait_for_end(family)


class Driver:
    """See petals_driver.py."""

    def __init__(self, site, role):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("ROLLSERVE_CACHE_DIR", site.variables["ROLLSERVE_CACHE_DIR"])
            python = find_interpreter(load_model_config(EXAMPLE, (), {}).settings, None, lambda progress: None)
        command = [*site.inside, python.executable, "-P", Path(__file__).with_name("petals_driver.py"), role]
        variables = os.environ | site.variables | python.variables_with({})
        self._process = subprocess.Popen(command, env=variables, start_new_session=True, **PIPES)

    def send(self, **arguments):
        print(json.dumps(arguments), file=self._process.stdin, flush=True)

    def receive(self):
        reply = json.loads(self._process.stdout.readline())
        assert "error" not in reply, reply["error"]
        return reply["answer"]

    def stop(self):
        with self._process:
            os.killpg(self._process.pid, signal.SIGKILL)


class Site:
    def __init__(self, variables):
        self.variables = variables | {"HF_HUB_OFFLINE": "1"}
        self._directory, self._names = Path(tempfile.mkdtemp(prefix="swarm")), count()  # short, for the sockets
        self._running = contextlib.ExitStack()
        self._namespace = subprocess.Popen(NAMESPACE, **PIPES)
        isolated = self._namespace.stdout.readline().strip() == "isolated"
        self.inside = inside = (*NAMESPACE, str(self._namespace.pid)) if isolated else ()
        self.rollserve = (*inside, sys.executable, "-m", "rollserve")
        if not isolated:
            warnings.warn("This machine allows no network namespace: the swarm runs on its loopback", stacklevel=1)

    def new_file(self, suffix):
        return self._directory / f"{next(self._names)}{suffix}"

    def swarm(self, *arguments):
        command = Command(self, *arguments)
        self._running.callback(command.stop)
        return command

    def driver(self, role):
        driver = Driver(self, role)
        self._running.callback(driver.stop)
        return driver

    def __enter__(self):
        return self

    def __exit__(self, *error):
        try:
            self._running.close()
        finally:
            self._namespace.communicate()
            shutil.rmtree(self._directory)


def prepared_site(tmp_path_factory):
    """Petals' environment is built once for a run of the tests."""
    variables = {"ROLLSERVE_CACHE_DIR": str(tmp_path_factory.getbasetemp() / "Petals cache é")}
    subprocess.run([sys.executable, "-m", "rollserve", "prepare", EXAMPLE], env=os.environ | variables, check=True)
    return Site(variables)
