"""A worker's process on a node, as the front end sees it: a local socket, and two threads that talk to its actor."""

import asyncio
import contextlib
import logging
import socket
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from rollserve_engine.protocol.control import LoadProgress
from rollserve_engine.protocol.frames import encode

from ...processes import LAST_LINES
from ..process import log_output
from .actor import CHUNK, Relay, Update
from .assignment import Assignment
from .nodes import RayNode, RayNodes

RelayActor: Any = ray.remote(Relay)


class Reservation:
    """Asks Ray for one worker's actors, and gives them back. Its methods block."""

    def __init__(self, ranks: int, cpus: int, gpus: float, preferred: str | None) -> None:
        """`cpus` and `gpus` are for each rank. A worker of one process goes to the preferred node, if it has room."""
        self.preferred = preferred
        self._ranks, self._cpus, self._gpus = ranks, cpus, gpus
        self._unreleased = ranks
        self._group: PlacementGroup | None = None
        self._lock = threading.Lock()

    def __str__(self) -> str:
        each = f"{self._cpus} CPU(s)" + (f" and {self._gpus:g} GPU(s)" if self._gpus else "")
        return (each if self._ranks == 1 else f"{self._ranks} times {each}") + " in the Ray cluster"

    def create_actor(self, rank: int) -> Any:
        strategy = self._strategy(rank)
        return RelayActor.options(num_cpus=self._cpus, num_gpus=self._gpus, scheduling_strategy=strategy).remote()

    def is_granted(self) -> bool:
        """Ray tells this of a group alone. A single actor shows it by answering."""
        return self._group is not None and placement_group_table(self._group)["state"] == "CREATED"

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


log = logging.getLogger("rollserve.cluster")

KILL_POLL = 0.1
KILL_GRACE = 2.0  # for a node to confirm; one that is cut off never does
DRAIN_GRACE = 1.0

Assign = Callable[["RemoteProcess", RayNode, int], Coroutine[None, None, Assignment]]  # given the node's usable cores


class Stopped(Exception):
    """The process was killed while we waited for Ray."""


class RemoteProcess:
    def __init__(
        self,
        name: str,
        rank: int,
        reservation: Reservation,
        nodes: RayNodes,
        assign: Assign,
        on_exit: Callable[[str], object],
    ) -> None:
        self.last_lines: deque[str] = deque(maxlen=LAST_LINES)
        self.pid: int | None = None
        self.node: str | None = None
        self.node_id = reservation.preferred  # the preferred node, until Ray has placed it
        self.cores = 0  # of its node, once it has one
        self.threads = 0  # that it loads with
        self.ended = False
        self.awaited: str | None = None
        self.out_of_reach = False
        self.socket, self._relay_end = socket.socketpair()
        self._name, self.rank, self._reservation, self._nodes = name, rank, reservation, nodes
        self._assign, self._on_exit = assign, on_exit
        self._loop = asyncio.get_running_loop()
        self._killed = self._granted = False
        self._actor: Any = None
        self._sender = threading.Thread(target=self._send_frames, daemon=True)

    def start(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def kill(self) -> None:
        if not self._killed:
            self._killed = True
            self._loop.call_later(KILL_GRACE, self._give_up)

    def _give_up(self) -> None:
        if not self.ended and self.node and self.node_id:
            self.out_of_reach = True
            self._nodes.suspect(self.node_id)
        self._report_exit("was given up, since its node did not answer")

    def _report_exit(self, how: str) -> None:
        if not self.ended:
            self.ended = True
            self._on_exit(how)

    def _run(self) -> None:
        try:
            self._place()
            how = self._receive_updates()
        except Stopped:
            how = "was stopped"
        except Exception as error:
            how = self._explain(error)
        # The front end closes its end once it has read all, so a last `StartupFailed` arrives before the exit.
        with contextlib.suppress(OSError):
            self._relay_end.shutdown(socket.SHUT_WR)
        if self._sender.is_alive():
            self._sender.join(DRAIN_GRACE)
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._report_exit, how)
        self._relay_end.close()
        try:
            self._reservation.release(self._actor)
        except Exception as error:
            log.warning("%s: cannot give its resources back to Ray: %s", self._name, error)

    def _explain(self, error: Exception) -> str:
        self.awaited, reason = None, " ".join(str(error).split())
        if self.node is None or self.node_id is None:
            return f"could not be placed by Ray ({reason})"
        self._nodes.suspect(self.node_id)
        with contextlib.suppress(Exception):  # The watcher logs that the nodes cannot be listed.
            self._nodes.refresh()
        if death := self._nodes.dead.get(self.node_id):
            return f"was lost with node {self.node} ({death})"
        return f"was lost with node {self.node}, or with its actor there ({reason})"

    def _get(self, call: Any, *, abandon: bool = False, meanwhile: Callable[[], None] = lambda: None) -> Any:
        """Wait for a call's result. A kill meanwhile goes to the actor, or with `abandon` ends the wait."""
        forwarded = False
        while not (self.ended or (self._killed and abandon)):
            if self._killed and not forwarded:
                self._actor.kill.remote()
                forwarded = True
            with contextlib.suppress(GetTimeoutError):
                return ray.get(call, timeout=KILL_POLL)
            meanwhile()
        raise Stopped

    def _note_wait(self) -> None:
        was_granted, self._granted = self._granted, self._reservation.is_granted()
        if self._granted and not was_granted:  # The load's timer starts again, however long the wait was.
            self._relay_end.sendall(encode([LoadProgress("starting its Ray actors")]))
        # While Ray holds the reservation for a silent node, there may well be room elsewhere.
        self.awaited = None if self._granted or self._nodes.has_suspect else str(self._reservation)

    def _place(self) -> None:
        self._relay_end.sendall(encode([LoadProgress(f"waiting for {self._reservation}")]))
        self.awaited = str(self._reservation)
        self._actor = self._reservation.create_actor(self.rank)
        node_id, cores = self._get(self._actor.locate.remote(), abandon=True, meanwhile=self._note_wait)
        self.awaited = None
        if node_id not in self._nodes.live:
            self._nodes.refresh()
        node = self._nodes.live[node_id]
        assignment = asyncio.run_coroutine_threadsafe(self._assign(self, node, cores), self._loop).result()
        self._get(self._actor.start.remote(node.name, assignment), abandon=True)
        self._sender.start()

    def _receive_updates(self) -> str:
        while True:
            update: Update = self._get(self._actor.receive.remote())
            if update.pid:
                self.pid = update.pid
                log.info("%s: runs on node %s, pid %d", self._name, self.node, self.pid)
            for line in update.lines:
                self.last_lines.append(line)
                log_output(self._name, line)
            with contextlib.suppress(ConnectionError):  # The front end has given it up.
                self._relay_end.sendall(update.frames)
            if update.ended:
                return update.ended

    def _send_frames(self) -> None:
        """One call at a time, since Ray does not keep the order of an async actor's calls."""
        try:
            while data := self._relay_end.recv(CHUNK):
                ray.get(self._actor.send.remote(data))
        except OSError:
            pass
        except RayError:  # Even if the actor lives, the stream of frames now has a hole.
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self.kill)
