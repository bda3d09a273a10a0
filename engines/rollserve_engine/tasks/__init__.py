"""The built-in tasks of plain mode. Importing this package imports no torch."""

from collections.abc import Mapping
from typing import Any

from .base import Task, TaskRequest

__all__ = ["Task", "TaskRequest", "load_task"]


def load_task(properties: Mapping[str, Any], *, packed: bool = False) -> Task:
    """`properties` are those of a handler's warm-up call. Raises LoadError with the cause.

    `packed` lets the task replace its model's weights, which is for a model that no user's code sees.
    """
    from .catalog import load

    return load(properties, packed=packed)
