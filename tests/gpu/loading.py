"""Tiny models on the device of the Triton kernels."""

import torch

from tests.support import in_process
from tests.support.checkpoints import SERVED, save_tiny, transformers_model
from tests.support.gpu import DEVICE
from tests.support.in_process import logits_of

IDS = list(range(5, 14))


def load(path, **options):
    return in_process.load(path, **{"device": str(DEVICE), "prefill_tokens": 8, "cuda_graphs": False} | options)


def load_and_compare(path, name, **options):
    model = transformers_model(save_tiny(path, *SERVED[name]))
    backend = load(path, **options)
    torch.testing.assert_close(logits_of(backend, IDS), model(torch.tensor([IDS])).logits[0], atol=1e-3, rtol=0)
    return backend.description
