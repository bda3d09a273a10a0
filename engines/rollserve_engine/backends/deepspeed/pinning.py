"""Keeps each rank on cores of its own. Its weights then lie in the memory that is nearest to them."""

import os
from collections.abc import Collection
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from ...metadata.machine import ROOT
from .ranges import consecutive

# A rank gives up, or takes, so much of an equal share of the cores in order to end where a NUMA node ends.
NODE_SLACK = 0.25


class Core(NamedTuple):
    node: int
    cpus: tuple[int, ...]  # its hardware threads


def find_cores(allowed: Collection[int], root: Path = ROOT) -> list[Core]:
    """In the order of their NUMA nodes."""
    cores: dict[tuple[int, str], list[int]] = {}
    for cpu in sorted(allowed):
        folder, siblings = root / f"sys/devices/system/cpu/cpu{cpu}", str(cpu)
        node = next((int(link.name.removeprefix("node")) for link in folder.glob("node[0-9]*")), 0)
        with suppress(OSError):
            siblings = (folder / "topology/thread_siblings_list").read_text()
        cores.setdefault((node, siblings), []).append(cpu)
    return sorted(Core(node, tuple(cpus)) for (node, _), cpus in cores.items())


def divide_cores(cores: list[Core], ranks: int) -> list[list[Core]]:
    """There are at least as many cores as ranks."""
    share = len(cores) / ranks
    node_ends = [end for end in range(1, len(cores)) if cores[end - 1].node != cores[end].node]

    def bound(rank: int) -> int:
        near = [end for end in node_ends if abs(end - rank * share) <= NODE_SLACK * share]
        return min(near, key=lambda end: abs(end - rank * share), default=rank * len(cores) // ranks)

    return [cores[start:stop] for start, stop in pairwise([0, *map(bound, range(1, ranks)), len(cores)])]


def cpus_of(cores: list[Core]) -> list[int]:
    return sorted(cpu for core in cores for cpu in core.cpus)


def describe_cores(cores: list[Core]) -> str:
    runs = [(run.start, run.stop - 1) for run in consecutive(cpus_of(cores))]
    cpus = ",".join(f"{first}-{last}" if first < last else str(first) for first, last in runs)
    return f"CPU {cpus} (NUMA node {','.join(map(str, sorted({core.node for core in cores})))})"


def pin(cpus: Collection[int]) -> None:
    """All the threads of this process. Later ones inherit it."""
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cpus)
