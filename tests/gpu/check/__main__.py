"""Test every CUDA route, measure the speed, and write one report. Without a card, rehearse all that can be."""

import argparse
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.gpu.check import machine, report, targets
from tests.gpu.check.checks import CHECKS, Outcome, run_shard, verdict
from tests.gpu.check.processes import end_all

MINUTES, REHEARSAL_MINUTES = 9.5, 40
TESTS_SHARE = 0.45  # of the time on a card. The measurements need the rest, and the card to themselves.
BYTES_EACH = 4 * machine.GIB  # of the card, for each process of tests
SPEED = "speed"


def parse():
    def minutes(text):
        if not 0 < float(text) < 1e6:
            raise ValueError
        return float(text)

    parser = argparse.ArgumentParser("python -m tests.gpu.check", description=__doc__)
    names = [*(check.key for check in CHECKS), SPEED]
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names))
    parser.add_argument("--minutes", type=minutes, help=f"the time limit: {MINUTES} on a card")
    parser.add_argument("--out", type=Path, default=machine.REPOSITORY / ".bench/gpu-check", help="a folder")
    options = parser.parse_args()
    try:
        (options.out / "logs").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot write to {options.out}: {error.strerror}")
    return options


def start_check(pool, check, cards, logs, deadline):
    if not (cards or check.rehearsal):
        return [pool.submit(lambda: [Outcome(check.name, "skipped", "needs a GPU")])]
    shards = check.shards if cards else 1
    return [pool.submit(run_shard, check, shard, shards, logs, deadline) for shard in range(shards)]


def run(options, scratch):
    began, cards, logs = time.monotonic(), machine.find_cards(), options.out.absolute() / "logs"
    (file := options.out / "report.md").unlink(missing_ok=True)  # An earlier run's must not pass for this one's.
    seconds = 60 * (options.minutes or (MINUTES if cards else REHEARSAL_MINUTES))
    measures, shape = SPEED in options.only, targets.choose_shape(cards, scratch)
    deadline, tests_deadline = began + seconds, began + seconds * (TESTS_SHARE if cards and measures else 1)

    machine.stand_in_for_install(scratch / "site")

    def measure(step):
        return targets.measure(step, shape, scratch, logs, deadline)

    results, steps = {}, []
    pool = ThreadPoolExecutor(max(1, min([machine.cores(), *(card.memory // BYTES_EACH for card in cards)])))
    try:
        writing = measures and pool.submit(measure, targets.WRITING)
        chosen = [check for check in CHECKS if check.key in options.only]
        for check, shards in [(check, start_check(pool, check, cards, logs, tests_deadline)) for check in chosen]:
            results[check] = [outcome for shard in shards for outcome in shard.result()]
            print(f"{check.name}: {verdict(results[check], bool(cards))}", file=sys.stderr)
        if writing:
            steps = [writing.result()]
            steps += map(measure, targets.STEPS) if steps[0].kind == "passed" else ()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        end_all()
    results = {check: results.get(check) or [Outcome(check.name, "skipped", "not chosen")] for check in CHECKS}
    steps = steps or [Outcome(SPEED, "skipped", "not chosen")]

    figures = targets.read_figures(scratch)
    summary, failures = report.render(cards, results, steps, figures, shape, time.monotonic() - began)
    file.write_text(summary + failures, encoding="utf-8")
    print(f"{failures}\n{summary}\nThe report is {file}, beside the logs.")
    kinds = {outcome.kind for outcomes in (*results.values(), steps) for outcome in outcomes}
    return bool(kinds & {"failed", "not run"}) or (machine.has_driver() and not cards)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
        try:
            sys.exit(run(parse(), Path(folder)))
        except KeyboardInterrupt:
            sys.exit("The check was interrupted, and has written only its logs.")
