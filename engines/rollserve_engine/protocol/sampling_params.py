"""How one text is to be generated."""

from dataclasses import dataclass, field

from .base import Message

TRUNCATE_TO_FIT = -1  # as `truncate`: keep as much as the context has room for


@dataclass
class TokenBias(Message):
    token_id: int
    bias: float


@dataclass
class LoraRequest(Message):
    """One registration of a LoRA adapter. Its id is never used again, so it stands for these very weights."""

    id: int
    name: str
    folders: list[str]  # the first that exists on the worker's machine is read
    digest: str  # of its files


@dataclass
class Tool(Message):
    name: str
    schema: str  # JSON: of its arguments
    text_parameters: list[str] = field(default_factory=list)  # These two are for formats that do not quote strings.
    nullable_parameters: list[str] = field(default_factory=list)


@dataclass
class ToolCalls(Message):
    tools: list[Tool]
    parser: str | None  # names the model's format for tool calls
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
class SamplingParams(Message):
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
    markers: list[str] = field(default_factory=list)  # special tokens that are never skipped, such as <think>
    constraint: Constraint | None = None
    thinks: bool = False  # the text may begin with reasoning, which the constraint does not apply to
    truncate: int | None = None
    adapter: LoraRequest | None = None
    must_fit: bool = False  # refuse, instead of stopping early, when the context has no room for max_new_tokens
    alternatives: int | None = None  # top_logprobs: how many likeliest tokens to report at each position
    score_prompt: bool = False  # report the log-probabilities of the prompt's tokens too
    no_repeat_ngram_size: int | None = None
    max_tokens_given: bool = True  # If not, `max_new_tokens` is an API's default, and a model's own comes before it.
    min_tokens_given: bool = True
    max_tokens_limit: int | None = None  # `option.max_output_len`, which bounds a model's own default too
    add_special_tokens: bool | None = None  # None: to a text, but not to a chat
    cache_salt: str = ""  # The prefix cache is shared only among requests with the same one.
    reasoning_parser: str | None = None  # with `thinks`. None: the reasoning is in <think> tags
    bad_sequences: list[str] = field(default_factory=list)  # strings that the generated text never holds
