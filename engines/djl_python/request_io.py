"""What formatters make and are given."""

from rollserve_engine.handlers.djl.request_io import OutputSequence as Sequence
from rollserve_engine.handlers.djl.request_io import RequestInput, RequestOutput, TextGenerationOutput, TextInput, Token

__all__ = ["RequestInput", "RequestOutput", "Sequence", "TextGenerationOutput", "TextInput", "Token"]
