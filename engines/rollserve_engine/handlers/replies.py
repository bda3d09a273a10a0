"""Turns what a handler returned into the messages for each of its requests."""

import json
import re
from collections.abc import AsyncIterable, Iterator, Sequence
from typing import Any

from ..protocol.base import Message
from ..protocol.invoke import Reply, ReplyChunk, ReplyEnd
from .djl.inputs import BATCH_PREFIX
from .djl.outputs import BatchOutput, Frame, JsonPart, LastChunk, Output, as_bytes, outputs_line
from .errors import BAD_INPUT, BatchMismatch, HandlerError
from .input_formatting import lenient_json

HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
CONTROLS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f\ud800-\udfff]")
OUR_HEADERS = {"content-length", "transfer-encoding", "connection", "keep-alive", "upgrade", "x-request-id"}


def is_stream(result: Any) -> bool:
    return isinstance(result, Iterator | AsyncIterable)


def as_output(result: Any) -> Output:
    if result is None:
        return Output(204)
    if is_stream(result):
        return Output().add_stream_content(result, None)
    if not isinstance(result, Output):
        raise HandlerError(
            f"the handler returned a {type(result).__name__}; return an Output, as in Output().add_as_json(value)"
        )
    return result


def _with_part(shared: Output, index: int, part: Any) -> Output:
    """A property with a batch prefix is for that request alone."""
    output = Output(shared.code, shared.message)
    own = {name: BATCH_PREFIX.match(str(name)) for name in shared.properties}
    output.properties = {
        name[match.end() :] if match else name: shared.properties[name]
        for name, match in own.items()
        if not match or int(match[1]) == index
    }
    output.content.add(None, part)
    return output


def split(output: Output, count: int) -> Sequence[Output]:
    """An output for each request of a call."""
    if isinstance(output, BatchOutput) and len(output.outputs) == count:
        return output.outputs
    if count == 1 or output.code >= 300:
        return [output] * count
    if output.stream_content is not None:
        raise BatchMismatch(f"the handler streamed its answer to a batch of {count}; streaming needs batch_size=1")
    matches = [BATCH_PREFIX.match(key or "") for key in output.content.keys]
    parts = {int(match[1]): part for match, part in zip(matches, output.content.values, strict=True) if match}
    if sorted(parts) != list(range(count)) or len(matches) != count:
        raise BatchMismatch(
            f"the handler gave {len(matches)} part(s) for a batch of {count} requests; add exactly one for each of "
            "inputs.get_batches(), with its batch_index, or set batch_size=1"
        )
    return [_with_part(output, index, parts[index]) for index in range(count)]


def headers_of(output: Output) -> dict[str, str]:
    headers = {str(name).lower(): str(value).strip() for name, value in output.properties.items()}
    for name, value in headers.items():
        if not HEADER_NAME.fullmatch(name) or CONTROLS.search(value):
            raise HandlerError(f"the handler set the property {name[:60]!r}, whose name or value is no HTTP header")
    return {name: value for name, value in headers.items() if name not in OUR_HEADERS}


def _part_of(output: Output) -> Any:
    found = output.content.get("data")
    return found if found is not None or output.content.is_empty() else output.content.value_at(0)


def _unframed(output: Output) -> Output:
    """What a client gets of a `binary_encode` frame: its `data`, or its error."""
    frame = _part_of(output)
    if not (isinstance(frame, Frame) and frame.fields.keys() & {"data", "last"}):
        return output
    code = int(frame.fields.get("code") or (424 if frame.fields.get("error") else output.code))
    if code >= 400:
        return Output().error(frame.fields.get("error") or frame.fields.get("data", ""), code)
    plain = (LastChunk if frame.fields.get("last", "").lower() == "true" else Output)(code)
    plain.properties = {BATCH_PREFIX.sub("", str(name), 1): value for name, value in output.properties.items()}
    return plain.add(frame.fields.get("data", ""))


def is_rolling_step(output: Output, *, in_json: bool) -> bool:
    """Whether the handler expects to be called again for a request, as in DJL's rolling protocol.

    With `in_json` the protocol's first form counts too, in which a frame was a JSON object.
    """
    for key, part in zip(output.content.keys, output.content.values, strict=True):
        fields: Any = part.fields if isinstance(part, Frame) else None
        if fields is None and in_json and BATCH_PREFIX.match(key or "") and b'"last"' in as_bytes(part):
            fields = lenient_json(part)
        is_step = isinstance(fields, dict) and isinstance(fields.get("data"), str)  # not a page of results
        if is_step and str(fields.get("last")).lower() == "false":
            return True
    return False


def _error_in(output: Output, body: bytes) -> str:
    try:
        return str(json.loads(body)["error"])
    except (ValueError, TypeError, KeyError):
        return body[:1000].decode(errors="replace").strip() or str(output.message)


def reply_of(call_id: int, output: Output, *, streams: bool = False) -> Reply:
    output = _unframed(output)
    if not isinstance(output.code, int) or not 200 <= output.code <= 599:
        raise HandlerError(f"the handler set the code {output.code!r}, which is not an HTTP status from 200 to 599")
    headers, part = headers_of(output), _part_of(output)
    if output.stream_content is not None and output.stream_output_formatter is outputs_line:
        headers.setdefault("content-type", "application/jsonlines")
    elif isinstance(part, JsonPart):
        headers.setdefault("content-type", "application/json")
    if streams:
        return Reply(call_id, int(output.code), headers, None)
    body = b"" if part is None or output.code in (204, 304) else bytes(as_bytes(part))
    error = _error_in(output, body) if output.code >= 400 else None
    prompt_tokens = output.prompt_tokens if type(output.prompt_tokens) is int else None  # A handler may set anything.
    return Reply(call_id, int(output.code), headers, body, error, output.message == BAD_INPUT, prompt_tokens)


class ReplyStream:
    """Turns a stream's items into messages. An item that is an `Output` brings its own status and headers."""

    def __init__(self, call_id: int, output: Output) -> None:
        self._id, self._output = call_id, output
        self._started = self.done = False

    def start(self, item: Any = None) -> list[Message]:
        if self._started:
            return []
        self._started = True
        head = item if isinstance(item, Output) and not self._output.properties else self._output
        return [reply_of(self._id, head, streams=True)]

    def push(self, item: Any) -> list[Message]:
        item = Output().add(item) if isinstance(item, Frame) else item
        if not isinstance(item, Output):
            formatter = self._output.stream_output_formatter
            return [*self.start(), ReplyChunk(self._id, bytes(as_bytes(formatter(item) if formatter else item)))]
        reply = reply_of(self._id, item := _unframed(item))
        if reply.error:
            self.done = True
            return [ReplyEnd(self._id, reply.error, reply.status) if self._started else reply]
        messages = [*self.start(item), ReplyChunk(self._id, reply.body or b"")]
        return [*messages, *self.end()] if isinstance(item, LastChunk) else messages

    def end(self) -> list[Message]:
        self.done = True
        return [*self.start(), ReplyEnd(self._id)]
