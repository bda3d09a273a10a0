"""Gives a chat template its messages in the form that it reads, and checks that they reach the prompt.

Jinja renders whatever it cannot find as nothing, so a template that is given the wrong form seldom fails. What a
template reads is therefore found out by rendering: a text is read if changing it changes the prompt.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from .tokenizer import Tokenizer

Json = dict[str, Any]

STRING, PARTS = "string", "openai"  # the values of option.chat_template_content_format
MARKER = "qZ7probe7Zq"
DISTINCT_LENGTH = 64  # A text this long is not in a prompt by chance.
PROBE_TOOL = {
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


def _with_arguments_as(kind: type, message: Json) -> Json:
    def convert(call: Json) -> Json:
        arguments = call["function"]["arguments"]
        if not isinstance(arguments, kind):
            arguments = json.dumps(arguments, ensure_ascii=False) if kind is str else {}
        return call | {"function": call["function"] | {"arguments": arguments}}

    return message | {"tool_calls": list(map(convert, message["tool_calls"]))} if "tool_calls" in message else message


def _argument_forms(messages: list[Json]) -> Iterator[list[Json]]:
    """A call's arguments are an object, or text if they are no valid one. Some templates take just one kind."""
    yield messages
    if any("tool_calls" in message for message in messages):
        for kind in (dict, str):
            yield [_with_arguments_as(kind, message) for message in messages]


class RenderedChat:
    def __init__(self, document: str, tokenizer: Tokenizer) -> None:
        """`document` is a `ChatPrompt`'s."""
        if not tokenizer.has_chat_template:
            raise TemplateError(
                "this model has no chat template: give it one with option.chat_template, or send plain text"
            )
        self._tokenizer, self._options = tokenizer, json.loads(document)
        errors = []
        for messages in _argument_forms(self._options.pop("messages")):
            try:
                self.text, self._messages = self._render(messages, self._options), messages
                return
            except Exception as error:  # Templates raise to say what is wrong with a conversation.
                errors.append(error)
        raise TemplateError(f"the chat template cannot render these messages: {errors[0]}") from errors[0]

    def _probed_format(self, role: str) -> str | None:
        return _content_format(self._tokenizer, role, "tools" in self._options)

    def _render(self, messages: list[Json], options: Json) -> str:
        forms = {
            role: self._tokenizer.content_format or self._probed_format(role) or self._probed_format("user")
            for role in {message["role"] for message in messages}
        }
        return self._tokenizer.apply_chat_template([_in_form(one, forms[one["role"]]) for one in messages], **options)

    def _is_unchanged_by(self, messages: list[Json], options: Json) -> bool:
        with suppress(Exception):  # A template that fails on the change has noticed it.
            return self._render(messages, options) == self.text
        return False

    def check(self, required: Sequence[str]) -> None:
        """Raises if the template left out a text, the tools, or one of the `required` variables."""
        self._check_texts()
        if "tools" in self._options and self._ignores("tools"):
            raise TemplateError(
                "this model's chat template ignores `tools`, so the model would not hear of them: "
                "give it one that describes them with option.chat_template, or use `response_format`"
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
            text, probed = messages[index]["content"].strip(), self._probed_format(role)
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
