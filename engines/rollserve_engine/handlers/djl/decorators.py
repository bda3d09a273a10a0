"""The decorators of a model.py. They only mark a function, which is then found among the module's names."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def _marking(role: str) -> Callable[[Function], Function]:
    def mark(function: Function) -> Function:
        setattr(function, f"is_{role}", True)
        return function

    return mark


input_formatter = _marking("input_formatter")
output_formatter = _marking("output_formatter")
init_handler = _marking("init_handler")
prediction_handler = _marking("prediction_handler")


def find_marked(module: ModuleType | None, role: str) -> Callable[..., Any] | None:
    """The first by name."""
    values = (value for _, value in sorted(vars(module).items())) if module else ()
    return next((value for value in values if callable(value) and getattr(value, f"is_{role}", False) is True), None)
