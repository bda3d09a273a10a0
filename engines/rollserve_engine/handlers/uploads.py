"""The document for a task whose input is a file, which comes in a form or as the whole body."""

import json
from typing import Any

from ..schemas.body import decode_text, starts_with
from .djl.inputs import Input


def read_upload(inputs: Input) -> dict[str, Any] | None:
    """None if the body is JSON. Clients often send a file with no content type, or with a wrong one."""
    if inputs.contains_key("file"):
        return _openai_form(inputs)
    data = inputs.get_as_bytes("inputs" if inputs.contains_key("inputs") else None) or b""
    if starts_with(data, "{", "["):
        return None
    parameters = json.loads(inputs.get_as_string("parameters")) if inputs.contains_key("parameters") else None
    return {"inputs": data, "parameters": parameters}


def _openai_form(inputs: Input) -> dict[str, Any]:
    """A list's entries each have its name and `[]`. A web page sends an empty field for what was not filled in."""
    form: dict[str, Any] = {}
    lists: dict[str, list[str]] = {}
    for key, value in zip(inputs.content.keys, inputs.content.values, strict=True):
        if key == "file":
            if key in form:
                raise ValueError("it has more than one `file`")
            form[key] = value
        elif key and key.endswith("[]"):
            lists.setdefault(key.removesuffix("[]"), []).append(decode_text(value))
        elif key and value:
            form[key] = decode_text(value)
    return lists | form
