"""How model families write their tool calls and their reasoning. The parsers' names are vLLM's."""

from dataclasses import dataclass
from enum import Enum, auto

from ...protocol.sampling_params import SamplingParams

# The tokens of Harmony, which is gpt-oss's format for a whole turn.
START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
HARMONY_MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END)
CALL_ID, ARGS = "[CALL_ID]", "[ARGS]"  # Mistral's
GEMMA_QUOTE = '<|"|>'


class Syntax(Enum):
    JSON = auto()  # {"name": "f", "arguments": {"a": 1}}
    XML = auto()  # <function=f><parameter=a>1</parameter></function>
    PYTHON = auto()  # f(a=1)
    GEMMA = auto()  # call:f{a:1}
    MISTRAL = auto()  # f[ARGS]{"a": 1}
    HARMONY = auto()  # to=functions.f<|message|>{"a": 1}


@dataclass(frozen=True)
class ToolCallFormat:
    opener: str = ""
    closer: str = ""
    syntax: Syntax = Syntax.JSON
    separator: str = ""
    padding: str = ""  # inside the markers
    arguments_key: str = "arguments"
    listed: bool = False  # All calls are in one pair of brackets.
    bare: bool = False  # The opener may be left out of a reply that begins with a call.
    short_ids: bool = False  # The template accepts only ids of nine letters and digits.
    inner_markers: tuple[str, ...] = ()
    stop: tuple[str, ...] = ()  # It follows the calls, and not every checkpoint lists it as an end of text.

    @property
    def markers(self) -> list[str]:
        return [marker for marker in (self.opener, self.closer, *self.inner_markers) if marker]

    @property
    def first_character(self) -> str:
        """Of calls that have no opener."""
        return "[" if self.listed else "{"


PLAIN_CALLS = ToolCallFormat(separator="; ", bare=True)  # for a forced call, where the model's own style is not known
_LLAMA = ToolCallFormat("<|python_tag|>", separator="; ", arguments_key="parameters", bare=True)
_QWEN_XML = ToolCallFormat("<tool_call>", "</tool_call>", Syntax.XML, separator="\n", padding="\n")
_PYTHONIC = ToolCallFormat("<|python_start|>", "<|python_end|>", Syntax.PYTHON, ", ", listed=True, bare=True)
TOOL_CALL_FORMATS = {
    "hermes": ToolCallFormat("<tool_call>", "</tool_call>", separator="\n", padding="\n"),
    "llama3_json": _LLAMA,
    "llama4_json": _LLAMA,
    "mistral": ToolCallFormat(
        "[TOOL_CALLS]", "", Syntax.MISTRAL, ", ", " ", listed=True, short_ids=True, inner_markers=(CALL_ID, ARGS)
    ),
    "mistral_v11": ToolCallFormat("[TOOL_CALLS]", "", Syntax.MISTRAL, short_ids=True, inner_markers=(CALL_ID, ARGS)),
    "qwen3_coder": _QWEN_XML,
    "qwen3_xml": _QWEN_XML,
    "gemma4": ToolCallFormat(
        "<|tool_call>", "<tool_call|>", Syntax.GEMMA, inner_markers=(GEMMA_QUOTE,), stop=("<|tool_response>",)
    ),
    "openai": ToolCallFormat(syntax=Syntax.HARMONY),
    "pythonic": _PYTHONIC,
    "llama4_pythonic": _PYTHONIC,
    "lfm2": ToolCallFormat("<|tool_call_start|>", "<|tool_call_end|>", Syntax.PYTHON, ", ", listed=True),
}


class Thinking(Enum):
    """Where a prompt leaves the model."""

    CLOSED = auto()
    POSSIBLE = auto()
    OPEN = auto()


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str
    closer: str
    label: str = ""  # follows the opener, and is no part of the thought
    efforts: tuple[str, ...] = ()  # the values of `reasoning_effort` that it was trained on, if it reads the word

    @property
    def markers(self) -> list[str]:
        return [*HARMONY_MARKERS] if self is HARMONY else [self.opener, self.closer]

    def state_after(self, prompt_end: str) -> Thinking:
        prompt_end = prompt_end.rstrip()
        if self is HARMONY:
            return Thinking.POSSIBLE if prompt_end.endswith(f"{START}assistant") else Thinking.CLOSED
        if prompt_end.endswith(self.closer):
            return Thinking.CLOSED
        return Thinking.OPEN if prompt_end.endswith((self.opener + self.label).rstrip()) else Thinking.POSSIBLE


HARMONY = ReasoningFormat(CHANNEL, END, efforts=("low", "medium", "high"))
_THINK = ReasoningFormat("<think>", "</think>")
REASONING_FORMATS = {
    "deepseek_r1": _THINK,
    "qwen3": _THINK,
    "gemma4": ReasoningFormat("<|channel>", "<channel|>", "thought\n"),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "openai_gptoss": HARMONY,
}


def tool_call_format(tool_call_parser: str | None) -> ToolCallFormat:
    return TOOL_CALL_FORMATS.get(tool_call_parser or "", PLAIN_CALLS)


def reasoning_format(parameters: SamplingParams) -> ReasoningFormat | None:
    return REASONING_FORMATS.get(parameters.reasoning_parser or "", _THINK) if parameters.thinks else None
