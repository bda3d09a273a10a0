"""The first message to a worker: what it is to load."""

from dataclasses import dataclass, field
from typing import Any

from .base import Message


@dataclass
class Rendezvous(Message):
    """Where rank 0 waits for the other ranks. It tells the front end, which tells them."""

    host: str
    port: int


@dataclass
class SwarmConfig(Message):
    """How to reach a Petals swarm. Times are in seconds."""

    initial_peers: list[str]
    dht_prefix: str | None
    connect_timeout: float
    request_timeout: float  # for one step on one server
    route_timeout: float  # for blocks that have no server


@dataclass
class SessionsConfig(Message):
    root: str  # the model's own folder
    expiration: float  # seconds
    limit: int


@dataclass
class HandlerConfig(Message):
    """Present when requests come as `Invoke` jobs: to a user's model.py, or to a built-in task."""

    mode: str  # rolling, plain or async
    entry: str | None  # the user's file or module
    function: str | None  # its name for `handle`; None if only its formatters count
    falls_through: bool  # what the user's function answers with None goes on to the built-in handler
    directory: str  # the working directory
    properties: dict[str, Any]  # for the warm-up call
    has_checkpoint: bool  # `model_path` holds one
    output_formatter: str | None  # a function's name
    async_style: bool  # formatters that do not say what they take get the arguments of DJL's async mode
    distributed: bool  # the user's code may start torch.distributed
    load_timeout: float
    call_timeout: float
    sessions: SessionsConfig | None = None


@dataclass
class CacheDirectory(Message):
    path: str
    max_bytes: int
    is_shared: bool = False  # Other users may read it, as when an image is built.


@dataclass
class Preload(Message):
    """To a spare process, which has no model yet: do the imports that any load needs."""


@dataclass
class EngineConfig(Message):
    model_path: str
    max_batch_size: int
    threads: int
    heartbeat: float = 1.0  # seconds
    memory_share: float = 1.0  # of the free memory, where several workers share it
    backend_class: str | None = None
    adapter_path: str | None = None  # a PEFT checkpoint, of which `model_path` holds the base
    swarm: SwarmConfig | None = None
    handling: HandlerConfig | None = None
    chat_template: str | None = None
    deepspeed: bool = False
    rank: int = 0
    ranks: int = 1
    host: str = "127.0.0.1"  # this process's address, as the other ranks reach it
    rendezvous: Rendezvous | None = None
    rank_timeout: float = 600  # a last resort: the front end's own timers end a stalled group first
    device: str = "cpu"
    split_over: list[str] = field(default_factory=list)  # further devices, which take some of the layers
    dtype: str = "auto"
    int8: bool = False
    draft_path: str | None = None
    speculative_length: int | None = None
    lora: bool = False
    max_cpu_loras: int | None = None  # the most adapters in memory
    cuda_graphs: bool = True
    runner: str = "auto"
    trust_remote_code: bool = False
    max_length: int | None = None
    prefill_tokens: int | None = None
    cache_tokens: int | None = None
    gpu_memory_utilization: float = 0.9
    prefix_caching: bool = True
    extra: dict[str, Any] = field(default_factory=dict)  # every `option.` key, for a back end of the user's own
    chat_template_content_format: str | None = None
    int4: bool = False
    int8_cache: bool = False
    draft_int4: bool = False  # Without a `draft_path`, the draft model is a copy of this one.
    trims_windows: bool = True  # Layers with a sliding window keep only that. A draft model's keep all.
    max_images: int = 1  # With none, the vision tower is not loaded.
    mm_processor_kwargs: dict[str, Any] = field(default_factory=dict)
    packed_cache: CacheDirectory | None = None
    prefix_cache: CacheDirectory | None = None
    free_memory: int | None = None  # what the memory budget has left for the cache, in bytes
    min_cache_tokens: int = 0  # what the budget has counted on, which the cache gets whatever its share

    @property
    def runs_only_our_code(self) -> bool:
        """And on a CPU."""
        return self.device == "cpu" and not (
            self.handling or self.backend_class or self.trust_remote_code or self.swarm
        )

    most_adapters = property(lambda self: self.max_cpu_loras)  # its released name, which users' back ends may read
