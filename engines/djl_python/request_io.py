"""What formatters make and are given."""

from rollserve_engine.handlers.djl.request_io import (
    OutputSequence,
    RequestInput,
    RequestOutput,
    TextGenerationOutput,
    TextInput,
    Token,
)

Sequence = OutputSequence

__all__ = ["RequestInput", "RequestOutput", "Sequence", "TextGenerationOutput", "TextInput", "Token"]
