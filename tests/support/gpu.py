"""Where the Triton kernels run in tests: on the GPU if there is one, or else under Triton's interpreter."""

import functools
import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if HAS_GPU else "cpu")
# The interpreter computes with NumPy, which has no bfloat16.
DTYPES = [torch.float32, pytest.param(torch.float16, marks=pytest.mark.slow), *[torch.bfloat16] * HAS_GPU]
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


def triton_kernels(dtype):
    if not HAS_GPU:
        _interpret()
    from rollserve_engine.kernels.cuda.kernels import TritonKernels

    return TritonKernels(DEVICE, dtype)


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
