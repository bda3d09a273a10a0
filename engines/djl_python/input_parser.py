"""Decorators for a model.py, and the default parsing that an input formatter may build on."""

from rollserve_engine.handlers.djl.decorators import init_handler, input_formatter, prediction_handler
from rollserve_engine.handlers.djl.input_parser import (
    SAGEMAKER_ADAPTER_IDENTIFIER_HEADER,
    format_input,
    parse_adapters,
    parse_lmi_default_request_rolling_batch,
    parse_text_inputs_params,
)

__all__ = [
    "SAGEMAKER_ADAPTER_IDENTIFIER_HEADER",
    "format_input",
    "init_handler",
    "input_formatter",
    "parse_adapters",
    "parse_lmi_default_request_rolling_batch",
    "parse_text_inputs_params",
    "prediction_handler",
]
