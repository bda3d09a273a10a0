"""From a request's content type to a document, and from a prediction to the type that was asked for."""

import csv
import io
from typing import Any

from ...schemas.body import media_type
from .inputs import Input
from .outputs import Output

CSV_COLUMNS = ("inputs", "question", "context")
NDLIST_TYPES = ("tensor/ndlist", "application/x-npy")


def numeric_csv(text: str) -> Any:
    import numpy

    return numpy.loadtxt(io.StringIO(text), delimiter=",", ndmin=2)


def decode_csv(inputs: Input, require_headers: bool = True, key: str | None = None) -> dict[str, Any]:
    text = inputs.get_as_string(key=key)
    if not require_headers:
        return {"inputs": numeric_csv(text)}
    rows = list(csv.DictReader(io.StringIO(text, newline="")))
    if not rows or not rows[0].keys() & set(CSV_COLUMNS):
        raise ValueError(f"the CSV needs rows below a header that names one of {', '.join(CSV_COLUMNS)}")
    return {"inputs": [row["inputs"] for row in rows] if "inputs" in rows[0] else rows}


def decode(inputs: Input, content_type: str | None, key: str | None = None, require_csv_headers: bool = True) -> Any:
    kind = media_type(content_type)
    if not kind and not inputs.get_as_bytes(key):
        return {"inputs": ""}
    if not kind or "application/json" in kind:
        return inputs.get_as_json(key=key)
    if kind == "text/csv":
        return decode_csv(inputs, require_csv_headers, key)
    value: Any
    if kind == "text/plain":
        value = [inputs.get_as_string(key)]
    elif kind == "application/x-www-form-urlencoded":
        value = inputs.get_as_string(key)
    elif kind.startswith("image/"):
        value = inputs.get_as_image(key)
    elif kind in (*NDLIST_TYPES, "tensor/npz"):
        value = inputs.get_as_numpy(key)
    else:
        value = inputs.get_as_bytes(key)
    return {"inputs": value}


def encode_csv(prediction: Any) -> str:
    rows = prediction.tolist() if hasattr(prediction, "tolist") else prediction
    rows = rows if isinstance(rows, list) else [rows]
    file = io.StringIO()
    if rows and all(isinstance(row, dict) for row in rows):
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows(rows)
    else:
        csv.writer(file).writerows(row if isinstance(row, list | tuple) else [row] for row in rows)
    return file.getvalue()


def _is_tensors(prediction: Any) -> bool:
    items = prediction if isinstance(prediction, list | tuple) else [prediction]
    return bool(items) and all(hasattr(item, "shape") for item in items)


def encode(outputs: Output, prediction: Any, content_type: str | None, key: str | None = None) -> None:
    kind = media_type(content_type)
    if kind == "text/csv":
        outputs.add(encode_csv(prediction), key=key)
    elif kind == "tensor/npz" and _is_tensors(prediction):
        outputs.add_as_npz(prediction, key=key)
    elif kind not in ("", "*/*") and "json" not in kind and _is_tensors(prediction):
        kind = "tensor/ndlist"
        outputs.add_as_numpy(prediction, key=key)
    else:
        kind = "application/json"
        outputs.add_as_json(prediction, key=key)
    outputs.add_property("Content-Type", kind)
