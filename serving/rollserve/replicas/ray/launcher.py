"""Starts workers on a Ray cluster, and shares each node's cores and memory among those that land on it."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ...config.settings.model import ModelSettings
from ...planning.placement import Device, Gpu, Machine
from ...planning.spec import ModelSpec
from ..launcher import Launcher
from ..process import Exited, Process
from ..worker import Worker, WorkerState
from .assignment import Assignment
from .nodes import RayNode, RayNodes
from .process import RemoteProcess, Reservation

RAY_FRACTIONS = 10_000  # Ray counts resources in these parts


class RayLauncher(Launcher):
    def __init__(self) -> None:
        """Blocks. Ray chooses the GPUs, so a device here is only a number of them."""
        self._nodes = RayNodes()
        gpus = [Gpu(node.name, None) for node in self._nodes.live.values() for _ in range(node.gpus)]
        super().__init__(cores=1, gpus=gpus)
        self._processes: dict[RemoteProcess, tuple[ModelSpec, Device]] = {}

    def machine(self) -> Machine:
        # The count never falls: a replacement with fewer ranks would round differently.
        self.cores = max(self.cores, sum(node.cpus for node in self._nodes.live.values()))
        return super().machine()

    def threads_each(self, settings: ModelSettings, processes: int) -> int:
        """Until the node is known."""
        return settings.threads or 1

    def divide_cores(self, settings: ModelSettings, workers: Sequence[Worker]) -> None:
        placed = {
            worker: [process for process in worker.processes if isinstance(process, RemoteProcess) and process.cores]
            for worker in workers
        }
        sharing = Counter(process.node_id for processes in placed.values() for process in processes)
        for worker, processes in placed.items():
            if worker.ready:
                share = min(process.cores // sharing[process.node_id] for process in processes)
                worker.set_threads(settings.threads or max(1, share))
            elif processes:
                worker.threads = max(process.threads for process in processes)

    def needs_gpu_memory(self, device: Device) -> bool:
        return False

    def measure_free_bytes(self, device: Device) -> None:
        """Each node checks its own."""

    def spawn(self, spec: ModelSpec, device: Device, names: list[str], exited: Exited) -> Sequence[Process]:
        ranks, cpus = len(names), spec.settings.threads or 1
        gpus: float = len(device.gpus) if ranks == 1 else min(1, len(device.gpus))
        if gpus == 1:  # Ray can split one GPU, but not several.
            gpus = RAY_FRACTIONS // self.max_workers_on(device) / RAY_FRACTIONS
        self._processes = {process: use for process, use in self._processes.items() if not process.ended}
        occupied = Counter(process.node_id for process in self._processes)
        reservation = Reservation(ranks, cpus, gpus, self._nodes.choose(cpus, gpus, occupied) if ranks == 1 else None)
        assign = partial(self._assign, spec, device, ranks, math.ceil(gpus))
        processes = [
            RemoteProcess(name, rank, reservation, self._nodes, assign, partial(exited, rank))
            for rank, name in enumerate(names)
        ]
        for process in processes:
            self._processes[process] = spec, device
            process.start()
        return processes

    async def _assign(
        self, spec: ModelSpec, device: Device, ranks: int, gpus: int, process: RemoteProcess, node: RayNode, cores: int
    ) -> Assignment:
        """Runs on the event loop, so each process that lands sees all that landed before it."""
        beside = {
            other: use
            for other, use in self._processes.items()
            if other.cores and other.node_id == node.id and not other.ended and not use[1].gpus
        }
        promised = sum(
            need.footprint.total // len(worker.processes)
            for worker, need in self.budget.needs.items()
            for other in worker.processes
            if worker.state is WorkerState.LOADING and other in beside
        )
        siblings = sum(theirs is spec for theirs, _ in beside.values())
        process.node, process.node_id, process.cores = node.name, node.id, min(cores, node.cpus)
        process.threads = spec.settings.threads or max(1, process.cores // (siblings + 1))
        neighbours = self.max_workers_on(device)
        if not gpus:
            hosts = sum(other.cpus > 0 for other in self._nodes.live.values())
            neighbours = max(len(beside) + 1, math.ceil(neighbours * ranks / max(1, hosts)))
        directory, adapter = (path and path.absolute() for path in (spec.directory, spec.adapter))
        portable = replace(spec, path=spec.path.absolute(), directory=directory, adapter=adapter)
        parallel, share = self.parallelism(spec, device)._replace(ranks=ranks), 1 / neighbours
        return Assignment(portable, process.rank, parallel, gpus, node.address, process.threads, share, promised)
