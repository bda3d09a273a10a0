"""Generation in plain mode: transformers' `generate()` runs the model, and the batcher's own parts pick the tokens."""

from .task import Generation

__all__ = ["Generation"]
