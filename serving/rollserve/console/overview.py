"""All that the console shows of the models, in one document that it asks for every second."""

import asyncio
import contextlib
import json
import os
import re
import time
from collections.abc import Iterable
from dataclasses import asdict
from importlib import metadata

from starlette.requests import Request
from starlette.responses import Response

from ..api.management.descriptions import Document, describe
from ..config.findings import Finding, in_order
from ..config.model import ModelConfig
from ..config.resolve import Resolved
from ..config.settings.model import ModelSettings
from ..http.error_rates import ErrorRates
from ..logs import Sanitizer, secrets_of
from ..models.model import Model
from ..models.registry import Registry
from .states import state_of

POLL_GAP = 2.5  # seconds; an open page asks sooner than this


class Overview:
    def __init__(self, registry: Registry, error_rates: ErrorRates) -> None:
        config = registry.context.config
        self._registry, self._error_rates = registry, error_rates
        self._mask = Sanitizer(secrets_of(config.settings)).mask
        self._home = os.path.join(config.home.absolute(), "")
        self._home_prefix = re.compile(rf"(?<!\S){re.escape(self._home)}")
        self._polled, self._polled_at = asyncio.Event(), float("-inf")
        self._constants = {
            "version": metadata.version("rollserve"),
            "findings": self._findings(config.resolved.warnings),
            "defaults": {key: value for key, value, _ in Resolved(ModelSettings()).table() if value is not None},
        }

    async def seen_once_more(self) -> None:
        """Lets a page that is open learn why the server exits. With none open it returns at once."""
        self._polled.clear()
        if time.monotonic() - self._polled_at < POLL_GAP:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._polled.wait(), POLL_GAP)
                await asyncio.sleep(1.2)  # for its other requests, and the next poll of any other page

    async def show(self, request: Request) -> Response:
        registry = self._registry
        metrics, budget = registry.context.metrics, registry.context.launcher.budget
        totals = metrics.totals()
        self._polled_at = time.monotonic()
        self._polled.set()
        document = {
            **self._constants,
            "clock": time.monotonic(),
            "alarm": self._error_rates.tripped,
            "stopping": self._registry.stopping,
            "fatal": self._shown(registry.fatal),
            "memory": budget.usage(budget.needs)._asdict(),
            "keys": [{"name": name, **counts} for name, counts in sorted(metrics.key_totals().items())],
            "unlisted": [self._unlisted(model) for model in registry.unlisted if not model.pool.failure],
            "models": [self._model(model) | {"totals": totals[model.labels]} for model in self._registry.models],
        }
        return Response(json.dumps(document, separators=(",", ":")), media_type="application/json")

    def _model(self, model: Model) -> Document:
        (described,) = describe(model)["models"]
        workers = model.pool.workers
        for document, group in zip(described["workerGroups"], model.pool.groups, strict=True):
            gpus = group.device.gpus  # The parameter `device` counts sets of GPUs, where a worker takes several.
            document |= {"name": str(group.device), "parameter": str(gpus[0] // len(gpus)) if gpus else "cpu"}
            document["scaled"] = group.device in model.scaled
        coverage = next((worker.coverage for worker in workers if worker.coverage), None)
        return {
            **described,
            "version": model.version,
            "modelUrl": self._shown(str(model.source.directory or model.source.url)),
            "error": self._shown(described["error"]),
            "state": state_of(model),
            **model.profile._asdict(),
            "refusedEdit": self._shown(model.refused_edit),
            "faults": [{"time": time, "cause": self._shown(cause)} for time, cause in reversed(model.pool.faults)],
            "memory": self._memory(model),
            "running": sum(worker.status.running or len(worker.calls) for worker in workers),
            "settings": self._settings(model.config) if model.config else None,
            "findings": self._findings(model.findings),
            "swarm": coverage and asdict(coverage),
        }

    def _unlisted(self, model: Model) -> Document:
        """One that takes no requests but holds workers: it is on its way out, or is to replace another."""
        return {
            "modelName": model.name,
            "version": model.version,
            "leaving": bool(model.pool.closed),
            "requests": model.router.open_requests,
            "memory": self._memory(model),
        }

    def _memory(self, model: Model) -> Document:
        return self._registry.context.launcher.budget.usage(model.pool.workers)._asdict()

    def _settings(self, config: ModelConfig) -> list[Document]:
        """The settings that were given. Values for the user's own code are hidden, since any may be a secret."""
        given = [row for row in config.table() if row.origin]
        read = [key for key in config.unknown if config.handler.mentions(key) or config.settings.backend_class]
        own = [(config.unknown[key].key, "***", config.unknown[key].origin) for key in read]
        return [
            {"key": key, "value": self._shown(value), "origin": self._shown(origin)}
            for key, value, origin in (*given, *own)
        ]

    def _findings(self, findings: Iterable[Finding]) -> list[Document]:
        return [
            {
                "level": finding.level.name.lower(),
                **{part: self._shown(getattr(finding, part)) for part in ("origin", "problem", "fix")},
            }
            for finding in in_order(findings)
        ]

    def _shown(self, text: str | None) -> str | None:
        """Masked as in the log. A path starts from the server's home."""
        if text and self._home != os.sep:
            text = self._home_prefix.sub("", text) or text
        return text and self._mask(text)
