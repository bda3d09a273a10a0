"""Where the Triton kernels run in tests: on the GPU if there is one, or else under Triton's interpreter."""

import dataclasses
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
        _take_few_programs(monkeypatch)
    return kernels


def _take_few_programs(monkeypatch):
    """The interpreter's time goes by the number of programs. The tests of single kernels keep the real tiles."""
    from rollserve_engine.kernels.cuda import matrix, states

    for name in ("TILES", "EXPERT_TILES"):
        monkeypatch.setattr(matrix, name, [matrix.Tile(tile.rows, 256, 128) for tile in getattr(matrix, name)])
    monkeypatch.setattr(matrix, "FLOAT32_TILE", matrix.Tile(64, 256, 128))
    monkeypatch.setattr(matrix, "DEQUANTIZED_TILE", (256, 128))
    monkeypatch.setattr(states, "SEQUENCES_AT_ONCE", 2)


class OnACard:
    """For `option.backend_class`: the HuggingFace back end, as it loads on a card."""

    @staticmethod
    def load(config, report):
        from rollserve_engine.backends.huggingface.backend import HuggingFaceBackend

        load_as_on_a_card(pytest.MonkeyPatch())
        return HuggingFaceBackend.load(dataclasses.replace(config, packed_cache=None), report)


def noise(kernels, *shape):
    return torch.randn(shape).to(DEVICE, kernels.dtype)


def assert_near(ours, expected):
    tolerance = TOLERANCE[ours.dtype]
    torch.testing.assert_close(ours.float().cpu(), expected, atol=tolerance, rtol=tolerance)


@functools.cache
def _interpret():
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter
    from triton.runtime.jit import JITFunction

    # It would work out whether each sum overflows, and then look at that only when debugging.
    builder, patch_tensor = interpreter.interpreter_builder, interpreter._patch_lang_tensor
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    def with_index(tensor, scope):
        """Triton 3.6 takes `int` of an array of one element, which NumPy refuses since 2.4."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = with_index

    # Torch may have imported Triton already, and the functions of its library are then marked for the compiler.
    interpreted = functools.cache(interpreter.InterpretedFunction)
    JITFunction.__call__ = lambda self, *args, **kwargs: interpreted(self.fn)(*args, **kwargs)

    from rollserve_engine.kernels.cuda import cache

    cache.MAX_SPLITS = 4  # The interpreter runs programs one by one, the idle ones too.
