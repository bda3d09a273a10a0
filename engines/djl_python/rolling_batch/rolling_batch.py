"""Where `Token` was in older releases."""

from rollserve_engine.handlers.djl.request_io import Token

__all__ = ["Token"]
