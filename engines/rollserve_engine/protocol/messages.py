"""The messages. They travel as JSON, so fields hold only numbers, strings, bytes, lists and other messages."""

from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["length", "eos_token", "stop_sequence"]

MESSAGE_TYPES: dict[str, type] = {}


class Message:
    def __init_subclass__(cls) -> None:
        MESSAGE_TYPES[cls.__name__] = cls


@dataclass
class TokenBias(Message):
    token_id: int
    bias: float


@dataclass
class Adapter(Message):
    """One registration of a LoRA adapter. Its id is never used again, so it stands for these very weights."""

    id: int
    name: str
    folders: list[str]  # the first that exists on the worker's machine is read
    digest: str  # of its files


@dataclass
class Tool(Message):
    name: str
    schema: str  # JSON: of its arguments


@dataclass
class ToolCalls(Message):
    tools: list[Tool]
    parser: str | None  # names the style in which they are written
    parallel: bool
    optional: bool


@dataclass
class Constraint(Message):
    """What a text must be: one of a schema, a regex and choices, or tool calls, or either if those are optional."""

    source: str  # the request's field, for errors
    schema: str | None = None  # JSON
    regex: str | None = None
    choices: list[str] = field(default_factory=list)
    calls: ToolCalls | None = None


@dataclass
class Parameters(Message):
    """How to generate. A temperature of 0 is greedy."""

    max_new_tokens: int
    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: list[TokenBias] = field(default_factory=list)
    min_tokens: int = 0
    ignore_eos: bool = False
    stop: list[str] = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)
    include_stop: bool = False
    skip_special_tokens: bool = True
    markers: list[str] = field(default_factory=list)  # spelled out even where they are special tokens
    constraint: Constraint | None = None
    thinks: bool = False  # the text may begin with thinking, which no constraint binds
    truncate: int | None = None
    adapter: Adapter | None = None
    must_fit: bool = False  # refuse, instead of stopping early, when the context has no room for max_new_tokens
    alternatives: int | None = None  # how many likeliest tokens to report at each position
    score_prompt: bool = False


# From the front end.


@dataclass
class Rendezvous(Message):
    """Where rank 0 waits for the other ranks. It tells the front end, which tells them."""

    host: str
    port: int


@dataclass
class Swarm(Message):
    """How to reach a Petals swarm. Times are in seconds."""

    initial_peers: list[str]
    dht_prefix: str | None
    connect_timeout: float
    request_timeout: float  # for one step on one server
    route_timeout: float  # for blocks that have no server


@dataclass
class Handling(Message):
    """Present when requests come to the worker as calls."""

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


@dataclass
class Load(Message):
    model_path: str
    max_batch_size: int
    threads: int
    heartbeat: float = 1.0  # seconds
    memory_share: float = 1.0  # of what is free, where several workers draw on it
    backend_class: str | None = None
    adapter_path: str | None = None  # a PEFT checkpoint, of which `model_path` holds the base
    swarm: Swarm | None = None
    handling: Handling | None = None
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
    most_adapters: int | None = None  # in memory
    cuda_graphs: bool = True
    runner: str = "auto"
    trust_remote_code: bool = False
    max_length: int | None = None
    prefill_tokens: int | None = None
    cache_tokens: int | None = None
    gpu_memory_utilization: float = 0.9
    prefix_caching: bool = True
    extra: dict[str, Any] = field(default_factory=dict)  # every `option.` key, for a back end of the user's own


@dataclass
class Chat(Message):
    """A prompt that the model's chat template spells out."""

    document: str  # JSON: the arguments of `apply_chat_template`

    def __len__(self) -> int:
        return len(self.document)


Prompt = str | list[int] | Chat


@dataclass
class Part(Message):
    key: str | None
    data: bytes


@dataclass
class Call(Message):
    """A request for a handler, as it came."""

    id: int
    properties: dict[str, str]
    parts: list[Part]
    strict: bool = False  # its route has one schema, so the user's formatters do not apply


@dataclass
class Invoke(Message):
    """One call of a handler, for a request or a batch. Each ends in a whole `Reply`, in `Delegated` or in `Ended`."""

    calls: list[Call]


STREAM_WINDOW = 1 << 20  # bytes that a handler's stream may run ahead of its client


@dataclass
class Consumed(Message):
    """The client has taken this many more bytes of a handler's stream."""

    id: int
    size: int


@dataclass
class Tokenize(Message):
    """Check a request's prompts. It takes no batch slot, so a bad request hears at once however busy the worker is."""

    id: int
    prompts: list[Prompt]
    parameters: Parameters


@dataclass
class Generate(Message):
    id: int
    prompt_ids: list[int]
    parameters: Parameters
    replay: list[int] = field(default_factory=list)  # tokens that an earlier worker made; they are not sent again
    origin: Call | None = None  # given when the user's output formatter is to see the tokens
    replay_logprobs: list[float] = field(default_factory=list)  # for that formatter


@dataclass
class Cancel(Message):
    id: int


@dataclass
class SetThreads(Message):
    """The worker's share of the cores has changed."""

    threads: int


@dataclass
class AdapterTable(Message):
    """Which adapters are worth memory. A job brings its own `Adapter`, so none depends on this."""

    registered: list[int]
    pinned: list[int]
    preloaded: list[Adapter]


# From the worker.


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


@dataclass
class LoadFailed(Message):
    message: str
    out_of_memory: bool = False


@dataclass
class SwarmServer(Message):
    """It holds the blocks from `start` up to, but not with, `end`."""

    peer: str
    start: int
    end: int
    round_trip: float | None = None  # seconds
    objection: str | None = None  # why it is not used


@dataclass
class Coverage(Message):
    """What the last survey of a Petals swarm found."""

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
    trouble: str | None = None  # why the back end cannot serve for now
    coverage: Coverage | None = None  # given only when it is news


@dataclass
class Tokenized(Message):
    id: int
    prompt_ids: list[list[int]]
    prompt_texts: list[str | None]  # given only for the prompts that came as ids
    thinking: bool = False  # the chat template has opened the model's thinking


@dataclass
class Advanced(Message):
    """The job was scheduled, or a chunk of its prompt was computed."""

    id: int


@dataclass
class Preempted(Message):
    id: int


@dataclass
class ScoredToken(Message):
    token_id: int
    text: str
    logprob: float | None  # None for a prompt's first token, which nothing predicts
    special: bool = False
    alternatives: list["ScoredToken"] = field(default_factory=list)


@dataclass
class PromptScored(Message):
    id: int
    tokens: list[ScoredToken]


@dataclass
class Token(Message):
    """One generated token. With a finish reason it is the job's last event."""

    id: int
    token_id: int
    text: str  # what this token releases: part of a character, or of a possible stop string, waits for a later one
    logprob: float
    special: bool = False
    finish_reason: FinishReason | None = None
    scored: ScoredToken | None = None  # its own spelling and its rivals, when alternatives were asked for


@dataclass
class Failed(Message):
    """The job's last event."""

    id: int
    message: str
    bad_request: bool = False
    passing: bool = False  # the back end cannot serve for now, and the request may be sent again


@dataclass
class Formatted(Message):
    """What the user's output formatter made of the job's next token."""

    id: int
    text: str


@dataclass
class Reply(Message):
    """A handler's answer. Without a body, `Piece`s follow and then `Ended`."""

    id: int
    status: int
    headers: dict[str, str]
    body: bytes | None
    error: str | None = None  # for the log, and for APIs with their own shape of error
    bad_request: bool = False


@dataclass
class Piece(Message):
    """With no data, only a sign of life."""

    id: int
    data: bytes


@dataclass
class Ended(Message):
    id: int
    error: str | None = None
    status: int = 424


@dataclass
class Delegated(Message):
    """The handler leaves the request to the rolling batcher, with this body."""

    id: int
    body: bytes
    headers: dict[str, str]  # for the reply
    origin: Call | None  # as `Generate` takes it
