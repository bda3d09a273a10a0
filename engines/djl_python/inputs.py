"""A handler's argument."""

from rollserve_engine.handlers.djl.inputs import Input

__all__ = ["Input"]
