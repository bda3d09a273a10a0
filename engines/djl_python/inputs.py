"""A handler's argument."""

from rollserve_engine.handlers.inputs import Input

__all__ = ["Input"]
