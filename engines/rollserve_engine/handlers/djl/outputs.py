"""What a handler returns."""

import datetime
import json
import struct
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from . import arrays
from .containers import PairList

FAILURE = "invoke handler failure"


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # numpy's and torch's arrays and scalars
        return value.tolist()
    if isinstance(value, datetime.date):
        return str(value)
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")


def compact_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, default=_plain)


class JsonPart(bytearray):
    """Marks a part as JSON, so that the reply gets that content type."""


def as_json(value: Any) -> JsonPart:
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, indent=2, separators=(",", ":"), default=_plain)
    return JsonPart(text.encode())


class Frame(bytearray):
    """What `binary_encode` makes: a piece of a reply, as `data`, `last`, and perhaps `code` and `error`."""

    fields: dict[str, str]


def as_bytes(value: Any) -> bytearray:
    if isinstance(value, Frame):
        return value
    if isinstance(value, str):
        return bytearray(value.encode())
    return bytearray(value) if isinstance(value, bytes | bytearray) else as_json(value)


def outputs_line(item: Any) -> str:
    return json.dumps({"outputs": item}, allow_nan=False, default=_plain) + "\n"


class Output:
    def __init__(self, code: int = 200, message: str = "OK") -> None:
        self.code, self.message = code, message
        self.properties: dict[str, Any] = {}
        self.content = PairList()
        self.stream_content: Any = None
        self.stream_output_formatter: Callable[[Any], Any] | None = None
        self.finalize_function: Callable[..., Any] | None = None
        self.finalize_args: tuple[Any, ...] = ()
        self.prompt_tokens: int | None = None  # as a built-in task counted them

    def __str__(self) -> str:
        return f"Output({self.code}, {self.message!r}, properties={self.properties}, parts={self.content.keys})"

    def set_code(self, code: int) -> Self:
        self.code = code
        return self

    def set_message(self, message: str) -> Self:
        self.message = message
        return self

    def add_property(self, key: str, val: Any) -> Self:
        self.properties[key] = val
        return self

    def get_property(self, key: str) -> Any:
        return self.properties.get(key)

    def get_properties(self) -> dict[str, Any]:
        return self.properties

    def add(self, value: Any, key: str | None = None, batch_index: int | None = None) -> Self:
        return self._add_part(as_bytes(value), key, batch_index)

    def add_as_json(self, val: Any, key: str | None = None, batch_index: int | None = None) -> Self:
        return self._add_part(as_json(val), key, batch_index)

    def add_as_numpy(self, np_list: Any, key: str | None = None, batch_index: int | None = None) -> Self:
        return self.add(arrays.to_nd_list(np_list), key, batch_index)

    def add_as_npz(self, np_list: Any, key: str | None = None, batch_index: int | None = None) -> Self:
        return self.add(arrays.to_npz(np_list), key, batch_index)

    def _add_part(self, data: bytearray, key: str | None, batch_index: int | None) -> Self:
        self.content.add(key if batch_index is None else f"batch_{batch_index}.{key or ''}", data)
        return self

    def add_stream_content(
        self, stream_content: Iterable[Any], output_formatter: Callable[[Any], Any] | None = outputs_line
    ) -> Self:
        self.stream_content, self.stream_output_formatter = stream_content, output_formatter
        return self

    def error(self, error: Any, code: int = 424, message: str = FAILURE) -> Self:
        """Whatever was added before is dropped: it would be sent in the error's place."""
        self.code, self.message, self.content, self.stream_content = code, message, PairList(), None
        self.properties = {key: value for key, value in self.properties.items() if key.lower() != "content-type"}
        self.add_property("Content-Type", "application/json")
        return self.add_as_json({"code": code, "message": message, "error": str(error)})

    def finalize(self, finalize_function: Callable[..., Any], *args: Any) -> Self:
        self.finalize_function, self.finalize_args = finalize_function, args
        return self

    def execute_finalize(self) -> Any:
        return self.finalize_function(*self.finalize_args) if self.finalize_function else None

    _encode_json = staticmethod(as_json)

    @staticmethod
    def binary_encode(data: Mapping[str, Any]) -> bytearray:
        encoded = Frame(struct.pack(">h", len(data)))
        encoded.fields = {str(key): str(value) for key, value in data.items() if value is not None}
        for text in (str(item).encode() for pair in data.items() for item in pair):
            encoded += struct.pack(">i", len(text)) + text
        return encoded


class BatchOutput(Output):
    """A separate output for each request of a batch, so that one can fail alone."""

    def __init__(self, outputs: list[Output]) -> None:
        super().__init__()
        self.outputs = outputs


class LastChunk(Output):
    """Ends the reply of an async handler."""


def _line(output: Output, data: Any, content_type: str, error: str | None, code: int | None) -> Output:
    if code is not None:
        output, data = LastChunk(code, str(error)), {"code": code, "error": error}
    text = data if isinstance(data, str) else compact_json(data)
    return output.add(text and text.removesuffix("\n") + "\n").add_property("Content-Type", content_type)


def create_non_stream_output(
    data: Any, properties: Mapping[str, Any] | None = None, error: str | None = None, code: int | None = None
) -> Output:
    output = _line(LastChunk(), data, "application/json", error, code)
    output.properties.update(properties or {})
    return output


def create_stream_chunk_output(
    data: Any, last_chunk: bool, error: str | None = None, code: int | None = None
) -> Output:
    return _line(LastChunk() if last_chunk else Output(), data, "application/jsonlines", error, code)
