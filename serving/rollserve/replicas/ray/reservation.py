"""Asks Ray for one worker's actors, and gives them back. Its methods block."""

import threading
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from .actor import Relay

RelayActor: Any = ray.remote(Relay)


class Reservation:
    def __init__(self, ranks: int, cpus: int, gpus: float, preferred: str | None) -> None:
        """`cpus` and `gpus` are for each rank. A worker of one process goes to the preferred node, if it has room."""
        self.preferred = preferred
        self._ranks, self._cpus, self._gpus = ranks, cpus, gpus
        self._unreleased = ranks
        self._group: PlacementGroup | None = None
        self._lock = threading.Lock()

    def __str__(self) -> str:
        each = f"{self._cpus} CPU(s)" + (f" and {self._gpus:g} GPU(s)" if self._gpus else "")
        return each if self._ranks == 1 else f"{self._ranks} times {each}"

    def create_actor(self, rank: int) -> Any:
        strategy = self._strategy(rank)
        return RelayActor.options(num_cpus=self._cpus, num_gpus=self._gpus, scheduling_strategy=strategy).remote()

    def release(self, actor: Any) -> None:
        """Once for each rank, with None if it got no actor."""
        if actor is not None:
            ray.kill(actor)
        with self._lock:
            self._unreleased -= 1
            if self._group and not self._unreleased:
                remove_placement_group(self._group)

    def _strategy(self, rank: int) -> object:
        if self._ranks == 1:
            if self.preferred is None:
                return "SPREAD"
            return NodeAffinitySchedulingStrategy(self.preferred, soft=True, _spill_on_unavailable=True)
        # All ranks or none: two workers that each held half of what they need would wait for ever.
        with self._lock:
            if self._group is None:
                bundle = {"CPU": float(self._cpus)} | ({"GPU": self._gpus} if self._gpus else {})
                # GPUs talk fastest within a node. Ranks on a CPU gain only from another node's cores and memory.
                self._group = placement_group([bundle] * self._ranks, "PACK" if self._gpus else "SPREAD")
            return PlacementGroupSchedulingStrategy(self._group, rank)
