"""What the server counts, in Prometheus' terms."""

import contextlib
import logging
import statistics
import time
from collections import defaultdict

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics

from rollserve_engine.protocol.control import Status

log = logging.getLogger("rollserve.metrics")

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
MODEL_LABELS = ("model", "version")

COUNTERS = {
    "prompt_tokens": "Prompt tokens admitted",
    "prompt_images": "Images in chats",
    "generated_tokens": "Tokens generated",
    "prefix_hit_tokens": "Tokens found in the prefix cache instead of computed",
    "draft_tokens": "Draft tokens proposed by speculation",
    "accepted_draft_tokens": "Draft tokens that were accepted",
    "preemptions": "Sequences put back to wait because the cache was full",
    "slots_taken": "Generations put back to wait so that another client, or a better priority, got their slot",
    "worker_restarts": "Worker failures that were followed by a new start",
    "sessions_opened": "Stateful sessions opened",
    "resumptions": "Running generations taken back from a dead worker",
}
HISTOGRAMS = {
    "queue_wait_seconds": ("From a request's arrival to its first step", SECONDS),
    "time_to_first_token_seconds": ("From a request's arrival to its first token", SECONDS),
    "time_per_token_seconds": ("A generation's mean time for each token after the first", SECONDS),
    "request_seconds": ("From a request's arrival to its last token", SECONDS),
    "batch_size": ("Sequences in a step", SIZES),
}


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry(auto_describe=True)
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "rollserve_requests", "HTTP requests, by the status that ended them", ["api", "status"], registry=registry
        )

        def by_key(name: str, help: str, *labels: str) -> Counter:
            return Counter(f"rollserve_key_{name}", help, ["key", *labels], registry=registry)

        self.key_requests = by_key("requests", "A named key's HTTP requests, by the status that ended them", "status")
        self.key_refusals = by_key("refusals", "A named key's requests that one of its limits refused", "limit")
        self.key_prompt_tokens = by_key("prompt_tokens", "A named key's prompt tokens; for a handler, an estimate")
        self.key_generated_tokens = by_key("generated_tokens", "Tokens generated for a named key")
        self.counters = {
            name: Counter(f"rollserve_{name}", help, MODEL_LABELS, registry=registry) for name, help in COUNTERS.items()
        }
        self.histograms = {
            name: Histogram(f"rollserve_{name}", help, MODEL_LABELS, buckets=buckets, registry=registry)
            for name, (help, buckets) in HISTOGRAMS.items()
        }

    def totals(self) -> defaultdict[tuple[str, str], dict[str, float]]:
        """By a model's labels: each counter, and each histogram's sum and count."""
        totals: defaultdict[tuple[str, str], dict[str, float]] = defaultdict(dict)
        for family in (*self.counters.values(), *self.histograms.values()):
            for name, labels, value, *_ in (sample for metric in family.collect() for sample in metric.samples):
                if "le" not in labels:
                    totals[labels["model"], labels["version"]][name.removeprefix("rollserve_")] = value
        return totals

    def key_totals(self) -> dict[str, dict[str, float]]:
        """By a named key: each of its counters, summed over their other labels."""
        totals: defaultdict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        for family in (self.key_requests, self.key_refusals, self.key_prompt_tokens, self.key_generated_tokens):
            for name, labels, value, *_ in (sample for metric in family.collect() for sample in metric.samples):
                totals[labels["key"]][name.removeprefix("rollserve_key_").removesuffix("_total")] += value
        return totals

    def forget(self, labels: tuple[str, str]) -> None:
        for family in (*self.counters.values(), *self.histograms.values()):
            with contextlib.suppress(KeyError):
                family.remove(*labels)


class ModelMetrics:
    def __init__(self, metrics: Metrics, labels: tuple[str, str], log_every: int | None = None) -> None:
        self._counters = {name: family.labels(*labels) for name, family in metrics.counters.items()}
        self._histograms = {name: family.labels(*labels) for name, family in metrics.histograms.items()}
        self.preemptions, self.resumptions = self._counters["preemptions"], self._counters["resumptions"]
        self.restarts, self.images = self._counters["worker_restarts"], self._counters["prompt_images"]
        self.slots_taken = self._counters["slots_taken"]
        self.time_to_first_token = self._histograms["time_to_first_token_seconds"]
        self.tokens = 0  # since the last step: a Prometheus counter takes a lock, too dear for every token
        self._name, self._log_every = labels[0], log_every
        self._samples: list[tuple[float, float, float]] = []

    def admitted(self, waited: float, prompt_tokens: int) -> None:
        self._histograms["queue_wait_seconds"].observe(waited)
        self._counters["prompt_tokens"].inc(prompt_tokens)

    def stepped(self, status: Status) -> None:
        if self.tokens:
            self._counters["generated_tokens"].inc(self.tokens)
            self.tokens = 0
        if status.prefix_hit_tokens:
            self._counters["prefix_hit_tokens"].inc(status.prefix_hit_tokens)
        if status.draft_tokens:
            self._counters["draft_tokens"].inc(status.draft_tokens)
            self._counters["accepted_draft_tokens"].inc(status.accepted_draft_tokens)
        if status.running:
            self._histograms["batch_size"].observe(status.running)

    def called(self, waits: list[float]) -> None:
        """A handler has been given a batch of requests that waited this long."""
        self._histograms["batch_size"].observe(len(waits))
        for wait in waits:
            self._histograms["queue_wait_seconds"].observe(wait)

    def answered(self, arrived: float) -> None:
        self.finished(arrived, time.monotonic(), 0)

    def finished(self, arrived: float, first_token: float, tokens: int) -> None:
        now = time.monotonic()
        per_token = (now - first_token) / max(1, tokens - 1)
        self._histograms["request_seconds"].observe(now - arrived)
        if tokens > 1:
            self._histograms["time_per_token_seconds"].observe(per_token)
        if self._log_every:
            self._samples.append((now - arrived, first_token - arrived, per_token))
            if len(self._samples) >= self._log_every:
                self._log_percentiles()

    def _log_percentiles(self) -> None:
        parts = []
        for name, values in zip(
            ("RequestLatency", "FirstTokenLatency", "TokenLatency"), zip(*self._samples, strict=True), strict=True
        ):
            deciles = statistics.quantiles(values, n=10, method="inclusive") if len(values) > 1 else values * 9
            parts.append(f"{name} p50={deciles[4] * 1000:.1f} p90={deciles[8] * 1000:.1f}")
        log.info("%s: over %d request(s), in ms: %s", self._name, len(self._samples), "; ".join(parts))
        self._samples.clear()
