"""`Invoke` jobs, which carry a request's headers and bytes to a handler, and their replies."""

from dataclasses import dataclass

from .base import Message
from .sampling_params import ToolCalls


@dataclass
class Part(Message):
    key: str | None
    data: bytes


@dataclass
class ReplyFormat(Message):
    """How the worker renders OpenAI's reply, for an output formatter that takes one."""

    is_chat: bool = False
    streams: bool = False
    events: bool = False  # the client reads server-sent events
    include_usage: bool = False
    model: str = "lmi"
    tool_calls: ToolCalls | None = None
    thinks: bool = False
    reasoning_parser: str | None = None
    include_reasoning: bool = True
    thinking: bool = False  # as in `Tokenized`; the worker sets it
    system_fingerprint: str | None = None


@dataclass
class Call(Message):
    """A request for a handler, as it came."""

    id: int
    properties: dict[str, str]
    parts: list[Part]
    strict: bool = False  # its route has one schema, which the reply is to keep
    reply_format: ReplyFormat | None = None  # set when it is a job's origin


@dataclass
class Invoke(Message):
    """One call of a handler, for a request or a batch. Each ends in a whole `Reply`, `Delegated` or `ReplyEnd`."""

    calls: list[Call]


STREAM_WINDOW = 1 << 20  # bytes that a handler's stream may run ahead of its client


@dataclass
class Consumed(Message):
    """The client has taken this many more bytes of a handler's stream."""

    id: int
    size: int


@dataclass
class Reply(Message):
    """A handler's answer. Without a body, `ReplyChunk`s follow and then `ReplyEnd`."""

    id: int
    status: int
    headers: dict[str, str]
    body: bytes | None
    error: str | None = None  # for the log, and for APIs with their own shape of error
    bad_request: bool = False
    prompt_tokens: int | None = None


@dataclass
class ReplyChunk(Message):
    """With no data, it is only a heartbeat."""

    id: int
    data: bytes


@dataclass
class Yielding(Message):
    """This call is a long one, and lets others run between its forwards. Its worker may be sent more."""

    id: int


@dataclass
class ReplyEnd(Message):
    id: int
    error: str | None = None
    status: int = 424


@dataclass
class Delegated(Message):
    """The handler leaves the request to the engine, with this body."""

    id: int
    body: bytes
    headers: dict[str, str]  # for the reply
    origin: Call | None  # as `Generate` takes it
    reformatted: bool = False  # an input formatter made the body
    formats_openai: bool = False  # the output formatter takes OpenAI's reply, not tokens
