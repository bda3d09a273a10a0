"""How model families write their tool calls and their reasoning. The parsers' names are vLLM's."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ToolCallFormat:
    """A call is `{"name": ..., "arguments": {...}}`, or has another key for the arguments."""

    opener: str = ""
    closer: str = ""  # With one, each call has its own pair of markers. Without, one opener precedes them all.
    separator: str = "; "
    padding: str = ""  # inside the markers
    arguments_key: str = "arguments"
    listed: bool = False  # The calls are a JSON array.
    bare: bool = False  # The opener may be left out, so a text that begins with a brace is read as a call.
    short_ids: bool = False  # The template accepts only ids of nine letters and digits.

    @property
    def markers(self) -> list[str]:
        return [marker for marker in (self.opener, self.closer) if marker]


PLAIN_CALLS = ToolCallFormat(bare=True)  # for a forced call, where the model's own style is not known
LLAMA_CALLS = ToolCallFormat("<|python_tag|>", arguments_key="parameters", bare=True)
TOOL_CALL_FORMATS = {
    "hermes": ToolCallFormat("<tool_call>", "</tool_call>", separator="\n", padding="\n"),
    "llama3_json": LLAMA_CALLS,
    "llama4_json": LLAMA_CALLS,
    "mistral": ToolCallFormat("[TOOL_CALLS]", separator=", ", padding=" ", listed=True, short_ids=True),
}

REASONING_PARSERS = ("deepseek_r1", "qwen3")
THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class ParserSettings:
    """The model's settings for tool calls and reasoning."""

    tool_call_parser: str | None = None
    auto_tool_choice: bool = True
    reasoning_parser: str | None = None

    @property
    def thinks(self) -> bool:
        return self.reasoning_parser in REASONING_PARSERS


def tool_call_format(tool_call_parser: str | None) -> ToolCallFormat:
    return TOOL_CALL_FORMATS.get(tool_call_parser or "", PLAIN_CALLS)
