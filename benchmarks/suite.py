"""Which parts run, on which models and in what order. A part that fails is recorded, and the others go on."""

import sys
import time
import traceback
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

from benchmarks.checkpoint import ModelFolder
from benchmarks.contenders import four_bit
from benchmarks.contenders.registry import FLAT, INT8, UNCHUNKED
from benchmarks.harness import Harness, Run
from benchmarks.parts import (
    embeddings,
    fairness,
    front_end,
    growth,
    limits,
    long_prompt,
    memory,
    perplexity,
    ranks,
    restarts,
    sampling,
    speculation,
    speed,
    start,
)
from benchmarks.parts.families import random_file, second_turn
from benchmarks.parts.families import speed as family_speed
from benchmarks.parts.families.models import Family
from benchmarks.parts.four_bit import divergence
from benchmarks.parts.four_bit import speed as four_bit_speed
from benchmarks.records import NO_MODEL, Failure, Finished, ModelRecord
from benchmarks.workspace import BenchmarkError
from rollserve.client.http import ClientError
from rollserve.client.workloads import WORKLOADS

# In this order the parts reuse one another's servers, and `start` finds the caches warm.
_FOR_EACH_MODEL: dict[str, Callable[[Harness], None]] = {
    speed.PART: speed.measure,
    "perplexity": perplexity.measure,
    "sampling": sampling.measure,
    "memory": memory.measure,
    speculation.PART: speculation.measure,
    "long-prompt": long_prompt.measure,
    "growth": growth.measure,
    "start": start.measure,
}
PARTS = [
    "limits",
    four_bit_speed.PART,
    divergence.PART,
    family_speed.PART,
    restarts.PART,
    fairness.PART,
    ranks.PART,
    "front-end",
    embeddings.PART,
    *_FOR_EACH_MODEL,
    "flat",
]


def run_suite(
    run: Run,
    parts: Collection[str],
    models: Sequence[str],
    flat_models: Sequence[str],
    flat_rounds: int,
    four_bit_model: str = NO_MODEL,
    families: Sequence[Family] = (),
) -> None:
    def if_chosen(part: str, measure: Callable[[Run], None]) -> None:
        if part in parts:
            _attempt(run, NO_MODEL, part, partial(measure, run))

    if_chosen("limits", limits.measure)
    _at_four_bits(run, parts, four_bit_model)
    if restarts.PART in parts and four_bit_model:
        _on_model(run, four_bit_model, {restarts.PART: restarts.measure}, has_targets=False)
    if fairness.PART in parts and four_bit_model:
        _on_model(run, four_bit_model, {fairness.PART: fairness.measure}, has_targets=False)
    if ranks.PART in parts:
        precisions: dict[str, Sequence[str]] = {four_bit_model: [four_bit.Q4_0]}
        for model, own in (precisions | dict.fromkeys(models[-1:], ranks.PRECISIONS)).items():
            if model:
                _on_model(run, model, {ranks.PART: partial(ranks.measure, own)}, has_targets=False)
    if family_speed.PART in parts:
        for family in families:
            _on_family(run, family)
    run = replace(
        run,
        contenders=[name for name in run.contenders if name not in four_bit.ENTRIES],
        workloads=[workload for workload in run.workloads if workload.name in WORKLOADS],
    )
    if_chosen("front-end", front_end.measure)
    if_chosen(embeddings.PART, embeddings.measure)
    if chosen := {part: measure for part, measure in _FOR_EACH_MODEL.items() if part in parts}:
        usual = replace(run, contenders=[name for name in run.contenders if name != FLAT])
        for model in models:
            _on_model(usual, model, chosen, has_targets=True)
    if "flat" in parts:
        # These models have no targets, so they skip prefix, which is slow, and the peer's settings that are for it.
        contenders = [name for name in run.contenders if name not in (INT8, UNCHUNKED)]
        workloads = [workload for workload in run.workloads if not workload.shared_tokens]
        shorter = replace(run, rounds=flat_rounds, contenders=contenders, workloads=workloads, reference=NO_MODEL)
        for model in flat_models:
            _on_model(shorter, model, {speed.PART: speed.measure}, has_targets=False)
    if len(parts) > 1:
        if_chosen("limits", limits.measure)  # Again, in case the machine was slower at the start.


def _at_four_bits(run: Run, parts: Collection[str], model: str) -> None:
    workloads = [workload for workload in run.workloads if workload.name in four_bit.WORKLOADS]
    workloads.sort(key=lambda workload: workload.clients)  # The large caches come last, when few contenders are left.
    chosen: dict[str, Callable[[Harness], None]] = {}
    if four_bit_speed.PART in parts:
        chosen |= {four_bit_speed.part_name(one): partial(four_bit_speed.measure, one) for one in workloads}
    if divergence.PART in parts:
        chosen[divergence.PART] = divergence.measure
    if model and chosen and four_bit.ENTRIES.keys() & run.contenders:
        _on_model(replace(run, workloads=workloads), model, chosen, has_targets=False)


def _on_family(run: Run, family: Family) -> None:
    chosen: dict[str, Callable[[Harness], None]] = {}
    if {family_speed.OURS, *family_speed.PEERS} & {*run.contenders}:
        workloads = (workload for workload in run.workloads if workload.name in family_speed.WORKLOADS)
        chosen |= {family_speed.part_name(one.name): partial(family_speed.measure, one) for one in workloads}
    if family.is_hybrid and family_speed.OURS in run.contenders:
        chosen[family_speed.part_name(second_turn.SECOND_TURN)] = second_turn.measure
    if chosen:
        _on_model(
            run, family.name, chosen, has_targets=False, fetch=lambda _: random_file.prepare(family, run.workspace)
        )


def _on_model(
    run: Run,
    name: str,
    parts: dict[str, Callable[[Harness], None]],
    *,
    has_targets: bool,
    fetch: Callable[[str], ModelFolder] = ModelFolder.fetch,
) -> None:
    try:
        harness = Harness(run, fetch(name))
    except (BenchmarkError, OSError) as error:
        print(error, file=sys.stderr)
        for part in parts:
            run.results.add(Failure(name, part, "", str(error)))
        return
    run.results.add(ModelRecord(name, harness.checkpoint.weight_bytes, has_targets))
    try:
        for part, measure in parts.items():
            if not _attempt(run, name, part, partial(measure, harness)):
                harness.stop_all()
    finally:
        harness.stop_all()


def _attempt(run: Run, model: str, part: str, measure: Callable[[], None]) -> bool:
    print(f"{time.strftime('%H:%M:%S')} {part} {model}", file=sys.stderr)
    began = time.monotonic()
    try:
        measure()
    except Exception as error:
        expected = isinstance(error, BenchmarkError | ClientError)
        print(f"{part} failed: {error}" if expected else traceback.format_exc(), file=sys.stderr)
        run.results.add(Failure(model, part, "", str(error) if expected else repr(error)))
        return False
    finally:
        run.results.add(Finished(model, part, time.monotonic() - began))
    return True
