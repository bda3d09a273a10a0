"""The decorator for an output formatter, and what it is given."""

from rollserve_engine.handlers.djl.decorators import output_formatter
from rollserve_engine.handlers.djl.request_io import RequestOutput, TextGenerationOutput, Token

__all__ = ["RequestOutput", "TextGenerationOutput", "Token", "output_formatter"]
