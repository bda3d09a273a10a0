"""The decorator for an output formatter, and what it is given."""

from rollserve_engine.handlers.marks import output_formatter
from rollserve_engine.handlers.request_io import RequestOutput, TextGenerationOutput, Token

__all__ = ["RequestOutput", "TextGenerationOutput", "Token", "output_formatter"]
