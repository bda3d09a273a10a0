"""Time and memory when one side of the job is made ten times as large."""

from dataclasses import replace
from functools import partial

from benchmarks.contenders import rollserve
from benchmarks.memory import resident_bytes
from benchmarks.stage import Stage
from rollserve.client.workloads import Workload

GROWN = "rollserve-growth"
FACTOR = 10
_PROMPT = Workload("Prompt tokens", clients=1, requests=1, own_tokens=(160, 160), new_tokens=(32, 32))
_CLIENTS = Workload("Clients, all in the batch", clients=16, requests=16, own_tokens=(16, 16), new_tokens=(16, 16))
_QUEUE = Workload("Requests at once, 32 in the batch", clients=64, requests=64, own_tokens=(8, 8), new_tokens=(4, 4))
_WARM_UP = Workload("warm-up", clients=16, requests=16, own_tokens=(16, 16), new_tokens=(2, 4))


def _crowded(workload: Workload) -> Workload:
    return replace(workload, clients=workload.clients * FACTOR, requests=workload.requests * FACTOR)


# The usual job, the large one, and the size of the batch.
SIDES = [
    (_PROMPT, replace(_PROMPT, own_tokens=(160 * FACTOR, 160 * FACTOR)), 32),
    (_CLIENTS, _crowded(_CLIENTS), 16 * FACTOR),
    (_QUEUE, _crowded(_QUEUE), 32),
]


def measure(stage: Stage) -> None:
    """Each side gets a new server, since memory that an earlier job has freed would hide the growth."""
    if not stage.is_reference:
        return
    for usual, large, batch in SIDES:
        options = [rollserve.NO_SPECULATION, f"option.max_rolling_batch_size={batch}"]
        server = stage.server(GROWN, partial(rollserve.prepare, GROWN, options))
        server.answer(_WARM_UP.draw(stage.vocabulary, 0), _WARM_UP.clients)
        for number, workload in enumerate((usual, large), start=1):
            requests, at_rest = workload.draw(stage.vocabulary, number), resident_bytes(server.pid)
            figures, traces = stage.measure(GROWN, requests, workload.clients)
            tokens = sum(request.prompt_tokens + request.new_tokens for request in requests)
            figures |= {
                "size": workload.own_tokens[0] if usual is _PROMPT else workload.clients,
                "added_bytes": figures["peak_bytes"] - at_rest,
                "cache_bytes": tokens * stage.checkpoint.shape.cache_bytes_per_token,
            }
            stage.record(usual.name, GROWN, number, figures, traces)
        stage.stop(GROWN)
