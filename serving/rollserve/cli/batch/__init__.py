"""`rollserve batch`."""

from .command import batch

__all__ = ["batch"]
