"""Builds a part of a model on the fastest kernels with which it agrees with transformers."""

import gc
import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from ....generation.backend import LoadError
from ....kernels.interface import Kernels
from ....kernels.reference import TorchKernels
from ....runners.checking import INT8_TOLERANCE, TOLERANCE, rounding_hint
from ....runners.tensor_parallel import TensorParallelGroup

log = logging.getLogger(__name__)

Part = TypeVar("Part")
# In a near tie, the least rounding sends a token to another expert. So many of the positions must agree.
EXPERTS_QUANTILE = 0.75


def _kernel_choices(device: torch.device, dtype: torch.dtype, threads: int) -> list[Callable[[], Kernels[Any]]]:
    """The fastest first."""
    if device.type != "cpu":
        from ....runners import gpu

        dtype = gpu.usable_dtype(dtype, device, is_asked_for=False)
        makers = [gpu.triton_kernels] if gpu.triton_works(device, TensorParallelGroup()) else []
        return [*(partial(make, device, dtype) for make in makers), partial(TorchKernels, device, dtype)]
    from ....kernels.cpu.jit.target import host_target
    from ....kernels.cpu.kernels import CpuKernels
    from ....kernels.cpu.matmul.dot_products import integers_are_faster

    plain = partial(CpuKernels, dtype, threads)
    return (
        [partial(plain, fixed_point=True), plain]
        if dtype.itemsize == 2 and integers_are_faster(host_target())
        else [plain]
    )


def build_checked(
    build: Callable[[Kernels[Any]], Part], device: torch.device, dtype: torch.dtype, threads: int
) -> Part:
    """`build` raises LoadError if what it has built disagrees."""
    *faster, plain = _kernel_choices(device, dtype, threads)
    for make in faster:
        try:
            return build(make())
        except Exception as error:
            log.warning("The fastest kernels are not used: %s", error)
        gc.collect()
    return build(plain())


def relative_error(ours: Tensor, expected: Tensor, scale: Tensor, *, has_experts: bool = False) -> float:
    """Each row counts alike, as a share of its `scale`, since a few rows of a trained model dwarf the others."""
    errors = ((ours.to(expected) - expected).norm(dim=-1) / scale.clamp_min(1e-30)).nan_to_num(math.inf, math.inf)
    if has_experts and errors.isfinite().all():
        return float(errors.quantile(EXPERTS_QUANTILE))
    return math.sqrt(errors.square().mean())


def require_agreement(what: str, error: float, kernels: Kernels[Any], *, has_codes: bool) -> None:
    tolerance = INT8_TOLERANCE if has_codes else TOLERANCE[kernels.dtype]
    if error > tolerance:
        hint = "" if has_codes else rounding_hint(kernels.dtype)
        raise LoadError(f"{what} differs from transformers' by {error:.1%} (allowed: {tolerance:.0%}){hint}")
