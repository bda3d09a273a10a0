"""A request, a batch of requests, or the warm-up call, as a handler sees it."""

import csv
import io
import json
import re
from collections.abc import Sequence
from typing import Any

from ...protocol.invoke import Call, Part
from ...schemas.body import media_type
from . import arrays
from .containers import PairList, Properties, matching_key

BATCH_PREFIX = re.compile(r"batch_(\d+)[._]")


class Input:
    def __init__(self) -> None:
        self.properties: dict[str, Any] = Properties()
        self.content = PairList()
        self.function_name: str | None = None
        self.strict = False  # true on routes with a fixed schema, such as OpenAI's

    def __str__(self) -> str:
        """Without values: headers and bodies may hold secrets."""
        return f"Input(properties={list(self.properties)}, parts={self.content.keys})"

    def is_empty(self) -> bool:
        return self.content.is_empty()

    def get_content(self) -> PairList:
        return self.content

    def get_properties(self) -> dict[str, Any]:
        return self.properties

    def get_property(self, key: str) -> Any:
        return self.properties.get(matching_key(self.properties, key))

    def get_function_name(self) -> str | None:
        return self.function_name

    def contains_key(self, key: str) -> bool:
        return key in self.content.keys

    def is_batch(self) -> bool:
        return self.get_batch_size() > 1

    def get_batch_size(self) -> int:
        return int(self.properties.get("batch_size", 1))

    def get_batches(self) -> list["Input"]:
        prefixed = self.is_batch() or (
            "batch_size" in self.properties and any(BATCH_PREFIX.match(key or "") for key in self.content.keys)
        )
        if not prefixed or self.content.is_empty():
            return [self]
        items = [Input() for _ in range(self.get_batch_size())]
        for key, value in self.properties.items():
            if match := BATCH_PREFIX.match(key):
                items[int(match[1])].properties[key[match.end() :]] = value
        for key, value in zip(self.content.keys, self.content.values, strict=True):
            if match := BATCH_PREFIX.match(key or ""):
                items[int(match[1])].content.add(key[match.end() :], value)
        return items

    def get_as_bytes(self, key: str | None = None) -> Any:
        """The part with that key; without one, the part `data` or else the first. None if there are no parts."""
        if self.content.is_empty():
            return None
        if key and not self.contains_key(key):  # DJL's own examples pass 0 for no key.
            raise KeyError(f"the request has no part {key!r}")
        found = self.content.get(key or "data")
        return self.content.value_at(0) if found is None else found

    def get_as_string(self, key: str | None = None) -> str:
        return str(self.get_as_bytes(key).decode("utf-8-sig"))

    def get_as_json(self, key: str | None = None) -> Any:
        return json.loads(self.get_as_bytes(key), strict=False)

    def get_as_csv(self, key: str | None = None) -> list[dict[str, str]]:
        return list(csv.DictReader(io.StringIO(self.get_as_string(key), newline="")))

    def get_as_image(self, key: str | None = None) -> Any:
        from PIL import Image

        return Image.open(io.BytesIO(self.get_as_bytes(key)))

    def get_as_numpy(self, key: str | None = None) -> list[Any]:
        return arrays.from_nd_list(self.get_as_bytes(key))

    def get_as_npz(self, key: str | None = None) -> list[Any]:
        return arrays.from_npz(self.get_as_bytes(key))

    def get_data(self, key: str | None = None) -> Any:
        kind = media_type(self.get_property("content-type"))
        readers = {
            "tensor/ndlist": self.get_as_numpy,
            "tensor/npz": self.get_as_npz,
            "application/json": self.get_as_json,
            "text/": self.get_as_string,
            "image/": self.get_as_image,
        }
        return next((read for start, read in readers.items() if kind.startswith(start)), self.get_as_bytes)(key)


class WarmUpInput(Input):
    """Notes whether the handler knows the warm-up call, or takes it for a request."""

    recognized = body_read = False

    def is_empty(self) -> bool:
        self.recognized = True
        return super().is_empty()

    def get_as_bytes(self, key: str | None = None) -> Any:
        self.body_read = True
        return super().get_as_bytes(key)


def input_of(calls: Sequence[Call]) -> Input:
    inputs = Input()
    for index, call in enumerate(calls):
        prefix = f"batch_{index:03}." if len(calls) > 1 else ""
        inputs.properties.update({prefix + key: value for key, value in call.properties.items()})
        for part in call.parts:
            inputs.content.add(prefix + (part.key or "") if prefix else part.key, bytearray(part.data))
    if len(calls) > 1:
        inputs.properties["batch_size"] = str(len(calls))
    else:  # A client's header must not make its request look like a batch.
        inputs.properties.pop("batch_size", None)
    inputs.strict = all(call.strict for call in calls)
    inputs.function_name = inputs.properties.get("handler")
    return inputs


def call_of(call_id: int, inputs: Input) -> Call:
    """A handler may have changed its input, or made a new one."""
    properties = {str(key): value for key, value in inputs.properties.items() if isinstance(value, str)}
    values = (value.encode() if isinstance(value, str) else bytes(value) for value in inputs.content.values)
    return Call(call_id, properties, list(map(Part, inputs.content.keys, values)))
