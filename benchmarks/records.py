"""A run's records. The page is made from these alone, so it can be made again without measuring."""

import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar, get_args

import jsonlines

from benchmarks.workspace import BenchmarkError

NO_MODEL = ""


@dataclass(frozen=True)
class MachineRecord:
    cpu: str
    cores: int
    cache_bytes: int


@dataclass(frozen=True)
class ModelRecord:
    name: str
    weight_bytes: int
    has_targets: bool


@dataclass(frozen=True)
class Setup:
    """How a contender ran a model."""

    model: str
    contender: str
    version: str
    settings: str
    backend: str = ""


@dataclass(frozen=True)
class Sample:
    """One contender at one task, once. Those of one round can be compared. Units are seconds, bytes and tokens."""

    model: str
    task: str
    contender: str
    round: int
    figures: dict[str, float]


@dataclass(frozen=True)
class Failure:
    """`contender` is empty if the whole part failed."""

    model: str
    part: str
    contender: str
    reason: str


@dataclass(frozen=True)
class Finished:
    model: str
    part: str
    seconds: float


Record = MachineRecord | ModelRecord | Setup | Sample | Failure | Finished
# By the name that a file gives each kind.
_KINDS = {kind.__name__.removesuffix("Record"): kind for kind in get_args(Record)}
_R = TypeVar("_R", bound=Record)


@dataclass
class RunRecords:
    records: list[Record] = field(default_factory=list)
    file: Path | None = None
    """Gets each record at once, so that a failure loses none."""

    @classmethod
    def read(cls, files: Iterable[Path]) -> Self:
        """Where files measured the same thing, the later one wins."""
        records: list[Record] = []
        for file in files:
            try:
                with jsonlines.open(file) as lines:
                    later = [_KINDS[line["kind"]](**line["record"]) for line in lines]
            except (OSError, ValueError, KeyError, TypeError) as error:
                raise BenchmarkError(f"{file} does not hold a run's records: {error!r}") from error
            again = set(map(_subject, later)) - {None}
            records = [record for record in records if _subject(record) not in again] + later
        if not any(isinstance(record, MachineRecord) for record in records):
            raise BenchmarkError("there are no records")
        return cls(records)

    def add(self, record: Record, raw: Any = None) -> None:
        """`raw` is kept in the file only, for a closer look."""
        self.records.append(record)
        if self.file:
            with jsonlines.open(self.file, "a") as lines:
                kind = type(record).__name__.removesuffix("Record")
                lines.write({"kind": kind, "record": asdict(record), "raw": raw})

    def all(self, kind: type[_R]) -> list[_R]:
        return [record for record in self.records if isinstance(record, kind)]

    @property
    def machine(self) -> MachineRecord:
        return self.all(MachineRecord)[0]

    @property
    def models(self) -> list[ModelRecord]:
        """Each one once. It has the 16-bit targets if any part gave it them."""
        models: dict[str, ModelRecord] = {}
        for model in self.all(ModelRecord):
            if model.has_targets or model.name not in models:
                models[model.name] = model
        return list(models.values())

    def samples(self, model: str, task: str, contender: str | None = None) -> list[Sample]:
        wanted = (sample for sample in self.all(Sample) if (sample.model, sample.task) == (model, task))
        return [sample for sample in wanted if contender in (None, sample.contender)]

    def values(self, model: str, task: str, contender: str, figure: str) -> list[float]:
        return [one.figures[figure] for one in self.samples(model, task, contender) if figure in one.figures]

    def median(self, model: str, task: str, contender: str, figure: str = "tokens_per_second") -> float | None:
        values = self.values(model, task, contender, figure)
        return statistics.median(values) if values else None

    def paired_ratios(self, model: str, task: str, over: str, under: str, figure: str) -> list[float]:
        bases = {sample.round: sample.figures[figure] for sample in self.samples(model, task, under)}
        return [one.figures[figure] / bases[one.round] for one in self.samples(model, task, over) if one.round in bases]


def _subject(record: Record) -> tuple[str, ...] | None:
    match record:
        case Sample():
            return "task", record.model, record.task, record.contender
        case Failure() | Finished():
            return "part", record.model, record.part
    return None
