"""The memory and cores that this process may really use. In a container they are not the machine's."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")
# As torch, CUDA, Triton, cuBLAS and NCCL say it.
MEMORY_WORDS = re.compile(
    r"cuda[^\n]{0,20}out of memory|CUBLAS_STATUS_ALLOC_FAILED|can't allocate memory", re.IGNORECASE
)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Or was raised from an error that is."""
    if error is None:
        return False
    by_type = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return by_type or bool(MEMORY_WORDS.search(str(error))) or is_out_of_memory(error.__cause__)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in version 1 and 2: any of them may hold the tightest limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        own = Path(group.lstrip("/"))
        yield from (mount / level for level in (own, *own.parents))


def cgroup_memory_left(root: Path = ROOT) -> int | None:
    left = []
    for folder in _cgroup_folders("memory", root):
        limits = [_read(folder / name).strip() for name in ("memory.max", "memory.high", "memory.limit_in_bytes")]
        usage = _read(folder / "memory.current") or _read(folder / "memory.usage_in_bytes")
        statistics = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
        # Cached files count as used, but the kernel drops them before it kills anything.
        files = sum(
            int(statistics.get(f"total_{kind}", statistics.get(kind, 0))) for kind in ("inactive_file", "active_file")
        )
        left += [max(0, int(limit) - int(usage) + files) for limit in limits if limit.isdigit() and usage]
    return min(left, default=None)


def cgroup_cores(root: Path = ROOT) -> int | None:
    quotas = []
    for folder in _cgroup_folders("cpu", root):
        words = (
            _read(folder / "cpu.max") or f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        )
        match words.split():
            case [quota, period] if quota.isdigit():
                # Rounded down: a throttled thread stalls all the others.
                quotas.append(max(1, math.floor(int(quota) / int(period))))
    return min(quotas, default=None)


def available_memory() -> int:
    import psutil

    machine, group = psutil.virtual_memory().available, cgroup_memory_left()
    return machine if group is None else min(machine, group)


def usable_cores() -> int:
    """Physical cores: two threads on one core share its arithmetic units."""
    import psutil

    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min((count for count in (allowed, psutil.cpu_count(logical=False), cgroup_cores()) if count), default=1)
