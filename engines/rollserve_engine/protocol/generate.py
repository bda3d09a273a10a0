"""`Generate` jobs, and the events that answer them."""

from dataclasses import dataclass, field
from typing import Literal

from .base import Message
from .invoke import Call
from .sampling_params import SamplingParams

FinishReason = Literal["length", "eos_token", "stop_sequence"]


@dataclass
class PromptImage(Message):
    name: str  # of its field in the request
    data: bytes  # the file. `Tokenized` leaves it out, since the front end has it.
    low_detail: bool = False
    url: str = ""  # until the front end has fetched it
    # The rest is set by tokenizing.
    digest: bytes = b""
    positions: list[int] = field(default_factory=list)  # of the prompt's tokens that stand for it
    columns: int = 0  # of the grid that they form, in a model whose RoPE follows it


@dataclass
class ChatPrompt(Message):
    """A prompt that the model's chat template renders."""

    document: str  # JSON: the arguments of `apply_chat_template`
    required: list[str] = field(default_factory=list)  # the request's fields among them, which the template must read
    may_describe_tools: bool = False  # in a message, if the template does not
    images: list[PromptImage] = field(default_factory=list)  # one for each mark in the messages

    def __len__(self) -> int:
        return len(self.document)


Prompt = str | list[int] | ChatPrompt


@dataclass
class FieldNames(Message):
    """What the request's API calls the fields that an error may point to."""

    max_tokens: str = "max_new_tokens"
    truncate: str = "truncate"
    score_prompt: str = "decoder_input_details"


@dataclass
class Tokenize(Message):
    """Check a request's prompts. It takes no batch slot, so a bad request hears at once however busy the worker is."""

    id: int
    prompts: list[Prompt]
    parameters: SamplingParams
    names: FieldNames = field(default_factory=FieldNames)
    only_tokenize: bool = False  # Nothing will be generated, so a prompt need not fit in the context.
    with_pieces: bool = False  # asks for `Tokenized.pieces` and `offsets`


@dataclass
class Generate(Message):
    id: int
    prompt_ids: list[int]
    parameters: SamplingParams
    replay: list[int] = field(default_factory=list)  # tokens that an earlier worker made; they are not sent again
    origin: Call | None = None  # given when the user's output formatter is to see the tokens
    replay_logprobs: list[float] = field(default_factory=list)  # for that formatter
    images: list[PromptImage] = field(default_factory=list)
    replay_cached_tokens: int = 0  # as the first token of `replay` had it
    client: int = 0  # the same for all the jobs of one client
    priority: int = 0  # lower is sooner


@dataclass
class Cancel(Message):
    id: int


@dataclass
class Tokenized(Message):
    id: int
    prompt_ids: list[list[int]]
    prompt_texts: list[str | None]  # given only for the prompts that came as ids
    thinking: bool = False  # the prompt leaves a thought open, so the output begins as reasoning
    images: list[PromptImage] = field(default_factory=list)  # Only a chat has any, and it is its request's one prompt.
    pieces: list[str] = field(default_factory=list)  # the first prompt's tokens, as the vocabulary spells them
    offsets: list[list[int]] | None = None  # where each starts and ends, if that prompt is a text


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
    data: bytes | None = None  # what it adds to the text, if not `text`: part of a character, or nothing


@dataclass
class PromptScored(Message):
    """A chunk of the prompt was scored. After a crash the chunks come again, from the first."""

    id: int
    tokens: list[ScoredToken]
    start: int = 0  # the position of the first
    last: bool = False  # It is the job's last event, since no new token was asked for.
    cached_tokens: int = 0  # with `last`: as in `GeneratedToken`


@dataclass
class GeneratedToken(Message):
    """One generated token. With a finish reason it is the job's last event."""

    id: int
    token_id: int
    text: str  # what this token releases: part of a character, or of a possible stop string, waits for a later one
    logprob: float
    special: bool = False
    finish_reason: FinishReason | None = None
    scored: ScoredToken | None = None  # its own text and the top log-probabilities, if `alternatives` was set
    cached_tokens: int = 0  # with the first token: how many of the prompt's came from the prefix cache
    stop: str | None = None  # with the last token: the stop string that ended the text


@dataclass
class Failed(Message):
    """The job's last event."""

    id: int
    message: str
    bad_request: bool = False
    passing: bool = False  # transient: the back end is unavailable for now, and the request may be sent again
    too_long: bool = False  # a bad request, whose prompt does not fit in the context


@dataclass
class Formatted(Message):
    """What the user's output formatter made of the job's next token."""

    id: int
    text: str
