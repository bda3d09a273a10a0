"""The memory of a new server on default settings, while it runs the mixed workload."""

from concurrent.futures import ThreadPoolExecutor, wait

from benchmarks.contenders.registry import DEFAULTS
from benchmarks.harness import Harness
from benchmarks.workspace import BenchmarkError
from rollserve.client.workloads import WORKLOADS

MEMORY = "memory"
# Reading the metrics this often slows the server, so this is a run of its own, and is not timed.
_POLL_SECONDS = 0.025


def measure(harness: Harness) -> None:
    harness.stop(DEFAULTS)
    server, mixed, max_tokens = harness.server(DEFAULTS), WORKLOADS["mixed"], 0.0
    with ThreadPoolExecutor(1) as threads:
        job = threads.submit(harness.measure, DEFAULTS, mixed.draw(harness.vocabulary, 1), mixed.clients)
        while not wait([job], _POLL_SECONDS).done:
            max_tokens = max(max_tokens, server.gauge("rollserve_cache_used_tokens"))
    figures, _ = job.result()
    if not max_tokens:
        raise BenchmarkError("the server's metrics never showed any cache in use")
    in_use = max_tokens * harness.checkpoint.shape.cache_bytes_per_token
    harness.record(MEMORY, DEFAULTS, 1, {"peak_bytes": figures["peak_bytes"], "cache_bytes": in_use})
