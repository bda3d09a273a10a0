"""The interpreter takes code that Triton's compiler refuses, or that would not fit a multiprocessor."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.server import REPOSITORY

# What the smallest cards since Ampere give a program.
SHARED_MEMORY = 99 << 10
SPILLED = 128  # bytes for each thread. Float32 attention, which no matrix unit computes, spills far more.
KERNELS = {"rms_norm", "rotate", "store", "attend", "merge", "gate", "multiply", "dequantize", "convolve", "recur"}


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_and_fits_a_small_card(tmp_path, capability):
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.gpu.kernels.compiling", str(capability)]
    done = subprocess.run(command, cwd=REPOSITORY, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    compiled = list(map(json.loads, done.stdout.splitlines()))
    assert {kernel["name"] for kernel in compiled} == KERNELS
    assert [kernel for kernel in compiled if kernel["shared"] > SHARED_MEMORY] == []
    assert [kernel for kernel in compiled if kernel["spilled"] > SPILLED and kernel["type"] != "torch.float32"] == []
