"""Bodies by their content type."""

from rollserve_engine.handlers.djl.codecs import decode, encode

__all__ = ["decode", "encode"]
