"""What the built-in service knows of the worker that it runs in."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..generation.tokenizer import Tokenizer
from .djl.outputs import Output
from .djl.request_io import TextInput


class DelegatedOutput(Output):
    """An output that the engine fills. Properties that are added to it become the reply's headers."""

    def __init__(
        self, body: bytes, inputs: Any, request: TextInput, formatter: Callable[..., Any] | None, reformatted: bool
    ) -> None:
        super().__init__()
        self.reformatted = reformatted  # the user's code made the body
        self.body, self.inputs, self.request, self.formatter = body, inputs, request, formatter


@dataclass
class WorkerContext:
    """The worker fills it at startup. The defaults apply when a user's own tests call the handler."""

    fetched: Mapping[str, Any] = field(default_factory=dict)  # where the server has put the configured model
    configured: Mapping[str, Any] = field(default_factory=dict)  # the properties before user code changed them
    input_formatter: Callable[..., Any] | None = None
    output_formatter: Callable[..., Any] | None = None
    built_in_only: bool = False  # The worker runs no code of a user's.
    start_engine: Callable[[Mapping[str, Any]], Any] | None = None  # in rolling mode; it gives the tokenizer
    tokenizer: Tokenizer | None = None  # the engine's, which knows `option.chat_template`
    service: Any = None  # the service that started the engine


context = WorkerContext()
