"""Gives a chat template its messages in the form that it reads, and checks that they reach the prompt.

Jinja renders whatever it cannot find as nothing, so a template that is given the wrong form seldom fails. What a
template reads is therefore found out by rendering: a text is read if changing it changes the prompt.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache

from ..protocol.generate import ChatPrompt
from ..schemas.chat import history, images
from ..schemas.chat.history import Json
from .tokenizer import Tokenizer

STRING, PARTS = "string", "openai"  # the values of option.chat_template_content_format
MARKER = "qZ7probe7Zq"
DISTINCT_LENGTH = 64  # A text this long is not in a prompt by chance.
PROBE_TOOL: Json = {
    "type": "function",
    "function": {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}}},
}
PROBE_CALL = {"id": "call00000", "type": "function", "function": {"name": "f", "arguments": {}}}
# For each role, a conversation's messages before and after one of that role.
_USER = {"role": "user", "content": "u"}
PROBES: dict[str, tuple[list[Json], list[Json]]] = {
    "user": ([], []),
    "system": ([], [_USER]),
    "assistant": ([_USER], [_USER]),
    "tool": ([_USER, {"role": "assistant", "content": "", "tool_calls": [PROBE_CALL]}], []),
}
OTHER_TEMPLATE = "give it another with option.chat_template"


class TemplateError(Exception):
    pass


def _in_form(message: Json, form: str | None) -> Json:
    if images.MARK in message["content"]:
        return message | {"content": images.as_parts(message["content"])}
    return message | {"content": [{"type": "text", "text": message["content"]}]} if form == PARTS else message


@lru_cache(maxsize=64)
def _content_format(tokenizer: Tokenizer, role: str, with_tools: bool) -> str | None:
    """The form in which the template shows this role's text, if any. A tokenizer may have a template just for tools."""
    usual = STRING if role == "user" else _content_format(tokenizer, "user", with_tools)
    before, after = ([_in_form(message, usual) for message in messages] for messages in PROBES[role])
    message = {"role": role, "content": MARKER} | ({"tool_call_id": PROBE_CALL["id"]} if role == "tool" else {})
    options = {"tools": [PROBE_TOOL]} if with_tools else {}
    for form in (STRING, PARTS):
        for rest in (after, []):
            with suppress(Exception):
                if MARKER in tokenizer.apply_chat_template([*before, _in_form(message, form), *rest], **options):
                    return form
    return None


def _render(tokenizer: Tokenizer, messages: list[Json], options: Json) -> str:
    with_tools = "tools" in options
    usual = _content_format(tokenizer, "user", with_tools)
    forms = {
        role: tokenizer.content_format or _content_format(tokenizer, role, with_tools) or usual
        for role in {message["role"] for message in messages}
    }
    return tokenizer.apply_chat_template([_in_form(one, forms[one["role"]]) for one in messages], **options)


def _call_forms(messages: list[Json]) -> Iterator[list[Json]]:
    yield messages
    if any("tool_calls" in message for message in messages):
        for kind in (dict, str):
            yield (converted := [history.with_arguments_as(kind, message) for message in messages])
            yield list(map(history.with_short_ids, converted))


def _forms(messages: list[Json], options: Json) -> Iterator[tuple[list[Json], Json]]:
    """The conversation as it is, and then with its calls and tools as stricter templates want them."""
    yield from ((form, options) for form in _call_forms(messages))
    if "tools" in options:
        described = options | {"tools": list(map(history.with_description, options["tools"]))}
        yield from ((form, described) for form in _call_forms(messages))


def _render_any_form(tokenizer: Tokenizer, messages: list[Json], options: Json) -> tuple[str, list[Json], Json]:
    errors = []
    for form in _forms(messages, options):
        try:
            return _render(tokenizer, *form), *form
        except Exception as error:  # Templates raise to say what is wrong with a conversation.
            errors.append(error)
    raise TemplateError(f"the chat template cannot render these messages: {errors[0]}") from errors[0]


def _shows_marker(tokenizer: Tokenizer, messages: list[Json], options: Json) -> bool:
    with suppress(TemplateError):
        return MARKER in _render_any_form(tokenizer, messages, options)[0]
    return False


@lru_cache(maxsize=64)
def _shows_tools(tokenizer: Tokenizer) -> bool:
    function = PROBE_TOOL["function"] | {"name": MARKER, "description": MARKER}
    return _shows_marker(tokenizer, [_USER], {"tools": [PROBE_TOOL | {"function": function}]})


@lru_cache(maxsize=64)
def _shows_calls(tokenizer: Tokenizer, count: int, with_tools: bool) -> bool:
    """Whether the template shows the last of so many calls in one turn."""
    marked = {"id": "call00001", "type": "function", "function": {"name": MARKER, "arguments": {MARKER: MARKER}}}
    calls: list[Json] = [*[PROBE_CALL] * (count - 1), marked]
    results = [{"role": "tool", "content": "t", "tool_call_id": call["id"]} for call in calls]
    messages: list[Json] = [_USER, {"role": "assistant", "content": "", "tool_calls": calls}, *results]
    return _shows_marker(tokenizer, messages, {"tools": [PROBE_TOOL]} if with_tools else {})


def _fit_tools(tokenizer: Tokenizer, prompt: ChatPrompt) -> tuple[list[Json], Json]:
    """The messages and the template's other arguments, with what it cannot show of tools and calls rewritten."""
    options = json.loads(prompt.document)
    messages = list(map(history.with_thinking, options.pop("messages")))
    if prompt.may_describe_tools and not _shows_tools(tokenizer):
        messages, has_system_role = history.with_calls_as_text(messages), _content_format(tokenizer, "system", False)
        messages = history.with_tools_described(messages, options.pop("tools"), has_system_role=bool(has_system_role))
    elif most := max((len(message.get("tool_calls") or ()) for message in messages), default=0):
        if not _shows_calls(tokenizer, 1, "tools" in options):
            messages = history.with_calls_as_text(messages)
        elif most > 1 and not _shows_calls(tokenizer, 2, "tools" in options):
            messages = list(history.with_one_call_a_turn(messages))
    return messages, options


class RenderedChat:
    def __init__(self, prompt: ChatPrompt, tokenizer: Tokenizer) -> None:
        if not tokenizer.has_chat_template:
            raise TemplateError(
                "this model has no chat template: give it one with option.chat_template, or send plain text"
            )
        self._tokenizer = tokenizer
        self.text, self._messages, self._options = _render_any_form(tokenizer, *_fit_tools(tokenizer, prompt))

    def _is_unchanged_by(self, messages: list[Json], options: Json) -> bool:
        with suppress(Exception):  # A template that fails on the change has noticed it.
            return _render(self._tokenizer, messages, options) == self.text
        return False

    def check(self, required: Sequence[str]) -> None:
        """Raises if the template left out a text, the tools, or one of the `required` variables."""
        self._check_texts()
        if "tools" in self._options and self._ignores("tools"):
            raise TemplateError(
                "this model's chat template ignores `tools`, so the model would not hear of them: "
                "unset option.tool_call_parser, or give it one that describes them with option.chat_template"
            )
        for name in filter(self._ignores, required):
            raise TemplateError(f"this model's chat template ignores `{name}`: leave that out, or {OTHER_TEMPLATE}")

    def _ignores(self, name: str) -> bool:
        options = {key: value for key, value in self._options.items() if key != name}
        if name == "reasoning_effort":  # The effort that was asked for may be the template's default.
            off = self._options[name] == "none"
            options |= {name: "high" if off else "none", "enable_thinking": off}
        return self._is_unchanged_by(self._messages, options)

    def _check_texts(self) -> None:
        """A template may choose to drop earlier turns, but not the last message, nor all messages of a role."""
        messages, forced = self._messages, self._tokenizer.content_format
        last = {one["role"]: index for index, one in enumerate(messages) if one["content"] and "tool_calls" not in one}
        for role, index in last.items():
            text = messages[index]["content"].strip()
            probed = _content_format(self._tokenizer, role, "tools" in self._options)
            shows_role = probed and forced in (None, probed)
            if (shows_role and index < len(messages) - 1) or (len(text) >= DISTINCT_LENGTH and text in self.text):
                continue
            changed = [*messages[:index], messages[index] | {"content": MARKER}, *messages[index + 1 :]]
            if text != MARKER and self._is_unchanged_by(changed, self._options):
                wrong_form = probed and not shows_role
                fix = f"option.chat_template_content_format is {forced}" if wrong_form else OTHER_TEMPLATE
                raise TemplateError(
                    f"this model's chat template leaves the text of `messages[{index}]`, a {role} message, "
                    f"out of the prompt; {fix}"
                )
