"""Chooses a model's parsers for tool calls and reasoning: those that its settings name, or else its template's."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from .formats import REASONING_FORMATS, TOOL_CALL_FORMATS

# What the source of each family's template holds. The first match counts.
_TOOL_CALL_SIGNS = {
    "openai": ("<|channel|>", "to="),
    "gemma4": ("<|tool_call>",),
    "qwen3_coder": ("<tool_call>", "<function=", "<parameter="),
    "lfm2": ("<|tool_call_start|>",),
    "mistral_v11": ("[TOOL_CALLS]", "[ARGS]"),
    "mistral": ("[TOOL_CALLS]",),
    None: ("<arg_key>",),  # GLM puts a syntax of its own inside Hermes' tags.
    "hermes": ("<tool_call>",),
    "pythonic": ("[func_name1(",),
    "llama3_json": ('"parameters": dictionary of argument name',),
}
_REASONING_SIGNS: dict[str | None, tuple[str, ...]] = {
    "openai_gptoss": ("<|channel|>", "analysis"),
    "gemma4": ("<|channel>",),
    "mistral": ("[THINK]",),
    "qwen3": ("think>",),
}
# A template that does not read `tools` is given them in a message, which asks for calls in this format.
GENERAL_PARSER = "hermes"


@dataclass(frozen=True)
class ParserSettings:
    tool_call_parser: str | None = None
    auto_tool_choice: bool = True
    reasoning_parser: str | None = None
    ignores_effort: bool = False  # The template has a place for thinking, and no way to ask for more or less of it.

    @property
    def thinks(self) -> bool:
        return self.reasoning_parser in REASONING_FORMATS


def _match(signs: Mapping[str | None, tuple[str, ...]], template: str) -> str | None:
    return next((name for name, texts in signs.items() if all(text in template for text in texts)), None)


def choose_parsers(
    given: ParserSettings, enable_reasoning: bool, template: str, variables: Collection[str]
) -> ParserSettings:
    """`template` is the source of the chat template, or empty, and `variables` are those that it reads."""
    found = _match(_TOOL_CALL_SIGNS, template) if "tools" in variables or not template else GENERAL_PARSER
    tools = given.tool_call_parser if given.tool_call_parser in TOOL_CALL_FORMATS else found
    if (tools, found) == ("mistral", "mistral_v11"):  # vLLM has one name for both.
        tools = found
    reasoning = given.reasoning_parser if given.thinks else _match(_REASONING_SIGNS, template)
    if tools == "openai" or reasoning == "openai_gptoss":  # Without its channels, such a reply cannot be read at all.
        return ParserSettings("openai", given.auto_tool_choice, "openai_gptoss")
    ignores_effort = not given.thinks and {"reasoning_effort", "enable_thinking"}.isdisjoint(variables)
    return ParserSettings(tools, given.auto_tool_choice, reasoning if enable_reasoning else None, ignores_effort)
