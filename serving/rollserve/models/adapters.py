"""One model's adapters, by name. The front end keeps them, so they outlast any worker."""

import asyncio
import logging
from collections.abc import Container
from dataclasses import dataclass, field, replace
from pathlib import Path

from rollserve_engine.protocol.control import AdapterTable, LoadProgress
from rollserve_engine.protocol.invoke import Part
from rollserve_engine.protocol.sampling_params import LoraRequest, SamplingParams
from rollserve_engine.schemas.request import GenerationRequest
from rollserve_engine.storage.cache import Report

from ..artifacts.adapters import AdapterRefused, snapshot_adapter, startup_adapters
from ..config.properties import ConfigError
from ..config.server import ServerConfig
from ..errors import (
    BadRequest,
    ClientLeft,
    Conflict,
    InvalidInput,
    LoadFailed,
    ModelNotFound,
    OutOfMemory,
    QueueFull,
    QueueTimeout,
    ServingError,
)
from ..planning import secure_mode
from ..planning.mode import Mode
from ..planning.spec import ModelSpec
from ..routing.control_requests import ControlRequest
from ..routing.router import Router
from .permissions import allowed_adapter
from .state.records import SavedModel

log = logging.getLogger("rollserve.model")

MAX_NAMES_SHOWN = 20
FULL_QUEUE_PAUSE = 0.25


@dataclass(eq=False)
class Registration:
    name: str
    src: str  # as it was given
    folder: Path
    preload: bool = True
    pin: bool = False
    options: dict[str, str] = field(default_factory=dict)  # for a handler of the user's
    adapter: LoraRequest | None = None  # None if only the user's handler applies it
    at_startup: bool = False
    restored: bool = False  # from `state_dir`
    listed: bool = False  # False while it is being tested: its name is taken, but requests cannot use it.

    @property
    def document(self) -> dict[str, object]:
        return {"name": self.name, "src": self.src, "preload": self.preload, "pin": self.pin}


def _check_secure_mode(spec: ModelSpec, entry: Registration) -> None:
    """Blocks."""
    if spec.secure_mode and (refusals := list(secure_mode.check_adapter(spec.secure_mode, entry.folder))):
        raise AdapterRefused(entry.name, "; ".join(map(str, refusals)))


def registrations_at_startup(spec: ModelSpec, report: Report, left_out: Container[str] = ()) -> list[Registration]:
    """Blocks. Requests may name them at once, and wait with the others for the first worker."""
    try:
        found = [
            Registration(folder.name, str(folder), folder.absolute(), at_startup=True, listed=True)
            for folder in startup_adapters(spec.directory, spec.named_directory)
            if folder.name not in left_out
        ]
        for entry in found:
            _check_secure_mode(spec, entry)
        for index, entry in enumerate(found if spec.plan.mode is Mode.ROLLING else ()):
            report(LoadProgress("copying adapters", index, len(found), "adapters"))
            entry.adapter = snapshot_adapter(entry.name, entry.folder, spec.settings, spec.directory)
    except (InvalidInput, OSError) as error:
        raise LoadFailed(str(error)) from error
    return found


def saved_registrations(
    spec: ModelSpec, saved: SavedModel, config: ServerConfig, directory: Path | None, report: Report
) -> tuple[list[Registration], dict[str, str]]:
    """Blocks. Those that pass the checks of a new registration, and why each of the others does not."""
    found, lost = [], {}
    for index, (name, adapter) in enumerate(saved.adapters.items()):
        if not adapter.src:
            continue
        report(LoadProgress("copying saved adapters", index, len(saved.adapters), "adapters"))
        try:
            folder = allowed_adapter(adapter.src, config, [directory])
            entry = Registration(name, adapter.src, folder, adapter.preload, adapter.pin, restored=True, listed=True)
            _check_secure_mode(spec, entry)
            if spec.plan.mode is Mode.ROLLING:
                entry.adapter = snapshot_adapter(name, folder, spec.settings, spec.directory)
            found.append(entry)
        except (ServingError, ConfigError, OSError) as error:
            lost[name] = str(error)
    return found, lost


class AdapterRegistry:
    def __init__(self, spec: ModelSpec, router: Router, at_startup: list[Registration]) -> None:
        self.changes = 0
        self._spec, self._router, self._pool = spec, router, router.pool
        self._entries = {entry.name: entry for entry in at_startup}
        self.lost: dict[str, str] = {}  # saved adapters that could not be restored, and why
        self._offer_to_workers()

    def _offer_to_workers(self) -> None:
        if self._handler_has("register_adapter"):
            self._router.control_requests.for_new_workers |= {
                name: _control_request("register_adapter", entry) for name, entry in self._entries.items()
            }
        self._publish()

    def restore(self, saved: SavedModel, entries: list[Registration], lost: dict[str, str]) -> None:
        """Before the first worker starts. `entries` and `lost` are from `saved_registrations`."""
        own = [
            replace(entry, preload=flags.preload, pin=flags.pin)
            for name, flags in saved.adapters.items()
            if not flags.src and (entry := self.get(name))
        ]
        for name, cause in lost.items():
            self._lose(name, cause)
        for entry in (*own, *entries):
            try:
                self._check(entry)
                self._entries[entry.name] = entry
            except ServingError as error:
                if entry.restored:
                    self._lose(entry.name, str(error))
                else:
                    log.error("%s: the saved change to %r is not applied: %s", self._pool.name, entry.name, error)
        self._offer_to_workers()

    def _lose(self, name: str, cause: str) -> None:
        log.error("%s: the saved adapter %r could not be restored: %s", self._pool.name, name, cause)
        self.lost[name] = cause
        self._entries.pop(name, None)
        self._router.control_requests.for_new_workers.pop(name, None)
        self._publish()

    @property
    def listed(self) -> list[Registration]:
        return [entry for _, entry in sorted(self._entries.items()) if entry.listed]

    def get(self, name: str) -> Registration | None:
        entry = self._entries.get(name)
        return entry if entry and entry.listed else None

    def find(self, name: str, missing: type[ServingError] = ModelNotFound) -> Registration:
        if entry := self.get(name):
            return entry
        if name in self.lost:
            raise missing(
                f"the saved adapter {name!r} of model {self._pool.name} could not be restored: {self.lost[name]}"
            )
        names = [entry.name for entry in self.listed[:MAX_NAMES_SHOWN]]
        known = f"its adapters are: {', '.join(names)}" if names else "none is registered"
        raise missing(f"model {self._pool.name} has no adapter {name[:200]!r}; {known}")

    async def verify(self) -> None:
        """Tests the adapters from the model's directory. One that cannot be served fails the load."""
        controls, restored = self._router.control_requests, {entry.name for entry in self.listed if entry.restored}
        try:
            for entry in [entry for entry in self.listed if entry.at_startup]:
                await self._test_with_retries(entry)
            if controls.for_new_workers.keys() - restored:
                await self._pool.any_worker()
                await controls.confirm_replays(optional=restored)
        except ServingError as error:
            if self._pool.stopped:
                raise
            raise LoadFailed(str(error)) from error

    async def verify_restored(self) -> None:
        """One that cannot be served is left out, and the model serves without it."""
        controls = self._router.control_requests
        for entry in [entry for entry in self.listed if entry.restored]:
            try:
                await self._test_with_retries(entry)
                if entry.name in controls.for_new_workers:
                    await self._pool.any_worker()
                    await controls.confirm_replays(optional=controls.failed_replays)
                    if entry.name in controls.failed_replays:
                        raise controls.failed_replays[entry.name]
            except ServingError as error:
                if self.get(entry.name) is entry and not self._pool.closed:
                    self._lose(entry.name, str(error))

    async def follow(self, old: "AdapterRegistry") -> None:
        """After a reload, take over those that were registered by hand."""
        for entry in self.listed:
            theirs = old.get(entry.name)
            if not (entry.at_startup or (entry.restored and not theirs)) and (
                not theirs or (theirs.document, theirs.adapter) != (entry.document, entry.adapter)
            ):
                await self.unregister(entry.name)
        for entry in old.listed:
            try:
                if not entry.at_startup and entry.name not in self._entries:
                    await self.register(replace(entry, listed=False, restored=False))
            except ServingError as error:
                log.error("%s: the adapter %r is dropped by the reload: %s", self._pool.name, entry.name, error)

    async def register(self, entry: Registration) -> None:
        if entry.name in self._entries:
            raise Conflict(f"model {self._pool.name} already has an adapter {entry.name!r}")
        self._check(entry)
        self._entries[entry.name], spec = entry, self._spec
        try:
            await asyncio.to_thread(_check_secure_mode, spec, entry)
            if spec.plan.mode is Mode.ROLLING and not entry.adapter:
                place = entry.folder, spec.settings, spec.directory
                entry.adapter = await asyncio.to_thread(snapshot_adapter, entry.name, *place)
                self._publish()
            await self._test(entry)
            if self._handler_has("register_adapter"):
                await self._pool.any_worker()
                self._router.control_requests.for_new_workers[entry.name] = _control_request("register_adapter", entry)
                await self._tell_handler("register_adapter", entry)
            entry.listed = True
            self.lost.pop(entry.name, None)
            log.info("%s: the adapter %r is registered, from %s", self._pool.name, entry.name, entry.folder)
        finally:
            if not entry.listed:
                del self._entries[entry.name]
                self._router.control_requests.for_new_workers.pop(entry.name, None)
            self._publish()

    async def update(self, name: str, preload: bool | None, pin: bool | None, options: dict[str, str]) -> None:
        entry = self.find(name)
        changed = replace(
            entry,
            preload=entry.preload if preload is None else preload,
            pin=entry.pin if pin is None else pin,
            options=entry.options | options,
        )
        self._check(changed)
        await self._tell_handler("update_adapter", changed)
        entry.preload, entry.pin, entry.options = changed.preload, changed.pin, changed.options
        if self.get(name) is entry and name in self._router.control_requests.for_new_workers:
            self._router.control_requests.for_new_workers[name] = _control_request("register_adapter", entry)
        self._publish()

    async def unregister(self, name: str) -> None:
        """Requests that have named it run to their end."""
        entry = self.find(name)
        entry.listed = False
        self._router.control_requests.for_new_workers.pop(name, None)
        try:
            await self._tell_handler("unregister_adapter", entry)
        finally:
            del self._entries[name]
            self._publish()
            log.info("%s: the adapter %r is unregistered", self._pool.name, name)

    def _check(self, entry: Registration) -> None:
        if entry.options and not self._spec.plan.has_own_handler:
            raise BadRequest(f"{min(entry.options)[:60]!r} is not a parameter; they are name, pin, preload, src")
        if entry.pin and not entry.preload:
            raise BadRequest("a pinned adapter is always in memory, so `pin` needs `preload`")
        limit = self._spec.settings.max_cpu_loras if self._spec.plan.mode is Mode.ROLLING else None
        if (
            entry.pin
            and limit
            and sum(other.pin for other in self._entries.values() if other.name != entry.name) >= limit
        ):
            raise OutOfMemory(f"no slot is left to pin {entry.name!r} in: option.max_cpu_loras={limit}")

    def _publish(self) -> None:
        self.changes += 1
        applied = [(entry, entry.adapter) for entry in self._entries.values() if entry.adapter]
        if self._spec.plan.mode is Mode.ROLLING:
            self._pool.set_adapters(
                AdapterTable(
                    registered=[adapter.id for _, adapter in applied],
                    pinned=[adapter.id for entry, adapter in applied if entry.pin],
                    preloaded=[adapter for entry, adapter in applied if entry.preload and entry.listed],
                )
            )

    async def _test_with_retries(self, entry: Registration) -> None:
        while True:
            try:
                return await self._test(entry)
            except (QueueFull, QueueTimeout):  # Early clients must not fail the load.
                await asyncio.sleep(FULL_QUEUE_PAUSE)

    async def _test(self, entry: Registration) -> None:
        """Generates one token with the adapter, as a request would. That starts a worker if there is none."""
        if entry.adapter:
            request = self._router.submit(GenerationRequest([[0]], SamplingParams(1), adapters=[entry.adapter]))
            try:
                while await request.take_events():
                    pass
            finally:
                self._router.dispatcher.end(request, ClientLeft())

    def _handler_has(self, function: str) -> bool:
        code = self._spec.plan.code
        return bool(code and code.handles and function in code.adapter_functions)

    async def _tell_handler(self, function: str, entry: Registration) -> None:
        if self._handler_has(function):
            await self._router.control_requests.run_everywhere(_control_request(function, entry))


def _control_request(function: str, entry: Registration) -> ControlRequest:
    properties = {"handler": function, "name": entry.name, "alias": entry.name, "src": str(entry.folder)}
    values = {"preload": str(entry.preload).lower(), "pin": str(entry.pin).lower(), **entry.options}
    return ControlRequest(properties, [Part(key, value.encode(errors="replace")) for key, value in values.items()])
