"""How far a runner may deviate from the probe's logits, and what a load does when it deviates further."""

import logging
import math
from dataclasses import dataclass
from typing import Any

import torch

from ..generation.backend import LoadError
from ..kernels.interface import Kernels
from .base import PagedRunner
from .probe import Deviation, Probe
from .tensor_parallel import TensorParallelGroup

log = logging.getLogger(__name__)

# The deviation that rounding explains, by the precision of the arithmetic.
TOLERANCE = {torch.float32: 0.01, torch.float16: 0.15, torch.bfloat16: 0.15}
INT8_TOLERANCE = 0.3  # A wrong runner deviates by about 1.
INT8_CACHE_TOLERANCE = 0.1  # on top of the deviation without it
# On a CPU, what rounding may do to any one position: no more than transformers' own forward in bfloat16 does.
POSITION_TOLERANCE = 0.01
INT8_POSITION_TOLERANCE = 0.2
EXPERTS_POSITION_TOLERANCE = 0.05  # In a near tie, the least rounding sends a token to another expert.


def rounding_hint(dtype: torch.dtype) -> str:
    return "" if dtype == torch.float32 else "; if rounding is the cause, option.dtype=fp32 avoids it"


@dataclass(frozen=True)
class RunnerCheck:
    probe: Probe
    tp_group: TensorParallelGroup
    device: torch.device
    int8: bool  # `option.quantize=int8`, which the probe's logits do not have
    has_codes: bool  # The CPU's kernels multiply quantized weights, which the probe's logits have too.

    @property
    def _rounds_activations(self) -> bool:
        return self.int8 or self.has_codes

    def tolerance(self, kernels: Kernels[Any]) -> float:
        return INT8_TOLERANCE if self._rounds_activations else TOLERANCE[kernels.dtype]

    @property
    def _position_tolerance(self) -> float:
        if self.device.type != "cpu":
            return math.inf  # There the arithmetic is the checkpoint's own, as in transformers.
        if self._rounds_activations:
            return INT8_POSITION_TOLERANCE
        return EXPERTS_POSITION_TOLERANCE if self.probe.has_experts else POSITION_TOLERANCE

    def _measure(self, runner: PagedRunner) -> Deviation:
        return Deviation(*map(self.tp_group.all_reduce_max, self.probe.error(runner)))

    def verify(self, runner: PagedRunner, *, can_step_down: bool) -> None:
        """A runner that is off overall is refused. One that is off at some position steps down, or else warns."""
        kernels = runner.kernels
        tolerance, position_tolerance = self.tolerance(kernels), self._position_tolerance
        error = self._measure(runner)
        # With 8-bit activations, a position's error is not the cache's.
        is_off = error.overall > tolerance or (error.worst > position_tolerance and not self._rounds_activations)
        if is_off and kernels.cache_dtype != kernels.dtype:
            log.info("With a 16-bit cache this model's logits move by up to %.1f%%; trying float32", error.worst * 100)
            kernels.cache_dtype = kernels.dtype
            error = self._measure(runner)
        hint = rounding_hint(kernels.dtype)
        if error.overall > tolerance:
            raise LoadError(
                f"its logits differ from transformers' by {error.overall:.1%} (allowed: {tolerance:.0%}){hint}"
            )
        if error.worst > position_tolerance:
            reason = f"at one position its logits differ from transformers' by {error.worst:.1%}"
            if can_step_down and not self._rounds_activations:
                raise LoadError(f"{reason} (allowed: {position_tolerance:.1%})")
            advice = "; serve it without option.quantize to avoid that" if self.int8 else "" if self.has_codes else hint
            log.warning("The %s runner is inexact on some tokens of this model: %s%s", runner.name, reason, advice)
        shares = (share * 100 for share in error)
        log.info("The %s runner's logits are within %.3f%% of transformers' (%.3f%% at worst)", runner.name, *shares)

    def try_int8_cache(self, runner: PagedRunner) -> None:
        """Some models' keys have a few channels so large that 8 bits leave nothing of the others."""
        kernels, wider, before = runner.kernels, runner.kernels.cache_dtype, self._measure(runner).overall
        kernels.cache_dtype = torch.int8
        error = self._measure(runner).overall
        if error > before + INT8_CACHE_TOLERANCE:
            kernels.cache_dtype = wider
            log.warning("option.kv_cache_dtype is not applied: 8 bits move this model's logits by %.0f%%", error * 100)
        else:
            log.info("With an 8-bit cache the logits are within %.3f%% of transformers'", error * 100)
