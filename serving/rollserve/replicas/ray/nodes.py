"""The cluster's live nodes, kept up to date by a thread so that reading them never waits for Ray."""

import logging
import threading
import time
from collections import Counter
from typing import NamedTuple

import ray

log = logging.getLogger("rollserve.cluster")

POLL = 1.0
SUSPECT_SECONDS = 70.0  # Ray can take about this long to declare a silent node dead
NO_REASON = "Ray gives no reason"


class RayNode(NamedTuple):
    id: str
    name: str  # its IP address, unless it was given a name
    address: str
    cpus: int
    gpus: int


def _list_nodes() -> tuple[dict[str, RayNode], dict[str, str]]:
    """The live nodes, and why each of the others died."""
    live, dead = {}, {}
    for row in ray.nodes():  # type: ignore[no-untyped-call]
        if row["Alive"]:
            cpus, gpus = (int(row["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
            live[row["NodeID"]] = RayNode(row["NodeID"], row["NodeName"], row["NodeManagerAddress"], cpus, gpus)
        else:
            dead[row["NodeID"]] = row.get("DeathReasonMessage") or NO_REASON
    return live, dead


class RayNodes:
    def __init__(self) -> None:
        self.live: dict[str, RayNode] = {}  # replaced whole, never changed
        self.dead: dict[str, str] = {}  # why each died
        self._refreshing = threading.Lock()
        self._own = ray.get_runtime_context().get_node_id()
        self._suspect_until: dict[str, float] = {}
        self.refresh()
        threading.Thread(target=self._watch, daemon=True).start()

    def refresh(self) -> None:
        with self._refreshing:
            live, dead = _list_nodes()
            before, self.live, self.dead = self.live, live, dead
        for node in live.values():
            if node.id not in before:
                log.info("Ray node %s has %d CPU(s) and %d GPU(s)", node.name, node.cpus, node.gpus)
        for node in before.values():
            if node.id not in live:
                log.error("Ray node %s was lost: %s", node.name, dead.get(node.id, NO_REASON))

    def suspect(self, node_id: str) -> None:
        """Avoid this node for a while. If it is dead, a worker sent there would wait until Ray has noticed."""
        self._suspect_until[node_id] = time.monotonic() + SUSPECT_SECONDS

    @property
    def has_suspect(self) -> bool:
        """Whether Ray may still be offering work to a node that is silent."""
        return any(self._suspect_until.get(node_id, 0) > time.monotonic() for node_id in self.live)

    def choose(self, cpus: int, gpus: float, occupied: Counter[str | None]) -> str | None:
        """The node with the fewest processes for its size. On a tie, one that does not also run the front end."""
        now = time.monotonic()

        def load(node: RayNode) -> tuple[bool, float, bool]:
            size = node.gpus if gpus else node.cpus
            return self._suspect_until.get(node.id, 0) > now, occupied[node.id] / size, node.id == self._own

        fitting = [node for node in self.live.values() if node.cpus >= cpus and node.gpus >= gpus]
        return min(fitting, key=load).id if fitting else None

    def _watch(self) -> None:
        while True:
            time.sleep(POLL)
            try:
                self.refresh()
            except Exception as error:
                log.warning("Cannot list the Ray cluster's nodes: %s", error)
