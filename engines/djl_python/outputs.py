"""A handler's result."""

from rollserve_engine.handlers.outputs import Output

__all__ = ["Output"]
