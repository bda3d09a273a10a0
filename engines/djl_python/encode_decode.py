"""Bodies by their content type."""

from rollserve_engine.handlers.codecs import decode, encode

__all__ = ["decode", "encode"]
