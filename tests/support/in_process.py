"""The HuggingFace back end and the engine, driven in the test's own process."""

import torch

from rollserve_engine.backends.huggingface.backend import HuggingFaceBackend
from rollserve_engine.generation.sequence import Chunk
from rollserve_engine.protocol.config import EngineConfig
from rollserve_engine.protocol.generate import Generate, GeneratedToken
from rollserve_engine.protocol.sampling_params import SamplingParams

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def load(path, **options):
    request = EngineConfig(str(path), **{"max_batch_size": 4, "threads": 2, "cache_tokens": 512, **options})
    return HuggingFaceBackend.load(request, lambda progress: None)


@torch.inference_mode()
def logits_of(backend, ids):
    size, rows = backend.capacity.prefill_tokens, []
    backend.announce(0, len(ids), len(ids))
    for start in range(0, len(ids), size):
        chunk = ids[start : start + size]
        backend.submit([Chunk(0, chunk, start, list(range(len(ids) // 16 + 1)), len(chunk))])
        rows.append(backend.collect()[0].logits.float().cpu())
    backend.release(0)
    return torch.cat(rows)


@torch.inference_mode()
def run_steps(engine, count=None):
    """That many steps, or until every job has ended."""
    events = []
    while engine.jobs and count != 0:
        engine.run(engine.schedule())
        events += engine.take_events()
        count = count and count - 1
    return events


def run_staggered(engine, prompts, length, **parameters):
    """One prompt arrives every other step."""
    events = []
    for index, prompt in enumerate(prompts):
        engine.add(Generate(index, prompt, SamplingParams(length, **parameters)))
        events += run_steps(engine, 2)
    return events + run_steps(engine)


def tokens_of(events, job_id):
    return [event.token_id for event in events if isinstance(event, GeneratedToken) and event.id == job_id]
