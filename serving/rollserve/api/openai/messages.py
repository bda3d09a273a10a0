"""Reads a chat's messages into the form that transformers gives to chat templates.

Whatever a client library may send back as history is accepted: a refusal would end the conversation for good.
"""

import json
from contextlib import suppress

from rollserve_engine.protocol.generate import PromptImage
from rollserve_engine.schemas.chat.images import MARK, image_at
from rollserve_engine.schemas.chat.request import MAX_MESSAGES, MAX_TOOLS
from rollserve_engine.schemas.fields import Fields, checked_text, show
from rollserve_engine.schemas.rendering import Document
from rollserve_engine.schemas.request import InvalidRequest, check_characters

from ...errors import InvalidInput
from ...http.bounded_json import bounded_loads

# Templates know neither OpenAI's newer name for `system` nor its older one for `tool`.
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
ROLES |= {"tool": "tool", "function": "tool"}
# For each type of part, the key of its text.
TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
IMAGE_PARTS, DETAILS = ("image_url", "input_image"), ("auto", "low", "high", "original")
THINKING_PARTS = {"thinking": "thinking", "reasoning": "reasoning"}


def read_messages(body: Fields) -> tuple[list[Document], list[PromptImage]]:
    images: list[PromptImage] = []
    values = body.find("messages")[1]
    if not isinstance(values, list) or not 0 < len(values) <= MAX_MESSAGES:
        example = '[{"role": "user", "content": "Hello"}]'
        raise InvalidRequest(f"`messages` must be a list of 1 to {MAX_MESSAGES}, such as {example}", "messages")
    messages, characters, function_call_id = [], 0, _call_id(0)
    for index, value in enumerate(values):
        name = f"messages[{index}]"
        fields = Fields(f"`{name}`", value)
        message = _read_message(name, fields, images)
        if (call := fields.find("function_call")[1]) and "tool_calls" not in message:
            function_call_id = _call_id(index)
            message["tool_calls"] = [_read_call(f"{name}.function_call", {"id": function_call_id, "function": call})]
        if value["role"] == "function":
            message.setdefault("tool_call_id", function_call_id)
        # As it grows, since serializing a huge chat in one call would hold the interpreter lock.
        check_characters("messages", characters := characters + len(json.dumps(message, ensure_ascii=False)))
        messages.append(message)
    return messages, images


def _call_id(index: int) -> str:
    """The older `function_call` has no id, and Mistral's templates want one of nine letters and digits."""
    return f"call{index:05d}"


def _read_message(name: str, fields: Fields, images: list[PromptImage]) -> Document:
    role = fields.find("role")[1]
    if not isinstance(role, str) or role not in ROLES:
        raise InvalidRequest(f"`{name}.role` must be one of {', '.join(ROLES)}, not {show(role)}", "messages")
    role, content = ROLES[role], fields.find("content")[1]
    if content is None and role in ("system", "user"):
        raise InvalidRequest(f"`{name}` has no `content`", "messages")
    text, thinking = _read_content(f"{name}.content", content, images, may_think=role == "assistant")
    text = text or _text(f"{name}.refusal", fields.find("refusal")[1])
    text = text or _text(f"{name}.audio.transcript", fields.nested("audio").find("transcript")[1])
    reasoning = fields.find("reasoning_content", "reasoning")[1]
    extras = {
        "name": fields.find("name")[1],
        "tool_call_id": fields.find("tool_call_id")[1],
        "reasoning_content": reasoning if reasoning and isinstance(reasoning, str) else thinking,
        "tool_calls": _read_calls(f"{name}.tool_calls", fields.find("tool_calls")[1] or []),
    }
    return {"role": role, "content": text} | {key: value for key, value in extras.items() if value}


def _text(name: str, value: object) -> str:
    return "" if value in ("", None) else checked_text(name, value)


def _read_content(name: str, content: object, images: list[PromptImage], *, may_think: bool) -> tuple[str, str]:
    """The text and the thinking. Parts are joined, since many templates read only the first."""
    if not isinstance(content, list):
        return _text(name, content), ""
    runs: list[list[str]] = [[]]  # of the texts between images
    thoughts = []
    for index, value in enumerate(content):
        part = Fields(f"`{name}[{index}]`", {"type": "text", "text": value} if isinstance(value, str) else value)
        kind = part.text("type")
        if kind in TEXT_PARTS:
            runs[-1].append(_text(name, part.find(TEXT_PARTS[kind])[1]))
        elif kind in IMAGE_PARTS:
            images.append(_read_image(f"{name}[{index}]", part))
            runs.append([])
        elif kind in THINKING_PARTS and may_think:
            thoughts.append(_text(name, part.find(THINKING_PARTS[kind], "text")[1]))
        else:
            raise InvalidRequest(
                f"`{name}` has a part of type {show(kind)}; only text and image_url are supported", name
            )
    return MARK.join(map("\n".join, runs)), "\n".join(thoughts)


def _read_image(name: str, part: Fields) -> PromptImage:
    """Some clients give the URL in place of the object that holds it."""
    given = part.find("image_url")[1]
    image = Fields(f"`{name}.image_url`", given if isinstance(given, dict) else {"url": given})
    url, detail = image.find("url")[1], image.find("detail")[1] or part.find("detail")[1] or "auto"
    if not isinstance(url, str):
        raise InvalidRequest(f"`{name}.image_url.url` must be text, not {show(url)}", name)
    if detail not in DETAILS:
        raise InvalidRequest(f"`{name}.image_url.detail` must be one of {', '.join(DETAILS)}, not {show(detail)}", name)
    return image_at(name, url, low_detail=detail == "low")


def _read_calls(name: str, calls: object) -> list[Document]:
    if not isinstance(calls, list) or len(calls) > MAX_TOOLS:
        raise InvalidRequest(f"`{name}` must be a list of at most {MAX_TOOLS}, not {show(calls)}", "messages")
    return [_read_call(f"{name}[{index}]", call) for index, call in enumerate(calls)]


def _read_call(name: str, value: object) -> Document:
    """A model wrote it, so its name and arguments may be anything."""
    call = Fields(f"`{name}`", value)
    kind, described = call.find("function", "custom")
    function = Fields(f"`{name}.{kind}`", described)
    arguments = function.find("arguments", "parameters")[1]  # The second is huggingface_hub's word.
    if kind == "custom":
        arguments = {"input": function.find("input")[1]}
    read = {"name": _text(f"{name}.{kind}.name", function.find("name")[1]), "arguments": _read_arguments(arguments)}
    id = call.find("id")[1]
    return ({} if id is None else {"id": id}) | {"type": "function", "function": read}


def _read_arguments(value: object) -> Document | str:
    """OpenAI's arguments are JSON in a string, and templates want the object. What is no object stays text."""
    if value in (None, "", "null") or isinstance(value, dict):
        return value if isinstance(value, dict) else {}
    if not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    with suppress(InvalidInput, UnicodeEncodeError):
        if isinstance(parsed := bounded_loads(value), dict):
            json.dumps(parsed, ensure_ascii=False).encode()  # It may have escaped half of a surrogate pair.
            return parsed
    return value
