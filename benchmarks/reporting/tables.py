"""The results as Markdown. A table that the run has no figures for is left out."""

import re
import statistics
from collections.abc import Iterable

from benchmarks import roofline
from benchmarks.contenders.four_bit import LABELS as FOUR_BIT_LABELS
from benchmarks.contenders.registry import DEFAULTS, DRAFTED, OURS, SELF_DRAFTED, labels
from benchmarks.parts.front_end import BARE, FRONT_END
from benchmarks.parts.growth import DIMENSIONS
from benchmarks.parts.speculation import CHAT, EDITING
from benchmarks.records import NO_MODEL, Failure, Finished, MachineRecord, RunRecords, Setup
from benchmarks.reporting import embeddings, fairness, families, four_bit, ranks, restarts
from benchmarks.reporting.markdown import megabytes, rate_cell, short_name, table
from benchmarks.reporting.targets import FRONT_END_TARGET, TARGETS, fastest_peer, judge
from benchmarks.reporting.verdicts import MEGABYTE, Verdict
from rollserve.client.workloads import WORKLOADS

_SPECULATION = {
    OURS: "Off",
    DEFAULTS: "Lookup (the default)",
    DRAFTED: "Lookup and a draft model",
    SELF_DRAFTED: "Lookup and its own 4-bit copy",
}
_MAX_REASON_LENGTH = 200


def render(results: RunRecords) -> str:
    sixteen_bit = (_headline, _targets, _throughput, _latency, _speculation, _growth)
    own_targets = (part.render for part in (four_bit, families, restarts, fairness, ranks, embeddings))
    sections = (_summary, _failures, *own_targets, *sixteen_bit, _setups)
    return "\n\n".join(filter(None, (section(results) for section in sections)))


def _summary(results: RunRecords) -> str:
    machine, runs = results.machine, len(results.all(MachineRecord))
    minutes = sum(part.seconds for part in results.all(Finished)) / 60
    source = "One run" if runs == 1 else f"{runs} runs, in all"
    text = f"{source} of {minutes:.0f} minutes on {machine.cores} cores of an {machine.cpu}."
    if rates := roofline.limits(results):
        text += (
            f"\nThey read {rates['read'] / 1e9:.1f} GB/s past {machine.cache_bytes / MEGABYTE:.0f} MB of cache, and do "
            f"{rates['float32'] / 1e9:.0f} billion operations a second in float32, {rates['int16'] / 1e9:.0f} in int16 "
            f"and {rates['int8'] / 1e9:.0f} in int8.\nA percentage is a share of the limit that these set."
        )
    return text


def _headline(results: RunRecords) -> str:
    rows = []
    for model in (model.name for model in results.models):
        for workload in WORKLOADS:
            peer, ours = fastest_peer(results, model, workload), results.median(model, workload, OURS)
            if peer and ours and (theirs := results.median(model, workload, peer)):
                limit = roofline.max_tokens_per_second(results, results.samples(model, workload, OURS)[0])
                rates = [rate_cell(results, model, workload, name) for name in (OURS, peer)]
                ratio = f"**{ours / theirs:.2f}x**"
                rows.append(
                    [short_name(model), workload, *rates, labels(results)[peer], ratio, f"{limit:.0f}" if limit else ""]
                )
    header = ["Model", "Workload", "rollserve", "Fastest peer", "Which", "Ratio", "Limit"]
    return table("Smaller models at 16 bits", header, rows, "Output tokens/s, with speculation off.")


def _targets(results: RunRecords) -> str:
    def cell(verdict: Verdict | None) -> str:
        return verdict.text if verdict else "not measured"

    verdicts = {(verdict.target, verdict.model): verdict for verdict in judge(results)}
    models = [model.name for model in results.models if model.has_targets]
    rows = [
        [target.text, target.goal, *(cell(verdicts.get((target, model))) for model in models)]
        for target in TARGETS
        if any((target, model) in verdicts for model in models)
    ]
    columns, note = list(map(short_name, models)) or ["Measured"], ""
    if front_end := verdicts.get((FRONT_END_TARGET, NO_MODEL)):
        rows.append([FRONT_END_TARGET.text, FRONT_END_TARGET.goal, cell(front_end), *[""] * (len(columns) - 1)])
        ours, bare = (results.median(NO_MODEL, FRONT_END, name, "lines_a_read") for name in (OURS, BARE))
        note = f"In the last row, the client got {ours:.1f} lines a read from rollserve and {bare:.1f} from the route."
    return table("Targets at 16 bits", ["Measure", "Target", *columns], rows, note)


def _failures(results: RunRecords) -> str:
    names = FOUR_BIT_LABELS | labels(results)
    rows = [
        [short_name(one.model), names.get(one.contender, one.contender or f"the part `{one.part}`"), _reason(one)]
        for one in results.all(Failure)
    ]
    return table("What did not run", ["Model", "What", "Why"], rows)


def _reason(failure: Failure) -> str:
    """The message's first line and the log's last error, with local paths cut to their last part."""
    first, *log = failure.reason.strip().splitlines() or [""]
    errors = [line for line in log if re.search(r"error|fail", line, re.IGNORECASE)] or log
    text = " ".join([first.partition("The end of ")[0], *errors[-1:]])
    text = re.sub(r"(?<![\w:/])/(?:[^\s/]+/)+", "", " ".join(text.split()))
    return "`{}`".format(text[:_MAX_REASON_LENGTH].replace("`", "'").replace("|", "/"))


def _measured(results: RunRecords, contenders: Iterable[str], tasks: Iterable[str]) -> list[tuple[str, str]]:
    pairs = ((model.name, contender) for model in results.models for contender in contenders)
    return [(model, name) for model, name in pairs if any(results.samples(model, task, name) for task in tasks)]


def _throughput(results: RunRecords) -> str:
    rows = [
        [
            short_name(model),
            labels(results)[name],
            *(rate_cell(results, model, workload, name, spread=True) for workload in WORKLOADS),
        ]
        for model, name in _measured(results, labels(results), WORKLOADS)
    ]
    note = "Tokens/s: the median and the range of the rounds. A figure with no range is from one round."
    return table("Every contender at 16 bits", ["Model", "Contender", *WORKLOADS], rows, note)


def _latency(results: RunRecords) -> str:
    names = FOUR_BIT_LABELS | labels(results)

    def milliseconds(model: str, name: str, *figures: str) -> str:
        return " / ".join(f"{(results.median(model, 'mixed', name, figure) or 0) * 1000:.0f}" for figure in figures)

    rows = [
        [
            short_name(model),
            names[name],
            milliseconds(model, name, "first_token_p50", "first_token_p90"),
            milliseconds(model, name, "gap_p50", "gap_p99"),
            megabytes(peak) if (peak := results.values(model, "mixed", name, "peak_bytes")[0]) else "",
        ]
        for model, name in _measured(results, names, ["mixed"])
    ]
    header = ["Model", "Contender", "First token, ms: p50 / p90", "Gap, ms: p50 / p99", "Memory, MB"]
    note = "Memory is the peak resident set of all of a contender's processes in the first round, after the warm-up."
    return table("Latency and memory on mixed", header, rows, note)


def _speculation(results: RunRecords) -> str:
    def cell(model: str, task: str, name: str) -> str:
        gains = [] if name == OURS else results.paired_ratios(model, task, name, OURS, "tokens_per_second")
        gain = f"; {statistics.median(gains):.2f}x ({min(gains):.2f}-{max(gains):.2f})" if gains else ""
        return rate_cell(results, model, task, name) + gain

    rows = [
        [short_name(model), _SPECULATION[name], cell(model, EDITING, name), cell(model, CHAT, name)]
        for model, name in _measured(results, _SPECULATION, [EDITING])
    ]
    note = "Tokens/s for one client, and the gain in each pair. The limit is for one token a step, so this can pass it."
    return table("Speculation", ["Model", "Speculation", "Editing", "Chat"], rows, note)


def _growth(results: RunRecords) -> str:
    rows, rates = [], roofline.limits(results)
    for model in (model.name for model in results.models):
        for dimension in (usual.name for usual, *_ in DIMENSIONS):
            if len(samples := results.samples(model, dimension)) != 2:
                continue
            usual, large = jobs = [sample.figures for sample in samples]
            bounds = [roofline.min_seconds(job, rates, results.machine.cache_bytes) for job in jobs if rates]
            rows.append(
                [
                    f"{short_name(model)}: {dimension.lower()}",
                    f"{usual['size']:.0f} → {large['size']:.0f}",
                    f"{usual['seconds']:.2f} → {large['seconds']:.2f} ({large['seconds'] / usual['seconds']:.1f}x)",
                    f"{large['operations'] / usual['operations']:.1f}x",
                    " → ".join(f"{seconds / job['seconds']:.0%}" for seconds, job in zip(bounds, jobs, strict=False)),
                    " → ".join(megabytes(job["added_bytes"]) for job in jobs),
                    " → ".join(megabytes(job["cache_bytes"]) for job in jobs),
                ]
            )
    header = ["What grows", "Size", "Time, s", "The job's arithmetic", "Share", "Memory added, MB", "The job's KV, MB"]
    return table("Growth", header, rows)


def _setups(results: RunRecords) -> str:
    setups = results.all(Setup)
    described = {setup.contender: setup for setup in setups}
    rows = [
        [label, described[name].version, described[name].settings]
        for name, label in (FOUR_BIT_LABELS | labels(results)).items()
        if name in described
    ]
    names = {OURS: "rollserve"} | FOUR_BIT_LABELS
    backends = {(one.model, one.contender): one.backend for one in setups if one.backend and one.contender in names}
    note = "\n".join(f"- {short_name(model)} on {names[name]}: {text}." for (model, name), text in backends.items())
    return table("Contenders", ["Contender", "Version", "Settings"], rows, note, padded=False)
