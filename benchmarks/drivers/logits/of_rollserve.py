"""With the back end that a worker runs. Arguments: fields of its `EngineConfig` as JSON, then those of `files`."""

import json
import logging
import sys
from functools import partial

import torch

from benchmarks.drivers.logits.files import Logits, write_logits
from rollserve_engine.backends.huggingface.backend import HuggingFaceBackend
from rollserve_engine.generation.backend import Backend
from rollserve_engine.generation.sequence import Chunk
from rollserve_engine.protocol.config import EngineConfig


@torch.inference_mode()
def score(backend: Backend, ids: list[int]) -> Logits:
    capacity, logits = backend.capacity, []
    blocks = list(range(-(-len(ids) // capacity.block_size)))
    backend.announce(0, len(ids), len(ids))
    for start in range(0, len(ids), capacity.prefill_tokens):
        tokens = ids[start : start + capacity.prefill_tokens]
        backend.submit([Chunk(0, tokens, start, blocks, len(tokens))])
        (result,) = backend.collect()
        if result.logits is None:
            sys.exit(f"Error: {result.error}")
        logits.append(result.logits.to(torch.float32, copy=True))
    backend.release(0)
    return torch.cat(logits).numpy()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    config = EngineConfig(max_batch_size=1, speculative_length=0, **json.loads(sys.argv[1]))
    write_logits(partial(score, HuggingFaceBackend.load(config, lambda _progress: None)))
