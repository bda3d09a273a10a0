"""Time and memory when one dimension of the job is made ten times as large."""

from dataclasses import replace
from functools import partial

from benchmarks.contenders import rollserve
from benchmarks.contenders.processes import resident_bytes
from benchmarks.harness import Harness
from rollserve.client.workloads import Workload

GROWN = "rollserve-growth"
FACTOR = 10
_PROMPT = Workload("Prompt tokens", clients=1, requests=1, own_tokens=(160, 160), new_tokens=(32, 32))
_CLIENTS = Workload("Clients, all in the batch", clients=16, requests=16, own_tokens=(16, 16), new_tokens=(16, 16))
_QUEUE = Workload("Requests at once, 32 in the batch", clients=64, requests=64, own_tokens=(8, 8), new_tokens=(4, 4))
_WARM_UP = Workload("warm-up", clients=16, requests=16, own_tokens=(16, 16), new_tokens=(2, 4))


def _with_more_clients(workload: Workload) -> Workload:
    return replace(workload, clients=workload.clients * FACTOR, requests=workload.requests * FACTOR)


# The usual job, the large one, and the size of the batch.
DIMENSIONS = [
    (_PROMPT, replace(_PROMPT, own_tokens=(160 * FACTOR, 160 * FACTOR)), 32),
    (_CLIENTS, _with_more_clients(_CLIENTS), 16 * FACTOR),
    (_QUEUE, _with_more_clients(_QUEUE), 32),
]


def measure(harness: Harness) -> None:
    """Each dimension gets a new server, since memory that an earlier job has freed would hide the growth."""
    if not harness.is_reference:
        return
    for usual, large, batch in DIMENSIONS:
        options = [rollserve.NO_SPECULATION, f"option.max_rolling_batch_size={batch}"]
        server = harness.server(GROWN, partial(rollserve.prepare, GROWN, options))
        server.answer(_WARM_UP.draw(harness.vocabulary, 0), _WARM_UP.clients)
        for number, workload in enumerate((usual, large), start=1):
            requests, at_rest = workload.draw(harness.vocabulary, number), resident_bytes(server.pid)
            figures, traces = harness.measure(GROWN, requests, workload.clients)
            tokens = sum(request.prompt_tokens + request.new_tokens for request in requests)
            figures |= {
                "size": workload.own_tokens[0] if usual is _PROMPT else workload.clients,
                "added_bytes": figures["peak_bytes"] - at_rest,
                "cache_bytes": tokens * harness.checkpoint.shape.cache_bytes_per_token,
            }
            harness.record(usual.name, GROWN, number, figures, traces)
        harness.stop(GROWN)
