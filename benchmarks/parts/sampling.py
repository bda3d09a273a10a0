"""The time of a step of 16 that samples, paired with that of a greedy one."""

import statistics
from collections.abc import Sequence
from itertools import pairwise

from benchmarks.contenders.registry import OURS
from benchmarks.harness import Harness, check_token_counts, running_order
from rollserve.client.load_generator import GREEDY
from rollserve.client.stats import Trace
from rollserve.client.workloads import Workload

SAMPLING, BATCH = "sampling", 16
PAIRS_PER_ROUND = 3
MODES = {"greedy": GREEDY, "sampled": GREEDY | {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1}}
# Every turn has the same prompts, of whole cache blocks and one token more, so it spends its time on the steps.
_BATCH = Workload(SAMPLING, clients=BATCH, requests=BATCH, own_tokens=(65, 65), new_tokens=(24, 24))


def measure(harness: Harness) -> None:
    server, requests = harness.server(OURS), _BATCH.draw(harness.vocabulary, 0)
    server.answer(requests, BATCH, MODES["sampled"])
    for number, mode in running_order(list(MODES), harness.run.rounds * PAIRS_PER_ROUND):
        check_token_counts(requests, traces := server.answer(requests, BATCH, MODES[mode]))
        harness.record(SAMPLING, mode, number, {"step": full_step(traces)}, traces)


def full_step(traces: Sequence[Trace]) -> float:
    """The median gap while every stream is running."""
    began, ended = max(trace.token_times[0] for trace in traces), min(trace.token_times[-1] for trace in traces)
    gaps = (gap for trace in traces for gap in pairwise(trace.token_times))
    return statistics.median(end - start for start, end in gaps if began <= start and end <= ended)
