"""Follows the docs' recipes for several machines, on the hosts of a `Network`."""

import os
import re
import subprocess
import sys
from itertools import count
from pathlib import Path

from .checkpoints import assert_greedy, byte_level_tokenizer, transformers_model
from .network import HostServer
from .server import OUTSIDE_SETTINGS, REPOSITORY, wait_for_output

PROMPT = "The quick brown"


def shell_blocks(page, heading):
    section = (REPOSITORY / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```sh\n(.*?)```", section, re.DOTALL)


def assert_as_in_one_process(stream, checkpoint, length):
    """Reads the rest of a stream that continues `PROMPT`."""
    tokens = [record["token"]["id"] for record in stream.read().records]
    assert len(tokens) == length, stream.records[-1]
    assert_greedy(transformers_model(checkpoint), byte_level_tokenizer().encode(PROMPT), tokens, length)


class Terminal:
    def __init__(self, machine, script, file):
        self._file = file
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(OUTSIDE_SETTINGS)}
        with file.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self.process = machine.host.start(
                "bash", "-c", script, cwd=machine.home, env=inherited | machine.variables, **streams
            )

    @property
    def text(self):
        return self._file.read_text(errors="replace")

    def wait_for(self, pattern):
        return wait_for_output(self.process, self._file, pattern)


class Machine:
    """A new host with a home of its own, and this Python's commands on its PATH."""

    def __init__(self, network, directory, variables):
        self.host = network.add_host()
        self.address, self.home = self.host.address, directory / self.host.port
        self.home.mkdir()
        self.variables = variables | {
            "HOME": str(self.home),
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")])),
            "HF_HUB_OFFLINE": "1",
        }
        self._terminals = count()

    def type(self, script):
        return Terminal(self, script, self.home / f"terminal-{next(self._terminals)}.log")

    def serve(self, script):
        """The script ends in `rollserve serve`."""
        return HostServer(self.host, self.home, command=("bash", "-c", script), variables=self.variables)
