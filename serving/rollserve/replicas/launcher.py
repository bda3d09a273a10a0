"""Starts workers on this machine, and shares its cores and memory among them."""

import errno
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from rollserve_engine.metadata.machine import available_memory, usable_cores

from ..config.settings.model import ModelSettings
from ..errors import LoadFailed, Shortage
from ..planning.memory import require_memory
from ..planning.placement import Device, Gpu, Machine, ParallelConfig, WorkerGroup, find_gpus, plan_parallelism
from ..planning.spec import ModelSpec
from .engine_config import engine_config
from .gpu_memory import GpuMemory
from .process import Exited, Process, WorkerProcess, log_output, rank_variables
from .worker import Worker, WorkerListener, WorkerState

SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM, errno.ENOBUFS)


@dataclass
class Launcher:
    cores: int = field(default_factory=usable_cores)
    gpus: list[Gpu] = field(default_factory=find_gpus)
    # The groups of all models: their caches fill later, from the same free memory.
    groups_by_model: list[list[WorkerGroup]] = field(default_factory=list)
    promised: dict[Worker, int] = field(default_factory=dict)
    gpu_memory: GpuMemory = field(default_factory=GpuMemory)

    def machine(self) -> Machine:
        return Machine(self.cores, len(self.gpus))

    def parallelism(self, spec: ModelSpec, device: Device) -> ParallelConfig:
        return plan_parallelism(spec.settings, device, spec.config, self.machine().cores, spec.plan)

    def threads_each(self, settings: ModelSettings, processes: int) -> int:
        return settings.threads or max(1, self.cores // max(1, processes))

    def divide_cores(self, settings: ModelSettings, workers: Sequence[Worker]) -> None:
        """Among one model's live CPU workers."""
        threads = self.threads_each(settings, sum(len(worker.processes) for worker in workers))
        for worker in workers:
            if worker.ready:
                worker.set_threads(threads)

    def needs_gpu_memory(self, device: Device) -> bool:
        """Whether `gpu_memory` must be up to date before `check_memory` or `start`."""
        return bool(device.gpus)

    def check_memory(self, spec: ModelSpec, device: Device, workers: int = 1) -> int:
        """The bytes that one worker will take on the device, if there is room for that many of them."""
        parallel = self.parallelism(spec, device)
        self.promised = {worker: size for worker, size in self.promised.items() if worker.state is WorkerState.LOADING}
        if (free := self.free_bytes(device)) is not None:
            require_memory(spec.memory, spec.settings, device, parallel, free, workers)
        return spec.memory.footprint(spec.settings, device, parallel).total

    def free_bytes(self, device: Device) -> int | None:
        """Less what the workers that are still loading will take."""
        promised = sum(size for worker, size in self.promised.items() if worker.device == device)
        if not device.gpus:
            return max(0, available_memory() - promised)
        free = [self.gpu_memory.free_bytes.get(self.gpus[index].uuid) for index in device.gpus]
        return None if None in free else max(0, sum(filter(None, free)) - promised)

    def start(self, spec: ModelSpec, device: Device, workers: int, listener: WorkerListener) -> Worker:
        """Start one of that many workers which will share the cores."""
        parallelism = self.parallelism(spec, device)
        threads = self.threads_each(spec.settings, workers * parallelism.ranks)
        neighbours = self.max_workers_on(device)
        configs = [
            engine_config(spec, device, parallelism, rank, threads, neighbours) for rank in range(parallelism.ranks)
        ]
        try:
            need = self.check_memory(spec, device)
            worker = Worker(spec.name, device, configs, partial(self.spawn, spec, device), spec.settings, listener)
        except OSError as error:
            raise (Shortage if error.errno in SHORTAGES else LoadFailed)(f"cannot start a worker: {error}") from error
        self.promised[worker] = need
        return worker

    def spawn(self, spec: ModelSpec, device: Device, names: list[str], exited: Exited) -> Sequence[Process]:
        """The one place where processes begin: a launcher for other machines replaces it."""
        variables = {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus[index].uuid for index in device.gpus)}
        variables |= spec.variables
        executable = spec.interpreter.executable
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
        return max(
            1, sum(group.max_workers for groups in self.groups_by_model for group in groups if group.device == device)
        )
