"""Requests and replies for a handler's own tests."""

from rollserve_engine.handlers.djl.test_model import (
    create_concurrent_batch_request,
    create_json_request,
    create_npz_request,
    create_numpy_request,
    create_text_request,
    extract_output_as_bytes,
    extract_output_as_input,
    extract_output_as_npz,
    extract_output_as_numpy,
    extract_output_as_string,
)

__all__ = [
    "create_concurrent_batch_request",
    "create_json_request",
    "create_npz_request",
    "create_numpy_request",
    "create_text_request",
    "extract_output_as_bytes",
    "extract_output_as_input",
    "extract_output_as_npz",
    "extract_output_as_numpy",
    "extract_output_as_string",
]
