"""`--watch`: keeps the served models in step with the store."""

import asyncio
import contextlib
import logging
import os
import time
from dataclasses import dataclass
from pathlib import Path

from rollserve_engine.metadata.gguf.names import part_names

from ..artifacts.locations import Source
from ..config.findings import Finding
from ..config.properties import ConfigError
from ..errors import LoadFailed, NotSaved, ServingError
from .model import Model, Origin
from .registry import Registry
from .store import scan_store

log = logging.getLogger("rollserve.watch")

POLL_INTERVAL = 0.5
SETTLE_TIME = 2.0  # without a change, before a model counts as completely copied

Fingerprint = frozenset[tuple[str, int, int]]


def fingerprint(path: Path) -> Fingerprint:
    """Polled, since change notifications do not cross network mounts or container volumes."""
    files = set()
    for file in (path.parent / name for name in part_names(path.name)):
        with contextlib.suppress(OSError):
            if file.is_file():  # an archive, or a part of a GGUF file
                status = file.stat()
                files.add((str(file), status.st_size, status.st_mtime_ns))
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = [name for name in subfolders if not name.startswith(".") and name != "__pycache__"]
        for name in names:
            # An editor's swap file is no change, but a copy in progress under a hidden name is.
            if not name.endswith(("~", ".swp", ".DS_Store")):
                with contextlib.suppress(OSError):
                    status = os.stat(os.path.join(folder, name))
                    files.add((os.path.join(folder, name), status.st_size, status.st_mtime_ns))
    return frozenset(files)


@dataclass
class Watched:
    source: Source
    seen: Fingerprint | None  # None: it is gone
    changed_at: float
    handled: Fingerprint | None = None
    busy: bool = False


class Watcher:
    def __init__(self, store: Path, registry: Registry) -> None:
        self._store, self._registry = store, registry
        self._warnings: set[Finding] = set()
        try:
            found = self._look()
        except OSError as error:
            raise ConfigError(f"cannot watch {store}: {error.strerror}") from None
        self._watched = {path: Watched(source, state, 0.0, state) for path, (source, state) in found.items()}

    def _look(self) -> dict[Path, tuple[Source, Fingerprint]]:
        sources, warnings = scan_store(self._store)
        self._warnings = set(warnings)
        return {source.path: (source, fingerprint(source.path)) for source in sources if source.path}

    def covers(self, source: Source) -> bool:
        """Whether mending its files would load it again."""
        return source.path in self._watched

    async def run(self) -> None:
        log.info("Watching %s", self._store)
        while not self._registry.stopping:
            await asyncio.sleep(POLL_INTERVAL)
            known = self._warnings
            try:
                found = await asyncio.to_thread(self._look)
            except OSError as error:
                log.warning("Cannot read %s: %s", self._store, error.strerror)
                continue
            for warning in self._warnings - known:
                log.warning("%s", warning)
            self._compare(found)

    def _compare(self, found: dict[Path, tuple[Source, Fingerprint]]) -> None:
        now = time.monotonic()
        for path, (source, state) in found.items():
            self._watched.setdefault(path, Watched(source, state, now))
        for path, entry in list(self._watched.items()):
            current = found[path][1] if path in found else None
            if current != entry.seen:
                entry.seen, entry.changed_at = current, now
            elif entry.busy or now - entry.changed_at < SETTLE_TIME:
                continue
            elif current != entry.handled:
                entry.handled, entry.busy = current, True
                self._registry.in_background(self._apply(entry))
            elif current is None:
                del self._watched[path]

    async def _apply(self, entry: Watched) -> None:
        source, registry = entry.source, self._registry
        model = next((m for m in registry.models if m.source.path == source.path and m.origin is not Origin.API), None)
        try:
            if entry.handled is None:
                if model:
                    log.info("%s is gone; unloading %s", source.path, model.title)
                    await registry.remove(model)
                if registry.state:
                    registry.state.gone(model.source if model else source, model.saved if model else None)
                    await self._save(f"The changes to {source.name} are forgotten")
            elif model:
                log.info("%s has changed; replacing the workers of %s", source.path, model.title)
                model.refused_edit = None
                await registry.replace(model)
                log.info("%s now serves with its new files", model.title)
            else:
                log.info("%s is new", source.path)
                added = registry.add(source, Origin.WATCH, await registry.context.planner_for(source))
                if registry.state:
                    registry.state.returned(source)
                    await self._save(f"{source.name} is served")
                await added.load()
                await added.meet_saved_bounds()
        except (ConfigError, ServingError) as error:
            self._explain(source, model, error)
        finally:
            entry.busy = False

    async def _save(self, done: str) -> None:
        with contextlib.suppress(NotSaved):  # It is logged, and tried again.
            if self._registry.state:
                await self._registry.state.save(done)

    def _explain(self, source: Source, model: Model | None, error: Exception) -> None:
        outcome = "keeps its old workers" if model and model.can_serve else "is not served"
        log.error("%s %s: %s", source.name, outcome, "; ".join(str(error).splitlines()))
        registry = self._registry
        if model and model.pool.failure:  # Its earlier cause may be mended by now.
            model.pool.failure = LoadFailed(str(error))
        elif model:
            model.refused_edit = str(error)
        elif isinstance(error, ConfigError) and all(other.title != source.title for other in registry.models):
            registry.add_refused(source, Origin.WATCH, str(error))
