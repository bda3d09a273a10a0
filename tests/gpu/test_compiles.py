"""The interpreter takes code that Triton's compiler refuses. The compiler needs no GPU, only a name for one."""

import os
import subprocess
import sys

import pytest

# What the smallest cards since Ampere give a program.
SHARED_MEMORY = 99 << 10

SCRIPT = """
from types import SimpleNamespace
import torch, triton
from triton.backends.compiler import GPUTarget
from rollserve_engine.kernels.cuda.kernels import TritonKernels
from rollserve_engine.kernels.interface import AttentionConfig, CacheShape, Rows, Span

triton.runtime.driver.set_active(SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", 86, 32), get_current_device=lambda: 0, get_current_stream=lambda _: 0
))
run = triton.JITFunction.run
def compile_only(self, *arguments, warmup, **options):
    print(self.fn.__name__, run(self, *arguments, warmup=True, **options).metadata.shared)
triton.JITFunction.run = compile_only

for dtype, width, rule in [
    (torch.bfloat16, 128, AttentionConfig(1.0, 5, 2.0, torch.ones(4))),
    (torch.float16, 256, AttentionConfig(1.0)),
    (torch.float32, 80, AttentionConfig(1.0)),
]:
    kernels, rows = TritonKernels(torch.device("cpu"), dtype), Rows(5)
    flat, angles = kernels.buffer(5, 4 * width), torch.ones(5, width // 2)
    x, cache = flat.unflatten(1, (4, width)), kernels.cache([CacheShape(1, width, width)], 2)
    cache.begin_step([Span(0, 1, [0]), Span(0, 4, [1])])
    kernels.program([
        kernels.rms_norm(x, x[0, 0], 1e-5, x, rows),
        kernels.rotate(x, angles, angles, rows),
        *cache.attend(0, x, x[:, :1], x[:, :1], x, rule),
        kernels.pack([flat, flat], gated=True).multiply(flat, flat, rows),
    ])()
"""


@pytest.mark.slow
def test_every_kernel_compiles_and_fits_a_small_card(tmp_path):
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    compiled = [line.split() for line in done.stdout.splitlines()]
    assert {name for name, _ in compiled} == {"rms_norm", "rotate", "store", "attend", "merge", "gate"}
    assert max(int(shared) for _, shared in compiled) <= SHARED_MEMORY
