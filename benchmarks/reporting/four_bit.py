"""The targets and the tables of the parts at 4 bits."""

from functools import partial

from benchmarks import roofline
from benchmarks.contenders.four_bit import (
    AWQ,
    ENTRIES,
    GGUF_FILES,
    GPTQ,
    INT4,
    INT8_CACHE,
    LABELS,
    LLAMA_CPP,
    LONG_CONTEXT,
    PREFILL,
    Q4_0,
    Q4_K_M,
    ROLLSERVE,
    WORKLOADS,
    ours,
)
from benchmarks.contenders.registry import is_peer
from benchmarks.harness import LOAD
from benchmarks.parts.families.models import MODEL_NAMES as FAMILY_MODELS
from benchmarks.parts.four_bit.divergence import DIVERGENCE
from benchmarks.records import ModelRecord, RunRecords
from benchmarks.reporting.markdown import megabytes, rate_cell, short_name, table
from benchmarks.reporting.verdicts import (
    MEGABYTE,
    MEMORY_ALLOWANCE,
    Comparison,
    PerformanceTarget,
    Verdict,
    fastest,
    medians,
    quotient,
    speed_ratio,
)

_LOAD_TIMES_WEIGHTS = 1.15
# Each workload, rollserve's contender on it, and the least ratio to the fastest peer.
_RACES = [
    *(
        (workload, ours(file), ratio)
        for workload, ratio in (("single", 1.3), ("mixed", 1.6), (PREFILL.name, 1.8))
        for file in GGUF_FILES
    ),
    (LONG_CONTEXT.name, INT8_CACHE.name, 1.5),
]


def _fastest_peer(results: RunRecords, model: str, workload: str, name: str) -> str | None:
    peers = (peer.name for peer in ENTRIES.values() if peer.is_peer_on(ENTRIES[name].weights))
    return fastest(results, model, workload, peers)


def _weight_bytes(results: RunRecords, model: str, name: str) -> float | None:
    sizes = (results.median(model, task, name, "weight_bytes") for task in (DIVERGENCE, *WORKLOADS))
    return next(filter(None, sizes), None)


def _against_peers(workload: str, name: str, results: RunRecords, model: ModelRecord) -> Comparison | None:
    peer = _fastest_peer(results, model.name, workload, name)
    return speed_ratio(workload, name, peer)(results, model) if peer else None


def _load_memory(name: str, results: RunRecords, model: ModelRecord) -> Comparison | None:
    weights, peaks = _weight_bytes(results, model.name, name), results.values(model.name, LOAD, name, "peak_bytes")
    return quotient(max(peaks, default=None), weights and _LOAD_TIMES_WEIGHTS * weights + MEMORY_ALLOWANCE)


def _weights_of(name: str) -> str:
    return LABELS[name].removeprefix(f"{ROLLSERVE}, ")


def _scored(figure: str, weights: str, file: str) -> partial[Comparison | None]:
    """rollserve on `weights`, against llama.cpp on `file`."""
    return partial(medians, DIVERGENCE, ours(weights), f"{LLAMA_CPP}-{file}", figure)


TARGETS = [
    *(
        PerformanceTarget(
            f"{workload} on {_weights_of(name)}, against the fastest peer",
            partial(_against_peers, workload, name),
            "tokens/s",
            min_ratio=ratio,
        )
        for workload, name, ratio in _RACES
    ),
    *(
        PerformanceTarget(
            f"{workload} on {weights}, against our {Q4_0}",
            speed_ratio(workload, ours(weights), ours(Q4_0)),
            "tokens/s",
            min_ratio=0.9,
        )
        for weights in (AWQ, GPTQ)
        for workload in ENTRIES[ours(weights)].workloads
    ),
    *(
        PerformanceTarget(
            f"KL divergence on {file}, against llama.cpp's", _scored("divergence", file, file), "nats", max_ratio=1.05
        )
        for file in GGUF_FILES
    ),
    PerformanceTarget(
        f"int4's KL divergence, against llama.cpp's on {Q4_K_M}",
        _scored("divergence", INT4, Q4_K_M),
        "nats",
        max_ratio=1,
    ),
    PerformanceTarget(f"int4's bytes, against {Q4_K_M}'s", _scored("weight_bytes", INT4, Q4_K_M), "MB", max_ratio=1),
    *(
        PerformanceTarget(
            f"Memory during a load of {weights}, against 1.15 x weights + 600 MB",
            partial(_load_memory, ours(weights)),
            "MB",
            max_ratio=1,
        )
        for weights in (Q4_K_M, INT4)
    ),
]


def _models(results: RunRecords) -> list[ModelRecord]:
    """The part `families` has the same contenders, and targets of its own."""
    return [model for model in results.models if model.name not in FAMILY_MODELS]


def judge(results: RunRecords) -> list[Verdict]:
    cases = ((target, model) for model in _models(results) for target in TARGETS)
    return [Verdict(target, model.name, found) for target, model in cases if (found := target.compare(results, model))]


def render(results: RunRecords) -> str:
    sections = (_headline, _targets, _throughput, _quality)
    texts = (section(results, model.name) for model in _models(results) for section in sections)
    return "\n\n".join(filter(None, texts))


def _headline(results: RunRecords, model: str) -> str:
    rows = []
    for workload, name, _ in _RACES:
        peer = _fastest_peer(results, model, workload, name)
        if peer and (found := quotient(*(results.median(model, workload, one) for one in (name, peer)))):
            limit = roofline.max_tokens_per_second(results, results.samples(model, workload, name)[0])
            rates = [rate_cell(results, model, workload, one, decimals=1) for one in (name, peer)]
            ratio = f"**{found.ratio:.2f}x**"
            rows.append([workload, _weights_of(name), *rates, LABELS[peer], ratio, f"{limit:.0f}" if limit else ""])
    header = ["Workload", "Weights", "rollserve", "Fastest peer", "Which", "Ratio", "Limit"]
    note = "Tokens/s, with speculation off: prompt tokens on prefill, and output tokens on the others."
    return table(f"{short_name(model)} at 4 bits", header, rows, note)


def _targets(results: RunRecords, model: str) -> str:
    rows = [[one.target.text, one.target.goal, one.text] for one in judge(results) if one.model == model]
    return table("Targets at 4 bits", ["Measure", "Target", short_name(model)], rows)


def _throughput(results: RunRecords, model: str) -> str:
    rows = [
        [label, *(rate_cell(results, model, workload, name, decimals=1, spread=True) for workload in WORKLOADS)]
        for name, label in LABELS.items()
    ]
    note = "Tokens/s: the median and the range of the rounds. A figure with no range is from one round."
    return table("Every contender at 4 bits", ["Contender", *WORKLOADS], [row for row in rows if any(row[1:])], note)


def _quality(results: RunRecords, model: str) -> str:
    def cell(task: str, name: str, figure: str, form: str, unit: float = 1) -> str:
        value = results.median(model, task, name, figure)
        return "" if value is None else format(value / unit, form)

    rows = [
        [
            label,
            megabytes(weights),
            cell(DIVERGENCE, name, "divergence", ".4f"),
            cell(DIVERGENCE, name, "same_best", ".1%"),
            cell(LOAD, name, "seconds", ".0f"),
            cell(LOAD, name, "peak_bytes", ".0f", MEGABYTE),
        ]
        for name, label in LABELS.items()
        if (weights := _weight_bytes(results, model, name)) and (not is_peer(name) or not ENTRIES[name].variant)
    ]
    header = ["Contender", "Weights, MB", "KL divergence", "Same best token", "Load, s", "Peak in the load, MB"]
    note = "Divergence and best tokens are against the 16-bit model. A load is timed to its first token."
    return table("Size, accuracy and loading at 4 bits", header, rows, note)
