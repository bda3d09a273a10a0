"""Stores a fused runner and its tokenizer, and maps them in a later load. It imports no transformers."""
