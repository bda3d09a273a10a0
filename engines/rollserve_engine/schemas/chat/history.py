"""Rewrites a conversation's tools, calls and results for chat templates that cannot take them as they are."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

Json = dict[str, Any]

# It names no tag for results, since small models then write that tag themselves.
_OFFER = """You have these tools:
<tools>
{tools}
</tools>

To use tools, reply with a list of calls in this form:
<tool_call>[{{"name": "tool_name", "arguments": {{"parameter_name": "value"}}}}]</tool_call>
Use a tool only when the request needs it. Otherwise, and once you have a tool's result, answer in plain text."""


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def with_tools_described(messages: list[Json], tools: list[Json], *, has_system_role: bool) -> list[Json]:
    offer, (first, *rest) = _OFFER.format(tools="\n".join(map(_dumps, tools))), messages
    if first["role"] == "system":
        return [first | {"content": _joined(first["content"], offer)}, *rest]
    if has_system_role:
        return [{"role": "system", "content": offer}, *messages]
    return [first | {"content": _joined(offer, first["content"])}, *rest]


def with_calls_as_text(messages: list[Json]) -> list[Json]:
    """In the form that `with_tools_described` asks for. Results become one user's message, so roles still alternate."""
    rewritten: list[Json] = []
    after_result = False
    for message in messages:
        role, text = message["role"], message["content"]
        if role == "tool":
            text = f"The tool returned: {text}"
        if calls := message.get("tool_calls"):
            text = _joined(text, f"<tool_call>{_dumps([call['function'] for call in calls])}</tool_call>")
        if after_result and role in ("tool", "user"):
            rewritten[-1]["content"] += f"\n{text}"
        elif role == "tool":
            rewritten.append({"role": "user", "content": text})
        else:
            rewritten.append({key: value for key, value in message.items() if key != "tool_calls"} | {"content": text})
        after_result = role == "tool"
    return rewritten


def with_one_call_a_turn(messages: list[Json]) -> Iterator[Json]:
    """Each call is followed by its own result, since such templates pair them by their order."""
    index = 0
    while index < len(messages):
        message, index = messages[index], index + 1
        if len(calls := message.get("tool_calls") or ()) < 2:
            yield message
            continue
        results = []
        while index < len(messages) and messages[index]["role"] == "tool":
            results.append(messages[index])
            index += 1
        for call in calls:
            yield message | {"tool_calls": [call]}
            message = {"role": "assistant", "content": ""}
            if result := next((one for one in results if one.get("tool_call_id") in (call.get("id"), None)), None):
                results.remove(result)
                yield result
        yield from results


def with_thinking(message: Json) -> Json:
    """Some templates call it `thinking`. gpt-oss's refuses that beside both a text and a call."""
    if "reasoning_content" not in message or (message["content"] and "tool_calls" in message):
        return message
    return message | {"thinking": message["reasoning_content"]}


def with_arguments_as(kind: type, message: Json) -> Json:
    """A call's arguments are an object, or text if they are no valid one. Some templates take just one kind."""

    def convert(call: Json) -> Json:
        arguments = call["function"]["arguments"]
        if not isinstance(arguments, kind):
            arguments = _dumps(arguments) if kind is str else {}
        return call | {"function": call["function"] | {"arguments": arguments}}

    return message | {"tool_calls": list(map(convert, message["tool_calls"]))} if "tool_calls" in message else message


def with_short_ids(message: Json) -> Json:
    """Mistral's templates want nine letters and digits, and a conversation may have begun with another model."""

    def short(id: object) -> str:
        return hashlib.sha256(ascii(id).encode()).hexdigest()[:9]

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id"))}
    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call.get("id"))} for call in message["tool_calls"]]}
    return message


def with_description(tool: Json) -> Json:
    """It is optional in the API, and gpt-oss's template fails without it."""
    return tool | {"function": tool["function"] | {"description": tool["function"].get("description") or ""}}
