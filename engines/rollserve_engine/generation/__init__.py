"""Continuous batching, the same for every back end. Start at `engine.py`. It needs only torch and a tokenizer."""
