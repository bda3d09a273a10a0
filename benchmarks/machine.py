"""Facts about the hardware, which every figure has to be quoted with."""

import platform
from contextlib import suppress
from pathlib import Path

import psutil

_VECTOR_EXTENSIONS = ("avx2", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "sve")


def usable_cores() -> int:
    """Physical cores, less any that this process may not run on."""
    allowed = len(psutil.Process().cpu_affinity() or ()) if psutil.LINUX else psutil.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def cpu_description() -> str:
    """Virtual machines blur the CPU's name, so the family and the vector extensions go with it."""
    info = _cpuinfo()
    details = [f"family {info['cpu family']}"] if "cpu family" in info else []
    details += vector_extensions()
    name = info.get("model name") or platform.processor() or platform.machine()
    return f"{name} ({', '.join(details)})" if details else name


def cache_bytes() -> int:
    """All the caches that the usable cores can reach, each counted once. 0 where the system does not say."""
    sizes = {}
    for cpu in (psutil.Process().cpu_affinity() or ()) if psutil.LINUX else ():
        for cache in Path(f"/sys/devices/system/cpu/cpu{cpu}/cache").glob("index*"):
            with suppress(OSError, ValueError):
                kilobytes = int((cache / "size").read_text().strip().removesuffix("K"))
                sizes[cache.name, (cache / "shared_cpu_list").read_text()] = kilobytes * 1024
    return sum(sizes.values())


def vector_extensions() -> list[str]:
    info = _cpuinfo()
    flags = (info.get("flags") or info.get("Features", "")).split()
    return [extension for extension in _VECTOR_EXTENSIONS if extension in flags]


def _cpuinfo() -> dict[str, str]:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
