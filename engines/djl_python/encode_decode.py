"""Bodies by their content type."""

from rollserve_engine.handlers.djl.codecs import decode, decode_csv, encode, encode_csv

__all__ = ["decode", "decode_csv", "encode", "encode_csv"]
