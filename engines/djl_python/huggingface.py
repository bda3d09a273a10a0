"""The built-in handler."""

from rollserve_engine.handlers.service import HuggingFaceService, handle

__all__ = ["HuggingFaceService", "handle"]
