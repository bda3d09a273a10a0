"""The server's life: listen, load, serve, drain."""

import asyncio
import contextlib
import ctypes
import gc
import logging
import platform
import resource
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace

from .app import Apis
from .artifacts.adapters import clear_stale_copies
from .artifacts.locations import Source
from .config.properties import ConfigError, Entry, refuse_errors
from .config.server import ServerConfig
from .config.settings.value_types import MB
from .console.routes import console_url
from .errors import LoadFailed, Unavailable
from .http.context import Trace
from .http.listener import Listener, overlaps
from .metrics import Metrics
from .models.model import Model, Origin, ServerContext
from .models.registry import Registry
from .models.state.directory import StateDirectory
from .models.state.keeper import StateKeeper
from .models.state.restoring import Restored
from .models.store import startup_sources
from .models.watcher import Watcher
from .replicas.launcher import Launcher
from .replicas.ray.connection import connect
from .threads import in_thread

log = logging.getLogger("rollserve")

FAIL_FAST_STATUS = 137
WANTED_FILES = 1 << 16
M_MMAP_THRESHOLD = -3
# The event loop takes the interpreter lock dozens of times for one request, and waits this long for it each time
# that a thread is parsing a large body.
SWITCH_INTERVAL = 0.0005


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 files is less than one full queue."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = WANTED_FILES if hard == resource.RLIM_INFINITY else min(hard, WANTED_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _return_large_buffers() -> None:
    """Left to itself, glibc keeps as much memory as the largest body that it has seen."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 128 << 10)


class Server:
    def __init__(
        self,
        config: ServerConfig,
        models: Sequence[str],
        watch: bool,
        *,
        overrides: Sequence[Entry] = (),
        on_ready: Callable[[list[str], list[Model]], object] = lambda urls, models: None,
    ) -> None:
        """`models` are the entries of `load_models`, if the command line replaces them.

        `overrides` beat the startup models' own settings.
        """
        self._overrides, self._on_ready = overrides, on_ready
        self.failure: str | None = None  # why it could not start
        self._config, self._settings, self._watch = config, config.settings, watch
        self._entries = models
        self._store = config.home / self._settings.model_store
        self._registry: Registry
        self._watcher: Watcher | None = None
        self._listeners: list[Listener] = []
        self._saved_models: list[Model] = []
        self._on_exit = contextlib.ExitStack()
        self._exit: asyncio.Future[int] = asyncio.get_running_loop().create_future()

    async def run(self) -> int:
        """The exit status. Raises ConfigError for what is wrong before anything loads."""
        _allow_many_connections()
        _return_large_buffers()
        sys.setswitchinterval(SWITCH_INTERVAL)
        gc.freeze()  # Open streams set off full collections, which need not go over all that was imported.
        directory = StateDirectory.of(self._config)
        state = StateKeeper(directory, self._config) if directory else None
        launcher = await self._make_launcher()
        self._registry = Registry(ServerContext(self._config, launcher, Metrics(), self._on_model_given_up), state)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        try:
            apis = Apis(self._registry, self._start_tracing())
            self._bind(apis)
            self._registry.in_background(in_thread(clear_stale_copies))
            self._watcher = Watcher(self._store, self._registry) if self._watch else None
            starting = asyncio.create_task(self._start(self._register_startup_models()))
            status = await self._exit
            await self._registry.shut_down(self._settings.shutdown_timeout if status != 1 else 0)
            starting.cancel()
            if state:
                await state.close()
            if self._registry.fatal:
                await apis.overview.seen_once_more()
            return status
        finally:
            await asyncio.gather(*(listener.close() for listener in self._listeners))
            await in_thread(self._on_exit.close)

    def _start_tracing(self) -> Trace | None:
        if not (endpoint := self._settings.otlp_traces_endpoint):
            return None
        from .http.tracing import Tracing  # an extra

        return self._on_exit.enter_context(contextlib.closing(Tracing(endpoint))).record

    async def _make_launcher(self) -> Launcher:
        settings = self._settings
        if settings.ray_address:
            return await connect(settings.ray_address)
        limit = settings.memory_budget_mb and settings.memory_budget_mb * MB
        return await in_thread(lambda: Launcher(memory_limit=limit, keeps_spare=settings.spare_process))

    def _bind(self, apis: Apis) -> None:
        settings = self._settings
        apart = settings.management_address not in (None, settings.inference_address)
        if apart and settings.management_address and overlaps(settings.inference_address, settings.management_address):
            raise ConfigError(
                f"inference_address={settings.inference_address} and management_address={settings.management_address} "
                "are the same place: spell them alike to serve both APIs there, or give each its own"
            )
        app = apis.app("inference") if apart else apis.app("inference", "management")
        self._listeners.append(Listener(settings.inference_address, app, self._config))
        if apart and settings.management_address:
            self._listeners.append(Listener(settings.management_address, apis.app("management"), self._config))

    def _open_ports(self) -> None:
        for listener, purpose in zip(self._listeners, ("Listening", "Management is"), strict=False):
            listener.open()
            log.info("%s on %s", purpose, listener.address)
        parts = ("The console's playground", "The console") if self._listeners[1:] else ("The console",)
        for listener, part in zip(self._listeners, parts, strict=True):
            if url := console_url(listener.address):
                log.info("%s is at %s", part, url)

    def _register_startup_models(self) -> list[Model]:
        sources, findings = startup_sources(self._config, self._entries)
        refuse_errors(findings)
        registry = self._registry
        sources = [replace(source, overrides=(*source.overrides, *self._overrides)) for source in sources]
        found = registry.state.restore(sources) if registry.state else Restored(sources)
        for finding in (*findings, *found.findings):
            log.log(finding.level, "%s", finding)
        models = [self._add(source) for source in found.startup]
        self._saved_models = [registry.add_saved(source, refusal) for source, refusal in found.registered]
        return models

    def _can_be_mended(self, source: Source) -> bool:
        return bool(self._watcher and self._watcher.covers(source))

    def _add(self, source: Source) -> Model:
        try:
            return self._registry.add(source, Origin.STARTUP)
        except ConfigError as error:
            if not self._can_be_mended(source):
                raise
            return self._registry.add_refused(source, Origin.STARTUP, str(error))

    async def _start(self, models: list[Model]) -> None:
        try:
            if not self._settings.wait_model_loading:
                self._open_ports()
            await asyncio.gather(*map(self._load, models))
            if self._exit.done():
                return
            if self._settings.wait_model_loading:
                self._open_ports()
            for model in (model for model in models if model.pool.failure):
                log.warning("%s is not served until its files are mended", model.title)
            served = ", ".join(model.title for model in models if not model.pool.failure)
            log.info("Ready on %s, serving %s", self._listeners[0].address, served or "no model")
            self._on_ready([str(listener.address) for listener in self._listeners], models)
            # Only now, so that they cannot take the memory without which a startup model would stop the server.
            for model in (*models, *self._saved_models):
                self._registry.in_background(self._restore(model))
            if self._watcher:
                await self._watcher.run()
        except ConfigError as error:
            log.error("%s", error)
            self._stop(1, str(error))
        except Exception:
            log.exception("The server cannot go on")
            self._stop(1)

    async def _load(self, model: Model) -> None:
        try:
            if not model.pool.failure:
                await model.load()
        except LoadFailed as error:
            if not self._can_be_mended(model.source):
                self._stop(1, f"{model.title} failed to load: {error}")
        except Unavailable:  # It was unloaded, or the server stopped, before it was ready.
            pass

    async def _restore(self, model: Model) -> None:
        if model.origin is Origin.API and not model.pool.stopped:
            await model.load()
        await model.meet_saved_bounds()

    def _stop(self, status: int, failure: str | None = None) -> None:
        if not self._exit.done():
            self.failure = self._registry.fatal = failure
            self._exit.set_result(status)

    def _on_signal(self, number: int) -> None:
        if not self._exit.done():
            limit = self._settings.shutdown_timeout
            log.info(
                "%s: finishing running requests, for at most %g s; Ctrl-C ends them now",
                signal.Signals(number).name,
                limit,
            )
            self._stop(0)
        elif number == signal.SIGINT:
            self._registry.in_background(self._registry.shut_down(0))

    def _on_model_given_up(self) -> None:
        if self._settings.fail_fast:
            log.error("Exiting, since fail_fast is set")
            self._stop(FAIL_FAST_STATUS, "a model has failed, and fail_fast is set")
