"""The memory of a new server on default settings, while it runs the mixed workload."""

from concurrent.futures import ThreadPoolExecutor, wait

from benchmarks.contenders.roster import DEFAULTS
from benchmarks.errors import BenchmarkError
from benchmarks.stage import Stage
from rollserve.client.workloads import WORKLOADS

MEMORY = "memory"
# Reading the metrics this often slows the server, which is why the timed rounds do not serve for this.
_POLL_SECONDS = 0.025


def measure(stage: Stage) -> None:
    stage.stop(DEFAULTS)
    server, mixed, most_tokens = stage.server(DEFAULTS), WORKLOADS["mixed"], 0.0
    with ThreadPoolExecutor(1) as threads:
        job = threads.submit(stage.measure, DEFAULTS, mixed.draw(stage.vocabulary, 1), mixed.clients)
        while not wait([job], _POLL_SECONDS).done:
            most_tokens = max(most_tokens, server.gauge("rollserve_cache_used_tokens"))
    figures, _ = job.result()
    if not most_tokens:
        raise BenchmarkError("the server's metrics never showed any cache in use")
    in_use = most_tokens * stage.checkpoint.shape.cache_bytes_per_token
    stage.record(MEMORY, DEFAULTS, 1, {"peak_bytes": figures["peak_bytes"], "cache_bytes": in_use})
