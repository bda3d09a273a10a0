"""What a run measured, and the figures quoted from it."""

from dataclasses import dataclass, field

from benchmarks.contenders.base import Description
from benchmarks.stats import Speed, median_speed


@dataclass(frozen=True)
class Load:
    """One start of a contender, from launching its process until it has made one token."""

    round: int
    contender: str
    description: Description
    seconds: float
    peak_bytes: int


@dataclass(frozen=True)
class Timing:
    """One contender on one workload in one round."""

    round: int
    contender: str
    workload: str
    speed: Speed
    peak_bytes: int
    harness_cpu_seconds: float
    """What the load generator and the memory sampler took from the cores meanwhile."""


@dataclass
class Results:
    """Speeds are medians over the rounds. Memory is the worst round, since that is what has to fit."""

    model: str
    weight_bytes: int
    cpu: str
    cores: int
    loads: list[Load] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)

    @property
    def rounds(self) -> int:
        return len({load.round for load in self.loads})

    @property
    def contenders(self) -> list[str]:
        return list(dict.fromkeys(load.contender for load in self.loads))

    @property
    def workloads(self) -> list[str]:
        return list(dict.fromkeys(timing.workload for timing in self.timings))

    def loads_of(self, contender: str) -> list[Load]:
        return [load for load in self.loads if load.contender == contender]

    def timings_of(self, contender: str, workload: str) -> list[Timing]:
        return [timing for timing in self.timings if (timing.contender, timing.workload) == (contender, workload)]

    def speed(self, contender: str, workload: str) -> Speed:
        return median_speed([timing.speed for timing in self.timings_of(contender, workload)])

    def throughput_range(self, contender: str, workload: str) -> tuple[float, float]:
        rates = [timing.speed.tokens_per_second for timing in self.timings_of(contender, workload)]
        return min(rates), max(rates)

    def load_peak_bytes(self, contender: str) -> int:
        return max(load.peak_bytes for load in self.loads_of(contender))

    def workload_peak_bytes(self, contender: str, workload: str) -> int:
        return max(timing.peak_bytes for timing in self.timings_of(contender, workload))
