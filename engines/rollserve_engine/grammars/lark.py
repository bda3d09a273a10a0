"""Writes a constraint in llguidance's dialect of Lark."""

import json
import re

from llguidance import regex_to_lark

from ..protocol.sampling_params import Constraint, Tool, ToolCalls
from ..schemas.chat import formats
from ..schemas.chat.formats import HARMONY, ReasoningFormat, Syntax, Thinking, ToolCallFormat, tool_call_format
from .matcher import Vocabulary

# Every way of cutting the text into tokens is allowed, so the model keeps to the one that it knows.
HEADER = '%llguidance {"no_forcing": true}'
# One line, with at most one space in a row: given free whitespace, a small model writes nothing else.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
ANY_TEXT = "/(?s:.*)/"


def write_grammar(
    constraint: Constraint, style: ReasoningFormat | None, thinking: Thinking, vocabulary: Vocabulary | None
) -> str:
    """Without a vocabulary, every marker is plain text."""
    grammar = Grammar(vocabulary.markers if vocabulary else {})
    parts = [_literal(" ")] if vocabulary and vocabulary.drops_first_space else []
    if style is HARMONY:
        parts.append(grammar.channels(constraint, in_message=thinking is Thinking.CLOSED))
    else:
        if style and thinking is not Thinking.CLOSED:
            thought = f"{grammar.text_through(style.closer)} /\\n{{1,2}}/?"
            parts.append(thought if thinking is Thinking.OPEN else f"({grammar.opening(style.opener)} {thought})?")
        parts.append(grammar.answer(constraint))
    return "\n".join([HEADER, f"start: {' '.join(parts)}", *grammar.rules])


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _quoted(text: str) -> str:
    return _literal(_literal(text))


def _optional_whitespace(text: str) -> str:
    """Its whitespace may be left out."""
    return " ".join(_literal(part) + "?" * part.isspace() for part in re.findall(r"\s|\S+", text))


class Grammar:
    """Each method gives an expression, and adds the rules that it needs."""

    def __init__(self, special_markers: dict[str, int]) -> None:
        self.rules: list[str] = []
        self._special = special_markers

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule{len(self.rules)}"
        self.rules.append(f"{name}{options}: {body}")
        return name

    def _or_token(self, as_text: str, marker: str, before: str = "") -> str:
        """A model may write a marker as plain text instead of its token; the reply's parser cannot tell them apart."""
        return f"({as_text} | {before} <[{self._special[marker]}]>)" if marker in self._special else as_text

    def marker(self, marker: str) -> str:
        return self._or_token(_literal(marker), marker)

    def opening(self, marker: str) -> str:
        """A marker that is matched in preference to free text with the same beginning."""
        return self._or_token(self._rule(_literal(marker), "[lazy]"), marker)

    def text_through(self, marker: str) -> str:
        return self._or_token(self._rule(f"{ANY_TEXT} {_literal(marker)}", "[lazy]"), marker, f"{ANY_TEXT}?")

    def json(self, schema: str) -> str:
        document = json.loads(schema) | {"x-guidance": LAYOUT}
        document.pop("$schema", None)  # llguidance would pass over the keywords of later drafts.
        return self._rule(f"%json {json.dumps(document)}")

    def answer(self, constraint: Constraint) -> str:
        text, calls = self._text(constraint), constraint.calls
        if not calls:
            return text
        style = tool_call_format(calls.parser)
        body = self._rule(self._calls(calls, style))
        opener = self.marker(style.opener) + "?" * style.bare if style.opener else ""
        if not calls.optional:
            return f"{opener} {body}"
        if text:
            return f"({text} | {opener} {body})"
        if style.bare:
            return f"(/\\s*[^\\{style.first_character}\\s](?s:.*)/? | {self.opening(style.opener)}? {body})"
        return f"({ANY_TEXT}? | {self.text_through(style.opener)} {body})"

    def channels(self, constraint: Constraint, *, in_message: bool) -> str:
        """Harmony: any messages of analysis, and then the final one or a call."""
        text, calls = self._text(constraint) or f"{ANY_TEXT}?", constraint.calls
        if in_message:
            return text
        channel, message = self.marker(formats.CHANNEL), self.marker(formats.MESSAGE)
        next_message = f'{self.text_through(formats.END)} {self.marker(formats.START)} "assistant"'
        body = self._rule(f'" "? {self.marker(formats.CONSTRAIN)}? "json"? {message}')
        endings = [f'{channel} "final" {body} {text}'] if not calls or calls.optional else []
        for tool in calls.tools if calls else ():
            to = _literal(f" to=functions.{tool.name}")
            endings.append(
                f'({channel} "commentary" {to} | {to} {channel} "commentary") {body} {self.json(tool.schema)}'
            )
        return f'({channel} "analysis" {message} {next_message})* ({" | ".join(endings)})'

    def _text(self, constraint: Constraint) -> str:
        if constraint.schema:
            return self.json(constraint.schema)
        if constraint.regex:
            return f"/{regex_to_lark(constraint.regex, 'dw')}/"
        if constraint.choices:
            self.rules.append(f"CHOICE: {' | '.join(map(_literal, constraint.choices))}")
            return "CHOICE"
        return ""

    def _calls(self, calls: ToolCalls, style: ToolCallFormat) -> str:
        """All that follows the first opener."""
        call = self._rule(self._call(calls.tools, style))
        padding, separator = _optional_whitespace(style.padding), _optional_whitespace(style.separator)
        closer = self.marker(style.closer) + "?" * style.bare if style.closer else ""
        if style.listed or style.bare:
            several = f"{call} ({separator} {call})*" if calls.parallel else call
            return f'{padding} "[" {several} "]" {closer}' if style.listed else several
        call = self._rule(f"{padding} {call} {padding} {closer}")
        return f"{call} ({separator} {self.marker(style.opener)} {call})*" if calls.parallel else call

    def _call(self, tools: list[Tool], style: ToolCallFormat) -> str:
        """The arguments are JSON in every family's markers, since only there can a schema be enforced exactly."""
        if style.syntax is Syntax.GEMMA:
            return " | ".join(f"{_literal(f'call:{tool.name}')} {self.json(tool.schema)}" for tool in tools)
        if style.syntax is Syntax.MISTRAL and not style.listed:
            between = self._rule(f"({self.marker(formats.CALL_ID)} /[a-zA-Z0-9]{{9}}/)? {self.marker(formats.ARGS)}")
            return " | ".join(f"{_literal(tool.name)} {between} {self.json(tool.schema)}" for tool in tools)
        # In the same pieces as any JSON: the lexer never goes back, and an answer may begin as a call does.
        comma, colon = f"/{LAYOUT['item_separator']}/", f"/{LAYOUT['key_separator']}/"
        key = _quoted(style.arguments_key)
        each = " | ".join(f"{_quoted(tool.name)} {comma} {key} {colon} {self.json(tool.schema)}" for tool in tools)
        return f'"{{" {_quoted("name")} {colon} ({each}) "}}"'
