"""The models being served, by name and version."""

import asyncio
import contextlib
import copy
import logging
from collections.abc import Callable, Coroutine
from itertools import count
from typing import Any

from ..artifacts.locations import Source
from ..config.properties import ConfigError
from ..errors import BadRequest, Conflict, ModelNotFound, ServingError, Unavailable
from ..planning.planner import Planner
from .model import Model, Origin, ServerContext
from .state.keeper import StateKeeper
from .state.records import SavedModel

log = logging.getLogger("rollserve.model")

STOPPING = "the server is shutting down"


class Registry:
    def __init__(self, context: ServerContext, state: StateKeeper | None = None) -> None:
        self.context, self.state = context, state
        self.stopping = False
        self.fatal: str | None = None  # why the server exits unasked
        self._models: dict[tuple[str, str | None], Model] = {}
        self._unlisted: set[Model] = set()  # replacements that are loading, and removed models that are draining
        self._tasks: set[asyncio.Task[None]] = set()
        self._turns = count()

    @property
    def models(self) -> list[Model]:
        return sorted(self._models.values(), key=lambda model: model.labels)

    @property
    def unlisted(self) -> list[Model]:
        return sorted(self._unlisted, key=lambda model: model.labels)

    def only(self, is_visible: Callable[[Model], bool]) -> "Registry":
        """A view to look models up in, as if no others were loaded."""
        view = copy.copy(self)
        view._models = {key: model for key, model in self._models.items() if is_visible(model)}
        return view

    def versions(self, name: str, version: str | None = None) -> list[Model]:
        found = [model for model in self._models.values() if model.name == name and version in (None, model.version)]
        if not found:
            wanted = name if version is None else f"{name}/{version}"
            raise ModelNotFound(f"there is no model {wanted[:200]!r}; {self._list_names()}")
        return found

    def choose(self, name: str | None, version: str | None = None) -> Model:
        """Without a version, requests take turns among the versions that can serve."""
        return self.choose_among(
            self.versions(name or self.default_name("model_name or /predictions/{model}"), version)
        )

    def choose_among(self, versions: list[Model]) -> Model:
        usable = (
            [model for model in versions if model.can_serve] or [m for m in versions if not m.pool.failure] or versions
        )
        return usable[next(self._turns) % len(usable)] if len(usable) > 1 else usable[0]

    def default_name(self, how_to_name: str) -> str:
        for origin in (Origin.STARTUP, Origin.WATCH):
            names = {model.name for model in self._models.values() if model.origin is origin}
            if len(names) == 1:
                return names.pop()
            if names:
                break
        raise BadRequest(f"name a model, with {how_to_name}; {self._list_names()}")

    def _list_names(self) -> str:
        names = sorted({model.name for model in self._models.values()})
        return f"the models are: {', '.join(names[:20])}" if names else "no model is loaded"

    def add(
        self, source: Source, origin: Origin, planner: Planner | None = None, saved: SavedModel | None = None
    ) -> Model:
        """Register a model, which the caller then loads. Requests for it wait meanwhile."""
        if self.stopping:
            raise Unavailable(STOPPING)
        if existing := self._models.get((source.name, source.version)):
            raise Conflict(f"the model {existing.title!r} is already registered, from {existing.source.url}")
        if self.state and origin is not Origin.API:
            saved = self.state.record_of(source)
        model = Model(source, origin, self.context, planner=planner, saved=saved)
        self._models[source.name, source.version] = model
        return model

    def add_saved(self, source: Source, refusal: str | None) -> Model:
        """One that cannot be loaded is listed all the same, so that it shows its cause and can be removed."""
        assert self.state
        saved = self.state.record_of(source)
        if not refusal:
            try:
                return self.add(source, Origin.API, saved=saved)
            except (ConfigError, OSError) as error:
                refusal = str(error)
        return self.add_refused(source, Origin.API, refusal)

    def add_refused(self, source: Source, origin: Origin, refusal: str) -> Model:
        """A model that only shows why it cannot be loaded."""
        saved = self.state.record_of(source) if self.state else None
        model = Model(source, origin, self.context, saved=saved, refusal=refusal)
        self._models[source.name, source.version] = model
        return model

    def in_background(self, work: Coroutine[Any, Any, None]) -> None:
        """For a load or a removal that nobody waits for. A model logs its own failure, and shows it in its status."""

        async def run() -> None:
            with contextlib.suppress(ServingError):
                await work

        task = asyncio.create_task(run())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def is_listed(self, model: Model) -> bool:
        return self._models.get((model.name, model.version)) is model

    def unlist(self, model: Model) -> None:
        """The first step of `remove`."""
        if self.is_listed(model):
            del self._models[model.name, model.version]
            self._unlisted.add(model)
            self.context.metrics.forget(model.labels)

    async def remove(self, model: Model) -> None:
        """Return once its running requests have finished and its workers are gone."""
        self.unlist(model)
        await self._retire(model, f"model {model.title} was unloaded")

    async def replace(self, old: Model) -> None:
        """Load the model afresh beside the old one, and only then switch. If that fails, the old one serves on."""
        planner = await self.context.planner_for(old.source)
        if self.stopping:
            raise Unavailable(STOPPING)
        new = Model(old.source, old.origin, self.context, scaled := old.scaled, planner, saved=old.saved)
        self._unlisted.add(new)
        try:
            await new.load(
                [entry.name for entry in old.adapters.listed if not entry.at_startup] if old.adapters else ()
            )
            await new.pool.try_one_worker()
            followed = None
            while old.scaled is not scaled or followed != (old.adapters and old.adapters.changes):  # meanwhile
                followed = old.adapters and old.adapters.changes
                if old.scaled is not scaled:
                    await new.scale(scaled := old.scaled)
                if old.adapters and new.adapters:
                    await new.adapters.follow(old.adapters)
            if not self.is_listed(old):
                raise ModelNotFound(f"model {old.title} was unloaded meanwhile")
        except ServingError:
            await self._retire(new, "its load failed")
            raise
        self._unlisted.discard(new)
        self._models[old.name, old.version] = new
        self.in_background(self._retire(old, f"model {old.title} was replaced"))

    async def _retire(self, model: Model, reason: str) -> None:
        self._unlisted.add(model)
        await model.close(reason, grace=None)
        self._unlisted.discard(model)

    async def shut_down(self, grace: float) -> None:
        self.stopping = True
        await asyncio.gather(*(model.close(STOPPING, grace) for model in {*self._models.values(), *self._unlisted}))
