"""A real Ray cluster on loopback, in a network namespace of its own where the machine allows one."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import httpx
import psutil

from .network import NAMESPACE, PIPES
from .server import REPOSITORY, TIMEOUT, Server, is_gone, wait_until

NODE = (sys.executable, "-P", str(Path(__file__).with_name("ray_node.py")))


class ClusterServer(Server):
    """Serves on a Unix socket, which can be reached from outside the namespace."""

    def __init__(self, cluster, home, address=None, variables=None, python=("-m", "rollserve")):
        self._socket = cluster.directory / f"{secrets.token_hex(4)}.sock"
        super().__init__(
            home,
            settings={"inference_address": f"unix:{self._socket}", "ray_address": address or cluster.address},
            variables=cluster.variables | (variables or {}),
            command=(*cluster.inside, sys.executable, *python),
        )

    def listening(self):
        self.wait_for_log("Listening on ")
        transport = httpx.HTTPTransport(uds=str(self._socket))
        self.client = self.client or httpx.Client(base_url="http://localhost", transport=transport, timeout=TIMEOUT)
        return self


class Cluster:
    def __init__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="ray"))  # short, since it holds Ray's Unix sockets
        self.address = None
        self.nodes = {}
        self.variables = {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it finds its address by a route to a public resolver
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "HF_HUB_OFFLINE": "1",
        }
        self._namespace = subprocess.Popen(NAMESPACE, **PIPES)
        isolated = self._namespace.stdout.readline().strip() == "isolated"
        self.inside = (*NAMESPACE, str(self._namespace.pid)) if isolated else ()
        if not isolated:
            warnings.warn("This machine allows no network namespace: Ray runs on its loopback", stacklevel=1)

    def start_node(self, name):
        """The first is the head. Each has a hub cache of its own."""
        path = os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")]))
        variables = {"PYTHONPATH": path, "HF_HUB_CACHE": str(self.hub_cache(name))}
        command = [*self.inside, *NODE, name, str(self.directory), *filter(None, [self.address])]
        self.nodes[name] = subprocess.Popen(command, env=os.environ | self.variables | variables, **PIPES)
        self.address = self.nodes[name].stdout.readline().strip()
        assert self.address.startswith("127.0.0.1:"), f"node {name} did not start"

    def hub_cache(self, name):
        return self.directory / f"hub-{name}"

    def processes(self, name):
        node = psutil.Process(self.nodes[name].pid)
        return [node, *node.children(recursive=True)]

    def running(self, word):
        """The live processes, on all nodes, that have this in their command line."""
        found = []
        for process in (process for name in self.nodes for process in self.processes(name)):
            with contextlib.suppress(psutil.NoSuchProcess):
                if word in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def stop_node(self, name):
        """As a power cut would: every process is frozen before any dies, so none can tell of another's end."""
        processes = self.processes(name)
        for end in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    end(process)
        self.nodes.pop(name).communicate()
        wait_until(lambda: all(is_gone(process.pid) for process in processes), f"node {name} to end")

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for name in reversed(list(self.nodes)):
            self.stop_node(name)
        self._namespace.communicate()
        shutil.rmtree(self.directory)
