"""The routes that describe the server, on every address: /ping, /metrics and /openapi.json."""

import json
from collections.abc import Callable, Iterator
from functools import cache
from importlib import metadata, resources

import yaml
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response

from ..http.error_rates import ErrorRates
from ..http.responses import json_response
from ..metrics import MODEL_LABELS
from ..models.model import Health, Model, Origin
from ..models.registry import Registry
from ..replicas.progress import describe
from ..replicas.worker import WorkerState

GAUGES: dict[str, tuple[str, Callable[[Model], float]]] = {
    "queue_depth": ("Prompts and calls that wait for a worker", lambda m: m.waiting),
    "open_requests": ("Requests that have not ended", lambda m: m.router.open_requests + m.callers_waiting),
    "running_sequences": ("Sequences in the workers' batches", lambda m: sum(w.status.running for w in m.pool.workers)),
    "cache_used_tokens": (
        "Cache that running sequences hold",
        lambda m: sum(w.status.cache_tokens_used for w in m.pool.workers),
    ),
    "cache_size_tokens": ("Cache in all", lambda m: sum(w.ready.cache_tokens for w in m.pool.workers if w.ready)),
}


class PoolGauges(Collector):
    """Read at each scrape, so that they cost nothing in between."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    def collect(self) -> Iterator[GaugeMetricFamily]:
        models = self._registry.models
        for name, (help, read) in GAUGES.items():
            family = GaugeMetricFamily(f"rollserve_{name}", help, labels=MODEL_LABELS)
            for model in models:
                family.add_metric(model.labels, read(model))
            yield family
        family = GaugeMetricFamily("rollserve_workers", "Workers, by state", labels=[*MODEL_LABELS, "state"])
        for model in models:
            for state in WorkerState:
                family.add_metric([*model.labels, state.lower()], sum(w.state is state for w in model.pool.workers))
        yield family
        if keeper := self._registry.state:
            yield GaugeMetricFamily(
                "rollserve_state_unsaved", "1 while a change is not saved", int(bool(keeper.failure))
            )


class Monitoring:
    def __init__(self, registry: Registry, error_rates: ErrorRates) -> None:
        self._registry, self._error_rates = registry, error_rates
        self._metrics = registry.context.metrics.registry
        self._metrics.register(PoolGauges(registry))

    def _health_status(self, models: list[Model]) -> int:
        """Only the startup models count: one added later must not take the whole server out of service."""
        essential = [model for model in models if model.origin is Origin.STARTUP]
        if self._registry.stopping or self._error_rates.tripped:
            return 503
        if any(model.health is Health.FAILED for model in essential):
            return 500
        waiting = [model for model in essential if not model.can_serve]
        if waiting and self._registry.context.config.settings.allow_multi_status:
            return 207 if all(model.health is Health.PENDING for model in waiting) else 503
        return 503 if waiting else 200

    async def ping(self, request: Request) -> Response:
        models = self._registry.models
        # No reasons here: this route needs no key, and a reason may name paths.
        states = {m.title: {"status": m.health, "phase": m.progress and describe(m.progress)} for m in models}
        return json_response(states, self._health_status(models))

    async def metrics(self, request: Request) -> Response:
        names = request.query_params.getlist("name[]")
        source = self._metrics.restricted_registry(names) if names else self._metrics
        return Response(generate_latest(source), headers={"content-type": CONTENT_TYPE_PLAIN_0_0_4})


@cache
def _openapi_document() -> str:
    document = yaml.safe_load(resources.files(__package__).joinpath("openapi.yaml").read_bytes())
    del document["x-shared"]  # It only holds YAML's anchors.
    document["info"]["version"] = metadata.version("rollserve")
    return json.dumps(document, indent=2) + "\n"


async def openapi(request: Request) -> Response:
    return Response(_openapi_document(), media_type="application/json")
