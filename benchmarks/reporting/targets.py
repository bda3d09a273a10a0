"""What rollserve has to achieve at 16 bits, and whether a run shows it."""

import statistics
from functools import partial

from benchmarks.contenders.registry import DEFAULTS, INT8, OURS, is_peer, labels
from benchmarks.harness import LOAD
from benchmarks.parts.front_end import BARE, FRONT_END, STREAMS
from benchmarks.parts.long_prompt import LONG_PROMPT
from benchmarks.parts.memory import MEMORY
from benchmarks.parts.perplexity import PERPLEXITY
from benchmarks.parts.sampling import SAMPLING
from benchmarks.parts.speculation import CHAT, EDITING
from benchmarks.parts.start import SCRIPT, START
from benchmarks.records import NO_MODEL, ModelRecord, RunRecords
from benchmarks.reporting import embeddings, fairness, families, four_bit, ranks, restarts
from benchmarks.reporting.verdicts import (
    MEMORY_ALLOWANCE,
    Comparison,
    PerformanceTarget,
    Verdict,
    fastest,
    medians,
    quotient,
    speed_ratio,
)

_LOAD_TIMES_WEIGHTS = 1.2


def fastest_peer(results: RunRecords, model: str, workload: str) -> str | None:
    return fastest(results, model, workload, filter(is_peer, labels(results)))


def _against_peers(workload: str, results: RunRecords, model: ModelRecord) -> Comparison | None:
    peer = fastest_peer(results, model.name, workload)
    return medians(workload, OURS, peer, "tokens_per_second", results, model) if peer else None


def _paired(
    task: str, over: str, under: str, figure: str, results: RunRecords, model: ModelRecord
) -> Comparison | None:
    """The median of the pairs' ratios, in which the machine's drift cancels."""
    ratios = results.paired_ratios(model.name, task, over, under, figure)
    found = medians(task, over, under, figure, results, model)
    return found._replace(ratio=statistics.median(ratios)) if found and ratios else None


def _long_prompt(over: str, under: str, results: RunRecords, model: ModelRecord) -> Comparison | None:
    ratios = [one.figures[over] / one.figures[under] for one in results.samples(model.name, LONG_PROMPT)]
    found = quotient(*(results.median(model.name, LONG_PROMPT, DEFAULTS, figure) for figure in (over, under)))
    return found and found._replace(ratio=statistics.median(ratios))


def _memory(results: RunRecords, model: ModelRecord) -> Comparison | None:
    peak, cache = (results.median(model.name, MEMORY, DEFAULTS, figure) for figure in ("peak_bytes", "cache_bytes"))
    return quotient(peak, model.weight_bytes + (cache or 0) + MEMORY_ALLOWANCE)


def _load_memory(results: RunRecords, model: ModelRecord) -> Comparison | None:
    peaks = [peak for name in (OURS, DEFAULTS) for peak in results.values(model.name, LOAD, name, "peak_bytes")]
    return quotient(max(peaks, default=None), _LOAD_TIMES_WEIGHTS * model.weight_bytes + MEMORY_ALLOWANCE)


TARGETS = [
    PerformanceTarget("single, against the fastest peer", partial(_against_peers, "single"), "tokens/s", min_ratio=1),
    PerformanceTarget("mixed, against the fastest peer", partial(_against_peers, "mixed"), "tokens/s", min_ratio=1.3),
    PerformanceTarget("prefix, against the fastest peer", partial(_against_peers, "prefix"), "tokens/s", min_ratio=4),
    PerformanceTarget(
        "Speculation on editing, against none",
        partial(_paired, EDITING, DEFAULTS, OURS, "tokens_per_second"),
        "tokens/s",
        min_ratio=1.5,
    ),
    PerformanceTarget(
        "Speculation on chat: time a token, against none",
        partial(_paired, CHAT, DEFAULTS, OURS, "per_token_p50"),
        "ms",
        max_ratio=1.03,
    ),
    PerformanceTarget("int8 on single, against 16 bits", speed_ratio("single", INT8, OURS), "tokens/s", min_ratio=1.3),
    PerformanceTarget("int8 on mixed, against 16 bits", speed_ratio("mixed", INT8, OURS), "tokens/s", min_ratio=1.2),
    PerformanceTarget(
        "int8's perplexity, against 16 bits", partial(medians, PERPLEXITY, INT8, OURS, PERPLEXITY), "", max_ratio=1.02
    ),
    PerformanceTarget(
        "A 2,000-token prompt among 8 streams: their longest gap, against their median before",
        partial(_long_prompt, "longest_gap", "gap_before"),
        "ms",
        max_ratio=5,
    ),
    PerformanceTarget(
        "That prompt's first token, against its time alone", partial(_long_prompt, "beside", "alone"), "s", max_ratio=2
    ),
    PerformanceTarget(
        "A step of 16 that samples, against a greedy one",
        partial(_paired, SAMPLING, "sampled", "greedy", "step"),
        "ms",
        max_ratio=1.07,
    ),
    PerformanceTarget("Memory on mixed, against weights + KV in use + 600 MB", _memory, "MB", max_ratio=1),
    PerformanceTarget("Memory during a load, against 1.2 x weights + 600 MB", _load_memory, "MB", max_ratio=1),
    PerformanceTarget(
        "Start to first token, against a transformers script",
        partial(medians, START, DEFAULTS, SCRIPT, "seconds"),
        "s",
        max_ratio=1.5,
    ),
]
FRONT_END_TARGET = PerformanceTarget(
    f"Front end alone on {STREAMS} streams, against a bare route (no model)",
    speed_ratio(FRONT_END, OURS, BARE),
    "tokens/s",
    min_ratio=0.8,
)


def judge(results: RunRecords) -> list[Verdict]:
    """One verdict for each target and model that the run has the figures for."""
    cases = [(target, model) for target in TARGETS for model in results.models if model.has_targets]
    cases.append((FRONT_END_TARGET, ModelRecord(NO_MODEL, 0, has_targets=True)))
    verdicts = [Verdict(target, one.name, found) for target, one in cases if (found := target.compare(results, one))]
    parts = (four_bit, families, restarts, fairness, ranks, embeddings)
    return [verdict for part in parts for verdict in part.judge(results)] + verdicts
