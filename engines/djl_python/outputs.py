"""A handler's result."""

from rollserve_engine.handlers.djl.outputs import Output

__all__ = ["Output"]
