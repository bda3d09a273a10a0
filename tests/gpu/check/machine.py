"""What this machine has: its cards, and the packages that rollserve and its tests need."""

import json
import os
import platform
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

REPOSITORY = Path(__file__).parents[3]
PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text(encoding="utf-8"))["project"]
FOR_TESTS = ["pytest", "hypothesis", "triton"]
GIB = 1 << 30
# In a process of its own, which gives the card's memory back.
LIST_CARDS = """
import json, torch
cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() * torch.cuda.is_available()))
print(json.dumps([[card.name, card.total_memory, f"{card.major}.{card.minor}"] for card in cards]))
"""


class Card(NamedTuple):
    name: str
    memory: int
    capability: str

    def __str__(self):
        return f"{self.name} ({self.memory / GIB:.0f} GiB, compute capability {self.capability})"


def find_cards():
    done = subprocess.run([sys.executable, "-c", LIST_CARDS], capture_output=True, text=True)
    return [] if done.returncode else [Card(*card) for card in json.loads(done.stdout.splitlines()[-1])]


def has_driver():
    return Path("/proc/driver/nvidia/version").exists() and os.environ.get("CUDA_VISIBLE_DEVICES") != ""


def cores():
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def _version(name):
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _numbers(version):
    return tuple(map(int, re.match(r"\d+(\.\d+)*", version)[0].split(".")))


def software():
    versions = (f"{name} {_version(name) or 'missing'}" for name in ("torch", "triton", "transformers"))
    return ", ".join([f"Python {platform.python_version()}", *versions])


def stand_in_for_install(folder):
    """The server asks for its own version, which a clone has only in its pyproject.toml."""
    if not _version("rollserve"):
        (info := folder / f"rollserve-{PROJECT['version']}.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: rollserve\nVersion: {PROJECT['version']}\n")
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(folder)]))


def unmet_requirements():
    for requirement in (*PROJECT["dependencies"], *FOR_TESTS):
        name, lowest = re.match(r"([\w-]+)(?:>=([\d.]+))?", requirement).groups()
        if not (version := _version(name)):
            yield f"`{requirement}` (missing)"
        elif lowest and _numbers(version) < _numbers(lowest):
            yield f"`{requirement}` (has {version})"
