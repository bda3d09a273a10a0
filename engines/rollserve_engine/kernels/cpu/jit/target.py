"""What the kernels need to know about a processor."""

from dataclasses import dataclass
from functools import cache

from llvmlite import binding


@dataclass(frozen=True)
class Target:
    cpu: str
    features: str
    lanes: int  # float32 values in a vector register
    registers: int
    converts_float16: bool

    @property
    def accumulators(self) -> int:
        """The registers that an inner loop may fill with sums; its operands need the rest."""
        return self.registers * 3 // 4

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


def describe(cpu: str, features: set[str]) -> Target:
    flags = ",".join(f"+{feature}" for feature in sorted(features))
    if "avx512f" in features:
        return Target(cpu, flags, lanes=16, registers=32, converts_float16=True)
    if "avx2" in features:
        return Target(cpu, flags, lanes=8, registers=16, converts_float16="f16c" in features)
    arm = binding.get_process_triple().startswith(("aarch64", "arm64"))
    return Target(cpu, flags, lanes=4, registers=32 if arm else 16, converts_float16=arm)


@cache
def host_target() -> Target:
    try:
        features = binding.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot list them on every system; the CPU's name then implies them
        return describe(binding.get_host_cpu_name(), set())
    target = describe(binding.get_host_cpu_name(), {name for name, present in features.items() if present})
    # A hypervisor may hide features that the CPU's name implies, so the absent ones are named too.
    return Target(target.cpu, features.flatten(), target.lanes, target.registers, target.converts_float16)
