"""sentence-transformers as a library. The part `embeddings` calls this in a process of its own."""

import time
from functools import cache
from typing import Any


@cache
def _load(model: str) -> Any:
    from sentence_transformers import SentenceTransformer

    encoder = SentenceTransformer(model, device="cpu")
    encoder.encode(["The first call sets up its threads."] * 8)
    return encoder


def encode(model: str, texts: list[str], batch_size: int) -> tuple[float, Any]:
    """The seconds and the vectors. It gets all the texts at once, and sorts them so that little is padding."""
    encoder = _load(model)
    began = time.perf_counter()
    vectors = encoder.encode(texts, batch_size=batch_size, show_progress_bar=False)
    return time.perf_counter() - began, vectors
