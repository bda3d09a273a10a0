"""One version of one model, from its settings to a pool that serves it."""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping
from copy import deepcopy
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from functools import partial

from rollserve_engine.protocol.control import LoadProgress
from rollserve_engine.schemas.chat.parser_settings import ParserSettings

from ..artifacts.fetch import retrieve
from ..artifacts.locations import Location, Source
from ..config.findings import Finding, Level, in_order
from ..config.model import ModelConfig
from ..config.properties import ConfigError, refuse_errors
from ..config.server import ServerConfig
from ..config.settings.model import ModelSettings
from ..errors import BadSettings, LoadFailed, ServingError, Unavailable
from ..metrics import Metrics, ModelMetrics
from ..planning.mode import Mode
from ..planning.placement import Device, WorkerGroup
from ..planning.planner import Planner, read_settings
from ..planning.preparation import downloads_of
from ..planning.spec import ModelSpec
from ..replicas.launcher import Launcher
from ..replicas.pool import Pool
from ..replicas.worker import WorkerState
from ..routing.request import check_queue_size
from ..routing.router import Router
from ..threads import in_thread
from ..urls import hide_credentials
from .adapters import AdapterRegistry, registrations_at_startup, saved_registrations
from .bounds import Bounds, bounded, merged
from .load_thread import LoadThread
from .permissions import allows_url
from .profile import Profile, profile_of
from .sessions import Sessions
from .state.records import SavedModel

log = logging.getLogger("rollserve.model")


class Origin(Enum):
    STARTUP = auto()
    WATCH = auto()
    API = auto()


class Health(StrEnum):
    PENDING = "PENDING"
    HEALTHY = "Healthy"
    UNHEALTHY = "Unhealthy"
    FAILED = "FAILED"


@dataclass(frozen=True)
class ServerContext:
    """What all models of a server share."""

    config: ServerConfig
    launcher: Launcher
    metrics: Metrics
    gave_up: Callable[[], object]

    async def planner_for(self, source: Source) -> Planner | None:
        """Reads the settings in a thread, since a store may be on a slow mount. None if they are still packed."""
        if source.packed:
            return None
        return await in_thread(partial(Planner, source, source.directory, self.config, self.launcher.machine()))


class Model:
    def __init__(
        self,
        source: Source,
        origin: Origin,
        context: ServerContext,
        scaled: Mapping[Device, Bounds] | None = None,
        planner: Planner | None = None,
        *,
        saved: SavedModel | None = None,
        refusal: str | None = None,
    ) -> None:
        """Raises ConfigError if the settings cannot be used. Without a `planner` it reads them itself, blocking.

        With a `refusal`, the model only shows why it cannot be loaded.
        """
        self.source, self.origin, self._context = source, origin, context
        self.name, self.version = source.name, source.version
        self.title = source.title
        self.labels = (self.name, self.version or "")
        self.scaled = dict(scaled or {})  # what `scale` was asked for, which outlasts a reload
        self.saved = saved  # None unless the changes to it go to `state_dir`
        self._restores_bounds = saved is not None and scaled is None
        self._unmet: dict[Device, Bounds] = {}  # saved minimums that wait for `meet_saved_bounds`
        if saved and self._restores_bounds:
            self.scaled = dict(saved.bounds)
        self.callers_waiting = 0  # for the files
        self.refused_edit: str | None = None  # why its changed files are not in force, under `--watch`
        self._loaded = False
        self._downloads = downloads_of(context.config)
        self._load_thread = LoadThread(self.title, self._downloads)
        self._spec_future: asyncio.Future[ModelSpec | ServingError] = asyncio.get_running_loop().create_future()
        self.settings: ModelSettings
        self.router: Router
        self.pool: Pool
        self._planner: Planner | None = None  # None until its serving.properties is here
        self._logged: set[Finding] = set()
        self.adapters: AdapterRegistry | None = None  # none unless it takes them, which is known with its files
        self.sessions: Sessions | None = None  # likewise

        if refusal:
            self._set_up(ModelSettings(), [])
            self._fail(LoadFailed(refusal))
            return
        log.info("%s: loading %s", self.title, source.url)
        if source.packed:  # Until its serving.properties is here, the environment's settings stand in.
            provisional = read_settings(source, None, context.config)
            refuse_errors(provisional.findings)
            self._set_up(provisional.settings, [])
        else:
            self._configure(planner or Planner(source, source.directory, context.config, context.launcher.machine()))

    def _configure(self, planner: Planner) -> None:
        refuse_errors(planner.plan.findings)
        self._planner, settings = planner, planner.plan.config.settings
        for line in planner.plan.config.in_force():
            log.info("%s:   %s", self.title, hide_credentials(line))
        self._log_findings()
        groups = self._with_earlier_scaling(planner.plan.groups, settings)
        log.info(
            "%s: workers: %s",
            self.title,
            ", ".join(f"{g.min_workers} to {g.max_workers} on {g.device}" for g in groups),
        )
        self._set_up(settings, groups)

    def _log_findings(self) -> None:
        """Those that are new. Errors are logged as the load's failure."""
        for finding in in_order(self.findings):
            if finding.level is not Level.ERROR and finding not in self._logged:
                log.log(finding.level, "%s: %s", self.title, hide_credentials(str(finding)))
                self._logged.add(finding)

    def _with_earlier_scaling(self, groups: list[WorkerGroup], settings: ModelSettings) -> list[WorkerGroup]:
        width = next((len(group.device.gpus) for group in groups if group.device.gpus), None)
        for device in list(self.scaled):
            if width and len(device.gpus) not in (0, width):
                log.warning("%s: the bounds that were set for %s no longer fit its parallel degree", self.title, device)
                del self.scaled[device]
            elif max(device.gpus, default=-1) >= len(self._context.launcher.gpus):
                log.warning("%s: bounds were set for %s, which this machine does not have", self.title, device)
                del self.scaled[device]
        if self._restores_bounds:
            own = {group.device: group.min_workers for group in groups}
            for group in bounded(groups, self.scaled, settings):
                if group.min_workers > (least := own.get(group.device, 0)):
                    self._unmet[group.device] = Bounds(group.min_workers)
                    self.scaled[group.device] = self.scaled[group.device]._replace(min_workers=least)
        scaled = bounded(groups, self.scaled, settings)
        if scaled != groups or self._unmet:
            log.info("%s: the bounds that were set by PUT /models/%s still beat its settings", self.title, self.name)
        return scaled

    def _set_up(self, settings: ModelSettings, groups: list[WorkerGroup]) -> None:
        context = self._context
        log_every = settings.metrics_aggregation if settings.log_model_metric else None
        self.settings = settings
        metrics = ModelMetrics(context.metrics, self.labels, log_every)
        make_pool = partial(
            Pool,
            self.title,
            settings,
            groups,
            context.launcher,
            metrics,
            never_give_up=context.config.settings.health_check_override,
            may_never_fit=self.origin is not Origin.API,
            gave_up=context.gave_up,
        )
        self.router = Router(settings, metrics, make_pool)
        self.pool = self.router.pool

    @property
    def config(self) -> ModelConfig | None:
        return self._planner.plan.config if self._planner else None

    @property
    def findings(self) -> list[Finding]:
        return list(self._planner.plan.findings) if self._planner else []

    @property
    def _spec(self) -> ModelSpec | None:
        """Unknown until the files are here."""
        outcome = self._spec_future.result() if self._spec_future.done() else None
        return outcome if isinstance(outcome, ModelSpec) else None

    @property
    def mode(self) -> Mode | None:
        return self._spec.plan.mode if self._spec else None

    @property
    def profile(self) -> Profile:
        return profile_of(self._spec, self.pool.last_ready) if self._spec else Profile()

    @property
    def parsers(self) -> ParserSettings:
        return self._spec.parsers if self._spec else ParserSettings()

    @property
    def why_no_adapters(self) -> str:
        if self.settings.enable_lora:
            return f"model {self.title} takes no adapters: they need a rolling batch, or a handler of your own"
        return f"model {self.title} takes no adapters: that needs option.enable_lora=true"

    @property
    def waiting(self) -> int:
        return self.callers_waiting + self.router.waiting

    @property
    def health(self) -> Health:
        if self.pool.failure:
            return Health.FAILED
        if not self._loaded:
            return Health.PENDING
        return Health.HEALTHY if self.pool.has_min_workers and not self.pool.trouble else Health.UNHEALTHY

    @property
    def can_serve(self) -> bool:
        """With no worker by choice, a request starts one."""
        if self.health is Health.UNHEALTHY:
            return self.pool.ready_count() > 0 and not self.pool.trouble
        return self.health is Health.HEALTHY

    @property
    def progress(self) -> LoadProgress | None:
        monitors = [
            self._load_thread.monitor,
            *(worker.monitor for worker in self.pool.workers if worker.state is WorkerState.LOADING),
        ]
        waiting = LoadProgress("waiting for other models to free memory") if self.pool.waits_for_memory else None
        return next((monitor.progress for monitor in monitors if monitor), waiting)

    async def spec(self) -> ModelSpec:
        """Waits until the files are here. Before that, `settings` and `pool` are provisional."""
        if not self._spec_future.done():
            check_queue_size(self.callers_waiting + 1, self.settings)
            self.callers_waiting += 1
            try:
                await asyncio.shield(self._spec_future)
            finally:
                self.callers_waiting -= 1
        outcome = self._spec_future.result()
        if isinstance(outcome, ServingError):
            raise Unavailable(f"model {self.title} is not available: {outcome}")
        return outcome

    async def load(self, taken_over: Collection[str] = ()) -> None:
        """`taken_over` names the saved adapters that it will get from the model that it replaces."""
        try:
            spec = await self._fetch_files()
            if spec.takes_adapters:
                self.adapters = await self._read_adapters(spec, taken_over)
            elif self.saved and self.saved.adapters:
                log.error("The saved adapters could not be restored: %s", self.why_no_adapters)
            if spec.sessions and spec.settings.enable_stateful_sessions and not self._spec_future.done():
                opened = self._context.metrics.counters["sessions_opened"].labels(*self.labels)
                self.sessions = Sessions(self.name, spec.sessions, spec.settings.sessions_s3url, opened.inc)
            self._resolve_spec(spec)
            await self.router.start(spec)
            if self.adapters:
                await self.adapters.verify()
                await self.adapters.verify_restored()
        except LoadFailed as error:
            self._fail(error)
            raise
        self._loaded = True

    def _fail(self, error: LoadFailed) -> None:
        log.error("%s failed to load: %s", self.title, error)
        self._resolve_spec(error)
        self.pool.fail(error)

    async def meet_saved_bounds(self) -> None:
        """After the load, so that workers for which there is no room today cannot fail it, or another model's."""
        try:
            if self._unmet:
                await self.scale({})
        except LoadFailed as error:
            log.error("%s cannot have its saved minimum of workers, and keeps its own: %s", self.title, error)

    def bounds_after(self, asked: Mapping[Device, Bounds]) -> dict[Device, Bounds]:
        return merged(merged(self.scaled, self._unmet), asked)

    async def scale(self, asked: Mapping[Device, Bounds]) -> None:
        """If the workers that this calls for cannot start, the old bounds hold."""
        before, after = self.scaled, self.bounds_after(asked)
        self.scaled, asked, self._unmet = after, merged(self._unmet, asked), {}
        try:
            await self.pool.rescale(bounded(self.pool.groups, asked, self.settings))
        except LoadFailed:
            if self.scaled is after:
                self.scaled = before
            raise

    async def close(self, reason: str, grace: float | None) -> None:
        if not self._loaded:  # The wait for a load has no bound, but a worker that is ready may have work.
            grace = grace if self.pool.ready_count() else 0
            self._load_thread.stop(Unavailable(reason))
            self._resolve_spec(Unavailable(reason))
        await self.pool.close(reason, grace)
        if self.sessions:
            await self.sessions.stop()
        self._downloads.release()

    def _resolve_spec(self, outcome: ModelSpec | ServingError) -> None:
        if not self._spec_future.done():
            self._spec_future.set_result(outcome)

    async def _fetch_files(self) -> ModelSpec:
        if self.source.packed:
            await self._fetch_directory(self.source.packed)
        assert self._planner
        try:
            return await self._load_thread.run(self._planner.prepare, self.settings.model_loading_timeout)
        finally:
            self._log_findings()

    async def _read_adapters(self, spec: ModelSpec, taken_over: Collection[str]) -> AdapterRegistry:
        saved, timeout = deepcopy(self.saved or SavedModel()), self.settings.model_loading_timeout
        left_out = saved.removed_adapters | {name for name, adapter in saved.adapters.items() if adapter.src}
        saved.adapters = {name: adapter for name, adapter in saved.adapters.items() if name not in taken_over}
        own = await self._load_thread.run(partial(registrations_at_startup, spec, left_out=left_out), timeout)
        adapters = AdapterRegistry(spec, self.router, own)
        if saved.adapters:
            read = partial(saved_registrations, spec, saved, self._context.config, self.source.directory)
            adapters.restore(saved, *await self._load_thread.run(read, timeout))
        return adapters

    async def _fetch_directory(self, location: Location) -> None:
        permit = partial(allows_url, self._context.config) if self.origin is Origin.API else None
        directory = await self._load_thread.run(
            partial(retrieve, location, self.settings, permit=permit), self.settings.model_loading_timeout
        )
        provisional, machine = self.pool, self._context.launcher.machine()
        try:
            planner = await self._load_thread.run(
                lambda _: Planner(self.source, directory, self._context.config, machine),
                self.settings.model_loading_timeout,
            )
            self._configure(planner)
        except ConfigError as error:
            # Its file is best known by where it came from.
            origin = self.source.url.partition("?")[0].rstrip("/")
            raise BadSettings(str(error).replace(f"{directory}/", f"{origin}/")) from error
        await provisional.close("the model's files have only just arrived; try again", 0)
