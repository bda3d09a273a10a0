"""Requests and replies for a user's own tests, which call the handler with no server."""

from collections.abc import Mapping, Sequence
from typing import Any

from . import arrays
from .inputs import Input
from .outputs import Output, as_json


def _request(data: bytes | bytearray, content_type: str, key: str | None) -> Input:
    inputs = Input()
    inputs.properties.update({"device_id": "-1", "content-type": content_type})
    inputs.content.add(key, bytearray(data))
    return inputs


def create_text_request(text: str, key: str | None = None) -> Input:
    return _request(text.encode(), "text/plain", key)


def create_json_request(json_obj: Any, key: str | None = None) -> Input:
    return _request(as_json(json_obj), "application/json", key)


def create_numpy_request(np_list: Any, key: str | None = None) -> Input:
    return _request(arrays.to_nd_list(np_list), "tensor/ndlist", key)


def create_npz_request(np_list: Any, key: str | None = None) -> Input:
    return _request(arrays.to_npz(np_list), "tensor/npz", key)


def create_concurrent_batch_request(
    inputs: Sequence[Any],
    properties: Sequence[Mapping[str, str]] | None = None,
    serving_properties: Mapping[str, Any] | None = None,
) -> Input:
    batch = Input()
    batch.properties.update(serving_properties or {}, batch_size=len(inputs))
    for index, document in enumerate(inputs):
        batch.content.add(f"batch_{index:03}.data", as_json(document))
    for index, headers in enumerate(properties or ()):
        batch.properties.update({f"batch_{index:03}.{name}": value for name, value in headers.items()})
    return batch


def extract_output_as_input(outputs: Output) -> Input:
    inputs = Input()
    inputs.properties, inputs.content = outputs.properties, outputs.content
    return inputs


def extract_output_as_bytes(outputs: Output, key: str | None = None) -> Any:
    return extract_output_as_input(outputs).get_as_bytes(key)


def extract_output_as_string(outputs: Output, key: str | None = None) -> str:
    return extract_output_as_input(outputs).get_as_string(key)


def extract_output_as_numpy(outputs: Output, key: str | None = None) -> list[Any]:
    return extract_output_as_input(outputs).get_as_numpy(key)


def extract_output_as_npz(outputs: Output, key: str | None = None) -> list[Any]:
    return extract_output_as_input(outputs).get_as_npz(key)
