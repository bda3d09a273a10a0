"""A chat's reply as a client would put it together, for a text that the model is taken to have written."""

import json
import re
from typing import NamedTuple

from rollserve.api.openai.parsing import parse_chat
from rollserve_engine.protocol.generate import GeneratedToken, Tokenized
from rollserve_engine.schemas.openai.renderers import ResponseMetadata


class Reply(NamedTuple):
    reasoning: str
    content: str
    calls: list[tuple[str, str]]
    reason: str


def deltas(parsers, body, pieces, opened=False, reason="eos_token"):
    """The reply's choice, or each of its chunks' choices."""
    body = {"messages": [{"role": "user", "content": "x"}], **body}
    renderer = parse_chat(body, ResponseMetadata("id", 0, "m"), 0, parsers, json_lines=True)
    events = [
        GeneratedToken(1, 0, piece, 0.0, finish_reason=reason if at == len(pieces) else None)
        for at, piece in enumerate(pieces, 1)
    ]
    sent = "".join(renderer.feed(0, event) for event in [Tokenized(1, [[0]], [None], opened), *events]) + renderer.end()
    return [json.loads(line)["choices"][0] for line in sent.encode().decode().split("\n") if line]


def is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def collect(parsers, body, pieces, opened=False, reason="eos_token", unfinished=None):
    """The calls that a stream began and did not finish are left out, and added to the list `unfinished`."""
    choices, stream = deltas(parsers, body, pieces, opened, reason), body.get("stream")
    parts, calls, ids = [choice["delta" if stream else "message"] for choice in choices], [], set()
    for call in (call for part in parts for call in part.get("tool_calls", ())):
        if "id" in call:
            assert re.fullmatch("[a-z0-9]{9}" if "mistral" in parsers.tool_call_parser else "call_.+", call["id"])
            ids.add(call["id"])
            calls.append((call["function"]["name"], ""))
        assert call.get("index") == (len(calls) - 1 if stream else None)
        calls[-1] = calls[-1][0], calls[-1][1] + call["function"]["arguments"]
    assert len(ids) == len(calls)
    if stream:
        (unfinished if unfinished is not None else []).extend(call for call in calls if not is_json(call[1]))
        calls = [call for call in calls if is_json(call[1])]
    texts = ["".join(part.get(key) or "" for part in parts) for key in ("reasoning_content", "content")]
    return Reply(*texts, calls, choices[-1]["finish_reason"])
