"""Where the Triton kernels run in tests: on the GPU if there is one, or else under Triton's interpreter."""

import functools
import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if HAS_GPU else "cpu")
# The interpreter computes with NumPy, which has no bfloat16.
DTYPES = [torch.float32, pytest.param(torch.float16, marks=pytest.mark.slow), *[torch.bfloat16] * HAS_GPU]
# TF32 would be off by a hundred times the first.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


def triton_kernels(dtype):
    if not HAS_GPU:
        _interpret()
    elif torch.cuda.get_device_capability(DEVICE) < (8, 0):
        pytest.skip("needs compute capability 8.0")
    from rollserve_engine.kernels.cuda.kernels import TritonKernels

    return TritonKernels(DEVICE, dtype)


def load_as_on_a_card(monkeypatch):
    """Has every load take the Triton kernels, warm them up and record graphs. Returns their class."""
    kernels = type(triton_kernels(torch.float32))
    if not HAS_GPU:
        from rollserve_engine.runners import gpu
        from tests.support.graphs import record

        monkeypatch.setattr(gpu, "is_gpu", lambda device: True)
        monkeypatch.setattr("rollserve_engine.kernels.cuda.cache.Recorder", lambda device: record)
    return kernels


class OnACard:
    """For `option.backend_class`: the HuggingFace back end, as it loads on a card."""

    @staticmethod
    def load(config, report):
        from rollserve_engine.backends.huggingface.backend import HuggingFaceBackend

        load_as_on_a_card(pytest.MonkeyPatch())
        return HuggingFaceBackend.load(config, report)


def noise(kernels, *shape):
    return torch.randn(shape).to(DEVICE, kernels.dtype)


def assert_near(ours, expected):
    tolerance = TOLERANCE[ours.dtype]
    torch.testing.assert_close(ours.float().cpu(), expected, atol=tolerance, rtol=tolerance)


@functools.cache
def _interpret():
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    # Torch may have imported Triton already, and the functions of its library are then marked for the compiler.
    interpreted = functools.cache(InterpretedFunction)
    JITFunction.__call__ = lambda self, *args, **kwargs: interpreted(self.fn)(*args, **kwargs)

    from rollserve_engine.kernels.cuda import cache

    cache.MAX_SPLITS = 4  # The interpreter runs programs one by one, the idle ones too.
