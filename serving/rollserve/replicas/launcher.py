"""Starts workers on this machine, and shares its cores and memory among them."""

import asyncio
import contextlib
import errno
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from rollserve_engine.metadata.machine import available_memory, usable_cores

from ..config.settings.model import ModelSettings
from ..errors import LoadFailed, Shortage
from ..planning.memory import PROCESS_BYTES
from ..planning.placement import Device, Gpu, Machine, ParallelConfig, find_gpus, plan_parallelism
from ..planning.spec import ModelSpec
from .budget import MemoryBudget, Tenant
from .engine_config import engine_config
from .gpu_memory import GpuMemory
from .needs import Need
from .process import Exited, Process, WorkerProcess, log_output, rank_variables
from .spare import Spare
from .worker import Worker, WorkerListener, WorkerState

SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM, errno.ENOBUFS)
SPARE_DELAY = 1.0  # seconds, so that its imports do not slow the first answers of the worker before it


@contextlib.contextmanager
def _as_load_failure() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise (Shortage if error.errno in SHORTAGES else LoadFailed)(f"cannot start a worker: {error}") from error


@dataclass
class Launcher:
    cores: int = field(default_factory=usable_cores)
    gpus: list[Gpu] = field(default_factory=find_gpus)
    gpu_memory: GpuMemory = field(default_factory=GpuMemory)
    memory_limit: int | None = None  # in bytes, for all the workers on the CPU
    keeps_spare: bool = False

    def __post_init__(self) -> None:
        self.budget = MemoryBudget(self.measure_free_bytes, self.memory_limit)
        self._spare: Spare | None = None

    def machine(self) -> Machine:
        return Machine(self.cores, len(self.gpus))

    def parallelism(self, spec: ModelSpec, device: Device) -> ParallelConfig:
        return plan_parallelism(spec.settings, device, spec.config, self.machine().cores, spec.plan)

    def need(self, spec: ModelSpec, device: Device) -> Need:
        return Need(spec, device, self.parallelism(spec, device))

    def threads_each(self, settings: ModelSettings, processes: int) -> int:
        return settings.threads or max(1, self.cores // max(1, processes))

    def divide_cores(self, settings: ModelSettings, workers: Sequence[Worker]) -> None:
        """Among one model's live CPU workers."""
        threads = self.threads_each(settings, sum(len(worker.processes) for worker in workers))
        for worker in workers:
            if worker.ready:
                worker.set_threads(threads)

    def needs_gpu_memory(self, device: Device) -> bool:
        """Whether `gpu_memory` must be up to date before the budget is asked, or a worker is started."""
        return bool(device.gpus)

    def measure_free_bytes(self, device: Device) -> int | None:
        if not device.gpus:
            return available_memory()
        free = [self.gpu_memory.free_bytes.get(self.gpus[index].uuid) for index in device.gpus]
        return None if None in free else sum(filter(None, free))

    def claim_room(self, spec: ModelSpec, device: Device, tenant: Tenant) -> bool:
        with _as_load_failure():
            return self.budget.claim(tenant, self.need(spec, device))

    def start(self, spec: ModelSpec, device: Device, workers: int, tenant: Tenant, listener: WorkerListener) -> Worker:
        """Start one of that many workers which will share the cores."""
        need = self.need(spec, device)
        ranks = need.parallel.ranks
        threads = self.threads_each(spec.settings, workers * ranks)
        with _as_load_failure():
            for_cache, neighbours = self.budget.check_fits(tenant, need), self._neighbours(need)
            free, tokens = for_cache and for_cache // ranks, need.footprint.cache_tokens
            configs = [engine_config(spec, device, need.parallel, rank, threads, neighbours) for rank in range(ranks)]
            configs = [replace(config, free_memory=free, min_cache_tokens=tokens) for config in configs]
            worker = Worker(spec.name, device, configs, partial(self.spawn, spec, device), spec.settings, listener)
        self.budget.add(worker, need, for_cache)
        return worker

    def _neighbours(self, need: Need) -> int:
        """The most workers that may share the device. Their caches fill later, from the same free memory."""
        most = self.max_workers_on(need.device)
        if (free := self.budget.free_bytes(need.device)) is None:
            return most
        if need.device.gpus:  # The budget has divided the card already.
            return 1
        running = sum(worker.device == need.device for worker in self.budget.needs)
        return max(1, min(most, running + free // need.footprint.total))

    def _variables(self, spec: ModelSpec, device: Device) -> dict[str, str]:
        return {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus[index].uuid for index in device.gpus)} | spec.variables

    def _can_use_spare(self, spec: ModelSpec, device: Device) -> bool:
        config = engine_config(spec, device, self.parallelism(spec, device), 0, 1, 1)
        return self.keeps_spare and config.runs_only_our_code and not config.deepspeed

    def prepare_spare(self, spec: ModelSpec, device: Device, *, at_once: bool) -> None:
        """For this model's next worker, or for that of any model with the same Python and variables."""
        if self._can_use_spare(spec, device):
            asyncio.get_running_loop().call_later(0 if at_once else SPARE_DELAY, self._start_spare, spec, device)

    def _start_spare(self, spec: ModelSpec, device: Device) -> None:
        is_loading = any(worker.state is WorkerState.LOADING for worker in self.budget.needs)
        if is_loading or not self.budget.tenants or (self._spare and self._spare.is_alive):
            return
        with contextlib.suppress(OSError):  # A worker will then start without it.
            if available_memory() > 2 * PROCESS_BYTES:
                self._spare = Spare(spec.interpreter.executable, self._variables(spec, device))

    def forget(self, tenant: Tenant) -> None:
        self.budget.keep_claims(tenant)
        self.budget.tenants[:] = [other for other in self.budget.tenants if other is not tenant]
        if self._spare and not self.budget.tenants:
            self._spare.stop()
            self._spare = None

    def spawn(self, spec: ModelSpec, device: Device, names: list[str], exited: Exited) -> Sequence[Process]:
        """The one place where processes begin: a launcher for other machines replaces it."""
        executable, variables = spec.interpreter.executable, self._variables(spec, device)
        if self._spare and self._spare.suits(executable, variables) and self._can_use_spare(spec, device):
            spare, self._spare = self._spare, None
            return [spare.take(partial(log_output, names[0]), partial(exited, 0))]
        processes: list[Process] = []

        def report(rank: int, how: str) -> None:
            if len(processes) == len(names):
                exited(rank, how)

        try:
            for rank, name in enumerate(names):
                own = variables | rank_variables(rank, rank, len(names))
                processes.append(WorkerProcess(executable, partial(log_output, name), own, partial(report, rank)))
        except OSError:
            for process in processes:
                process.kill()
                process.socket.close()
            raise
        return processes

    def max_workers_on(self, device: Device) -> int:
        """The most workers, of all models, that may run on the device."""
        groups = (group for tenant in self.budget.tenants for group in tenant.groups)
        return max(1, sum(group.max_workers for group in groups if group.device == device))
