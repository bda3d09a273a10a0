"""`python -m tests.gpu.kernels.compiling CAPABILITY` compiles every kernel, and prints what each one takes.

The compiler needs no GPU, only a name for one. The shapes are those of real models.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from rollserve_engine.kernels.cuda.kernels import TritonKernels
from rollserve_engine.kernels.interface import (
    AttentionConfig,
    CacheShape,
    DeltaWeights,
    Routing,
    Rows,
    Span,
    StateShape,
)
from tests.support.quantized import SCHEMES, random_weight

CPU = torch.device("cpu")


def compile_only(capability):
    target, run, seen = GPUTarget("cuda", capability, 32), triton.JITFunction.run, set()
    driver = {"get_current_target": lambda: target, "get_current_device": lambda: 0, "get_current_stream": lambda _: 0}
    triton.runtime.driver.set_active(SimpleNamespace(**driver))

    def note(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        if kernel.hash in seen:
            return
        seen.add(kernel.hash)
        with tempfile.NamedTemporaryFile() as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        registers, spilled = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
        constants = [value for one, value in zip(self.params, arguments, strict=True) if one.is_constexpr]
        sizes = {"shared": kernel.metadata.shared, "registers": registers, "spilled": spilled}
        print(json.dumps({"name": self.fn.__name__, "type": str(arguments[1].dtype), "constants": constants} | sizes))

    triton.JITFunction.run = note


def attention(kernels, width, rule):
    rows, flat, angles = Rows(5), kernels.buffer(5, 4 * width), torch.ones(5, width // 2)
    x, cache = flat.unflatten(1, (4, width)), kernels.cache([CacheShape(1, width, width)], 2)
    cache.begin_step([Span(0, 1, [0]), Span(0, 4, [1])])
    yield kernels.rms_norm(x, x[0, 0], 1e-5, x, rows)
    yield kernels.rotate(x, angles, angles, rows)
    yield from cache.attend(0, x, x[:, :1], x[:, :1], x, rule)
    yield kernels.pack([flat, flat], gated=True).multiply(flat, flat, rows)


def products(kernels, scheme):
    linear, x = kernels.pack([random_weight(scheme, 64, 1024)]), kernels.buffer(70, 1024)
    yield from (linear.multiply(x, x[:, :64], Rows(rows)) for rows in (1, 16, 64, 70))


def experts(kernels, weight):
    router, x = kernels.router(Routing(32, 2, True), 70), kernels.buffer(140, 256)
    product = router.multiply([kernels.pack([weight], torch.ones(256)) for _ in range(32)], x, x)
    for rows in (1, 16, 70):
        yield from (router.route(x[:, :32], x, x, Rows(rows)), product)


def recurrence(kernels):
    shape = StateShape(16, 32, 128, 128, 4)
    qkv, b, a, out = kernels.buffer(2, 12352).split([shape.channels, 32, 32, 4096], dim=1)
    weights = DeltaWeights(torch.ones(shape.channels, 4), torch.ones(32), torch.ones(32))
    yield from kernels.state_cache([shape], 1).gated_delta(0, qkv, b, a, out, weights)


def main(capability):
    compile_only(int(capability))
    usual, half, full = (TritonKernels(CPU, dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32))
    programs = [
        attention(usual, 128, AttentionConfig(1.0)),
        attention(usual, 64, AttentionConfig(1.0, 5, 2.0, torch.ones(4), bidirectional=True)),
        attention(half, 256, AttentionConfig(1.0)),
        attention(full, 80, AttentionConfig(1.0)),
        *(products(usual, scheme) for scheme in SCHEMES if scheme in ("awq", "q5_k", "q6_k", "q8_0", "table")),
        products(full, "q4_k"),
        [lambda: half.pack([random_weight("q4_0", 64, 1024)]).lookup(torch.tensor([1]))],
        experts(usual, torch.ones(256, 256)),
        experts(usual, random_weight("table", 256, 256)),
        recurrence(usual),
    ]
    for op in (op for program in programs for op in program):
        op()


if __name__ == "__main__":
    main(*sys.argv[1:])
