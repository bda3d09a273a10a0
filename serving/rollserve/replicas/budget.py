"""One memory budget for each device, which all models share. Models that do not fit together take turns."""

import asyncio
import contextlib
import logging
import sys
import time
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple, Protocol

import psutil

from ..config.settings.value_types import MB
from ..errors import OutOfMemory
from ..planning.memory import require_memory
from ..planning.placement import Device, WorkerGroup
from ..planning.spec import ModelSpec
from .needs import Need, cache_share
from .worker import Worker, WorkerState

log = logging.getLogger("rollserve.pool")

# In seconds. A client that sends one request after another leaves shorter gaps than the first.
IDLE_AFTER, SHORTEST_TURN, LONGEST_TURN = 0.5, 2.0, 30.0
TURN_PER_LOAD = 4  # So models that take turns spend at most a fifth of the time on loading.
NEIGHBOUR_WAIT = 10.0  # in seconds. A download may take far longer.
MOST_POSSIBLE = 64  # of one model's workers on one GPU, whatever its maximum says


class Tenant(Protocol):
    """A model's pool."""

    name: str
    groups: list[WorkerGroup]
    workers: list[Worker]
    planned: ModelSpec | None  # once its files have been fetched

    def schedule_reconcile(self) -> None: ...


class Grant(NamedTuple):
    """What a worker on a GPU was given."""

    extra: int  # bytes of cache, beyond its footprint
    capacity: int  # what was free then, and what the other workers held


def _overlap(one: Device, other: Device) -> bool:
    return one == other or bool(set(one.gpus) & set(other.gpus))


def _own_bytes(worker: Worker) -> int:
    """What it holds on the CPU now, apart from mapped files."""
    with contextlib.suppress(psutil.Error):
        sizes = [psutil.Process(process.pid).memory_info() for process in worker.processes if process.pid]
        return sum(size.rss - getattr(size, "shared", 0) for size in sizes)
    return 0


def _may_yield(worker: Worker, now: float) -> tuple[bool, bool]:
    """Because it is idle, and because it has had its turn."""
    turn = min(max(SHORTEST_TURN, TURN_PER_LOAD * worker.load_seconds), LONGEST_TURN)
    return not worker.in_flight and now - worker.last_used >= IDLE_AFTER, now - worker.ready_at >= turn


class Usage(NamedTuple):
    """In bytes. `own` and `mapped` are measured, and only on this machine's CPU."""

    estimated: int
    own: int
    mapped: int


class MemoryBudget:
    def __init__(self, measure: Callable[[Device], int | None], cpu_limit: int | None = None) -> None:
        """`measure` gives what is free now, if that can be known."""
        self._measure, self._cpu_limit = measure, cpu_limit
        self.tenants: list[Tenant] = []
        self.needs: dict[Worker, Need] = {}
        self._grants: dict[Worker, Grant] = {}
        self._claims: dict[tuple[Tenant, Device], Need] = {}  # of those that wait for room, in their order

    def _on(self, device: Device) -> list[Worker]:
        return [worker for worker in self.needs if _overlap(worker.device, device)]

    def _estimated(self, workers: Collection[Worker]) -> int:
        """Mapped weights count once."""
        mapped = [(one.mapped_from, self.needs[one].footprint.weights) for one in workers if one.mapped_from]
        repeated = sum(size for _, size in mapped) - sum(dict(mapped).values())
        return sum(self.needs[worker].footprint.total + self._extra(worker) for worker in workers) - repeated

    def _extra(self, worker: Worker) -> int:
        """What its cache holds of a GPU beyond its footprint, or at most will."""
        if worker not in self._grants:
            return 0
        tokens = worker.ready.cache_tokens if worker.ready else sys.maxsize
        return min(self._grants[worker].extra, self.needs[worker].extra_bytes(tokens))

    def usage(self, workers: Collection[Worker]) -> Usage:
        """Mapped weights count once."""
        local = [worker for worker in workers if not (worker.device.gpus or worker.processes[0].node)]
        mapped = {worker.mapped_from: worker.mapped_bytes for worker in local}
        return Usage(self._estimated(workers), sum(map(_own_bytes, local)), sum(mapped.values()))

    def shared_bytes(self, need: Need) -> int:
        """Its weights, if another worker of the model has them mapped."""
        is_mapped = any(other.spec is need.spec and worker.mapped_from for worker, other in self.needs.items())
        return need.footprint.weights if is_mapped and not need.device.gpus else 0

    def free_bytes(self, device: Device, without: Collection[Worker] = ()) -> int | None:
        """As it will be once those that are loading have done so, and these workers are gone."""
        if (free := self._measure(device)) is None:
            return None
        staying = [worker for worker in self._on(device) if worker not in without]
        loading = [worker for worker in staying if worker.state is WorkerState.LOADING]
        if device.gpus:
            free = self._free_on_gpu(device, free) + self._estimated(without)
        else:
            free += sum(map(_own_bytes, without)) - max(0, self._estimated(loading) - sum(map(_own_bytes, loading)))
            # The system counts mapped files as free, but a model whose weights it drops hardly runs.
            free -= sum({worker.mapped_from: worker.mapped_bytes for worker in staying}.values())
        if self._cpu_limit and not device.gpus:
            free = min(free, self._cpu_limit - self._estimated(staying))
        return max(0, free)

    def _free_on_gpu(self, device: Device, measured: int) -> int:
        """Nothing tells how much a loading worker has taken yet, so the count goes on from when it started."""
        workers = self._on(device)
        loading = [worker for worker in workers if worker.state is WorkerState.LOADING]
        if loading and loading[-1].device == device and (grant := self._grants.get(loading[-1])):
            return min(measured, grant.capacity - self._estimated(workers))
        return measured - self._estimated(loading)

    def _spare_workers(self, device: Device, asking: Tenant) -> Iterator[Worker]:
        """Those that are leaving, and those of other models beyond their minimum."""
        staying = (WorkerState.LOADING, WorkerState.READY)
        yield from (worker for worker in self._on(device) if worker.state not in staying)
        for tenant in (tenant for tenant in self.tenants if tenant is not asking):
            for group in (group for group in tenant.groups if _overlap(group.device, device)):
                own = [worker for worker in tenant.workers if worker.device == group.device and worker.state in staying]
                yield from sorted(own, key=lambda worker: (not worker.ready, -worker.last_used))[group.min_workers :]

    def _require(self, need: Need, free: int | None, workers: int) -> None:
        if free is not None:
            free += self.shared_bytes(need) * workers
            try:
                require_memory(need.spec.memory, need.spec.settings, need.device, need.parallel, free, workers)
            except OutOfMemory as refusal:
                if not (held := sum(map(self._extra, self._on(need.device))) // MB):
                    raise
                caches = f"other workers' caches hold {held} MB that their option.kv_cache_tokens would free"
                raise OutOfMemory(f"{refusal.problem}, and {caches}", refusal.fix) from None

    def check_could_fit(self, tenant: Tenant, need: Need, workers: int = 1) -> None:
        """Raises OutOfMemory unless there would be room with every worker gone that may go."""
        self._require(need, self.free_bytes(need.device, list(self._spare_workers(need.device, tenant))), workers)

    def _free_for(self, tenant: Tenant, device: Device) -> int | None:
        """Less what is kept for those that asked before it."""
        free = self.free_bytes(device)
        for (other, place), need in self._claims.items():
            if free is None or (other, place) == (tenant, device):
                break
            free = max(0, free - need.footprint.total) if _overlap(place, device) else free
        return free

    async def wait_for_neighbours(self, tenant: Tenant) -> None:
        """Until the sizes are known of the other models that are being loaded onto its GPUs."""
        cards = {group.device for group in tenant.groups if group.device.gpus}
        deadline = time.monotonic() + NEIGHBOUR_WAIT

        def is_awaited(other: Tenant) -> bool:
            return not other.planned and any(group.device in cards for group in other.groups)

        while any(map(is_awaited, self.tenants)) and time.monotonic() < deadline:  # noqa: ASYNC110 - rare and short
            await asyncio.sleep(0.05)

    def _yet_to_start(self, asking: Tenant, need: Need) -> tuple[list[Need], list[Need]]:
        """The device's other workers that a minimum calls for, and those that a load may."""
        certain, possible = [], []
        for tenant in self.tenants:
            for group in (group for group in tenant.groups if group.device == need.device):
                own = [worker for worker in self._on(need.device) if worker in tenant.workers]
                started = len(own) + (tenant is asking)
                theirs = need._replace(spec=tenant.planned) if tenant.planned else need  # the best guess that there is
                certain += [theirs] * (group.min_workers - started)
                possible += [theirs] * min(MOST_POSSIBLE, group.max_workers - max(started, group.min_workers))
        return certain, possible

    def check_fits(self, tenant: Tenant, need: Need) -> int | None:
        """Raises OutOfMemory unless there is room now. Returns the most that the worker's cache may take."""
        self._require(need, free := self._free_for(tenant, need.device), 1)
        if free is None:
            return None
        spare = free + self.shared_bytes(need) - need.footprint.total
        if need.device.gpus:
            whole = (self.free_bytes(need.device) or 0) - need.footprint.total  # `cache_share` counts those that wait.
            whole -= need.spec.settings.gpu_reserved_memory_mb * MB
            spare = min(spare, cache_share(need, whole, len(self._on(need.device)), *self._yet_to_start(tenant, need)))
        return spare + need.footprint.cache

    def add(self, worker: Worker, need: Need, cache_bytes: int | None) -> None:
        """`cache_bytes` is what `check_fits` gave."""
        if need.device.gpus and cache_bytes is not None:
            capacity = (self.free_bytes(need.device) or 0) + self._estimated(self._on(need.device))
            self._grants[worker] = Grant(cache_bytes - need.footprint.cache, capacity)
        self.needs[worker] = need

    def claim(self, tenant: Tenant, need: Need) -> bool:
        """Whether there is room now. If not, others are told to make it, and the tenant is to ask again."""
        key = tenant, need.device
        with contextlib.suppress(OutOfMemory):
            self.check_fits(tenant, need)
            return True
        self.check_could_fit(tenant, need)
        if key not in self._claims:
            log.info("%s: waiting for other models to free %d MB", tenant.name, need.footprint.total // MB)
        self._claims[key] = need
        if key == next(other for other in self._claims if _overlap(other[1], need.device)):
            self._make_room(tenant, need)
        return False

    def _make_room(self, tenant: Tenant, need: Need) -> None:
        """A busy worker is never stopped: it gets no more jobs, and ends with its last."""
        now, spare = time.monotonic(), list(self._spare_workers(need.device, tenant))
        leaving = [worker for worker in spare if worker.state in (WorkerState.DRAINING, WorkerState.ENDING)]
        able = [worker for worker in spare if worker.state is WorkerState.READY and any(_may_yield(worker, now))]
        for worker in sorted(able, key=lambda worker: (not _may_yield(worker, now)[0], worker.last_used)):
            with contextlib.suppress(OutOfMemory):
                self._require(need, self.free_bytes(need.device, leaving), 1)
                return
            log.info("%s makes room for %s, and stops after its %d job(s)", worker.name, tenant.name, worker.in_flight)
            worker.state = WorkerState.DRAINING
            leaving.append(worker)
            next(other for other in self.tenants if worker in other.workers).schedule_reconcile()

    def is_waiting(self, tenant: Tenant) -> bool:
        return any(other is tenant for other, _ in self._claims)

    def keep_claims(self, tenant: Tenant, devices: Collection[Device] = ()) -> None:
        """Drop its claims on all other devices."""
        for key in [key for key in self._claims if key[0] is tenant and key[1] not in devices]:
            del self._claims[key]

    def release(self, worker: Worker) -> None:
        del self.needs[worker]
        self._grants.pop(worker, None)
        for tenant, _ in self._claims:
            tenant.schedule_reconcile()
