"""Messages about the worker itself, and about no one job."""

from dataclasses import dataclass

from .base import Message
from .sampling_params import LoraRequest


@dataclass
class SetThreads(Message):
    """The worker's share of the cores has changed."""

    threads: int


@dataclass
class AdapterTable(Message):
    """Which adapters to keep in memory. A job brings its own `LoraRequest`, so none depends on this."""

    registered: list[int]
    pinned: list[int]
    preloaded: list[LoraRequest]


PACKING = "packing weights"  # the phase of a load in which its memory grows


@dataclass
class LoadProgress(Message):
    phase: str
    done: int = 0
    total: int = 0
    unit: str = ""


@dataclass
class Ready(Message):
    description: str
    max_length: int = 0  # both are 0 without a rolling batch
    cache_tokens: int = 0
    mapped_from: str = ""  # the entry of the packed cache whose weights it shares
    mapped_bytes: int = 0
    takes_images: bool = False
    input_limit: int = 0  # the tokens that a built-in task reads of one text


@dataclass
class StartupFailed(Message):
    message: str
    out_of_memory: bool = False
    is_shortage: bool = False  # its node could not afford it, so nothing was tried


@dataclass
class SwarmServer(Message):
    """It holds the blocks from `start` up to, but not including, `end`."""

    peer: str
    start: int
    end: int
    round_trip: float | None = None  # seconds
    objection: str | None = None  # why this server is not used


@dataclass
class Coverage(Message):
    """Which servers of a Petals swarm hold which of the model's blocks."""

    prefix: str
    blocks: int
    servers: list[SwarmServer]


@dataclass
class Status(Message):
    """Ends every frame of the step loop, which also sends one when idle: silence means that the loop is stuck."""

    running: int = 0
    cache_tokens_used: int = 0
    prefix_hit_tokens: int = 0  # These three count from the last status.
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    trouble: str | None = None  # why the back end is unavailable for now
    coverage: Coverage | None = None  # given only after a new look-up
