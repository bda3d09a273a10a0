"""The report, in Markdown."""

from collections import Counter

from tests.gpu.check import machine
from tests.gpu.check.checks import verdict
from tests.gpu.check.targets import TARGETS, judge

SHOWN_FAILURES = 3  # for each check; the logs have the others
SERVERS = {"16-bit": "16 bits, graphs asked for", "4-bit": "4 bits, graphs asked for", "default": "16 bits, defaults"}


def _table(header, rows):
    return ["", *(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))]


def _counts(outcomes):
    def kind(outcome):
        return outcome.kind if outcome.kind in ("passed", "failed") else f"not run ({outcome.why})"

    return ", ".join(f"{count} {words}" for words, count in sorted(Counter(map(kind, outcomes)).items()))


def _machine(cards, seconds):
    found = "; ".join(map(str, cards)) or "**No GPU: this is a rehearsal, and nothing in it has run on one.**"
    lines = ["# GPU check", "", found, "", f"{machine.software()}; {machine.cores()} cores; {seconds:.0f} s."]
    if machine.has_driver() and not cards:
        lines += ["", "**This machine has NVIDIA's driver, but this Python's torch finds no card.**"]
    if unmet := list(machine.unmet_requirements()):
        lines += ["", f"Requirements that this Python does not meet: {', '.join(unmet)}."]
    return lines


def _checks(results, cards):
    def row(check, outcomes):
        result = verdict(outcomes, bool(cards))
        how = f" {check.rehearsal}" if result.endswith("rehearsed") else ""
        return check.name, result + how, _counts(outcomes)

    return ["", "## Checks", *_table(["Check", "Result", "Tests"], [row(*pair) for pair in results.items()])]


def _speeds(figures):
    def shown(name, unit=1):
        return f"{figures[name] / unit:,.0f}" if name in figures else "not measured"

    columns = ("load", "stream", "crowd", "prompts")
    rows = [
        [words, *(shown(f"{name} {column}") for column in columns), figures.get(f"{name} runs on", "")]
        for name, words in SERVERS.items()
    ]
    rows.append(["`generate()`", "", "", shown("generate() crowd"), "", ""])
    limits = f"The card copies {shown('bandwidth', 1e9)} GB/s, and multiplies {shown('matrix rate', 1e12)} TFLOP/s."
    header = ["", "Load, s", "One stream, tokens/s", "64 clients, tokens/s", "Prompts, tokens/s", "It ran on"]
    return ["", limits, *_table(header, rows)]


def _targets(steps, figures, cards, shape):
    rows = [[one.what, one.form.format(one.lowest), *judge(one, figures, cards, shape)] for one in TARGETS]
    lines = ["", "## Speed", "", f"Random weights of the shape {shape}. Steps of the measurement: {_counts(steps)}."]
    return [*lines, *_table(["", "Target", "Measured", "Verdict"], rows), *(_speeds(figures) if cards else ())]


def _failures(groups):
    lines = []
    for outcomes in groups:
        for failure in [outcome for outcome in outcomes if outcome.kind == "failed"][:SHOWN_FAILURES]:
            lines += ["", f"`{failure.test}`", "", *(f"    {line}" for line in failure.why.splitlines())]
    return ["", "## Failures", *lines] if lines else []


def render(cards, results, steps, figures, shape, seconds):
    """Returns the summary, and the failures that follow it in the file."""
    summary = [*_machine(cards, seconds), *_checks(results, cards), *_targets(steps, figures, cards, shape)]
    return "\n".join([*summary, ""]), "\n".join([*_failures([*results.values(), steps]), ""])
