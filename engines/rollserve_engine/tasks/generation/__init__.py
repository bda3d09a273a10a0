"""Generation in plain mode: transformers' `generate()` runs the model, and the batcher's own parts pick the tokens."""

from .task import GenerationTask

__all__ = ["GenerationTask"]
