"""Builds the fastest runner that agrees with the stock forward."""

import logging
from collections.abc import Callable
from typing import Any

import torch

from ...generation.backend import LoadError, Report
from ...kernels.interface import Kernels
from ...kernels.reference import TorchKernels
from ...kernels.split import SplitKernels
from ...protocol.messages import Load, LoadProgress
from . import fused
from .checkpoint import Checkpoint
from .flat import FlatRunner
from .peers import Peers
from .probe import STEPS, Probe
from .runner import Runner

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# The deviation that rounding explains, by the precision of the arithmetic.
TOLERANCE = {torch.float32: 0.01, torch.float16: 0.15, torch.bfloat16: 0.15}


def open_device(name: str) -> torch.device:
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise LoadError(
            f"torch {torch.__version__} cannot use this machine's GPU; load_on_devices=cpu serves without it"
        )
    return torch.device(name)


def choose_dtype(name: str, stored: torch.dtype, device: torch.device) -> torch.dtype:
    wanted = DTYPES.get(name, stored)
    if device.type == "cpu" and wanted != stored and wanted.itemsize == stored.itemsize:
        log.info("option.dtype=%s: the weights stay %s, which is as small and loses nothing", name, stored)
        return stored
    return wanted


def make_kernels(device: torch.device, weight_dtype: torch.dtype, request: Load, total_weights: int) -> Kernels[Any]:
    if request.split_over:
        return SplitKernels([device, *map(torch.device, request.split_over)], weight_dtype, total_weights)
    if device.type != "cpu":
        return TorchKernels(device, weight_dtype)
    from ...kernels.cpu.kernels import CpuKernels

    return CpuKernels(weight_dtype, request.threads)


class Loader:
    def __init__(
        self, checkpoint: Checkpoint, request: Load, device: torch.device, report: Report, peers: Peers
    ) -> None:
        self._peers = peers
        self._checkpoint, self._request, self._device, self._report = checkpoint, request, device, report
        report(LoadProgress("opening the weights"))
        self._model = checkpoint.open_model()
        self.generation_config = self._model.generation_config
        self.weight_dtype = choose_dtype(request.dtype, self._model.get_input_embeddings().weight.dtype, device)
        self._fused_objection = fused.objection(self._model)
        self.probe = Probe(self._model, self.weight_dtype, report)

    def build_runner(self, max_rows: int) -> Runner:
        max_rows = max(max_rows, *map(sum, STEPS))
        wanted, objection = self._request.runner, self._fused_objection
        if wanted != "flat" and objection is None:
            try:
                return self._checked(fused.FusedRunner, max_rows)
            except LoadError as disagreement:
                objection = str(disagreement)
                log.warning("The fused runner is set aside: %s", objection)
            self._model = self._checkpoint.open_model()  # Packing has used up the first one.
        if wanted == "fused":
            raise LoadError(f"option.runner=fused cannot serve this model: {objection}")
        try:
            return self._checked(FlatRunner, max_rows)
        except LoadError as reason:
            raise LoadError(
                f"the architecture {self._checkpoint.config.model_type!r} is not supported: {reason}"
            ) from reason

    def _checked(self, build: Callable[[Any, Kernels[Any], int, Report], Runner], max_rows: int) -> Runner:
        model, self._model = self._model, None
        self._peers.shard(model)
        kernels = make_kernels(self._device, self.weight_dtype, self._request, model.num_parameters())
        runner = build(model, kernels, max_rows, self._report)
        self._report(LoadProgress("compiling and checking kernels"))
        tolerance = TOLERANCE[kernels.dtype]
        error = self._peers.largest(self.probe.error(runner))
        if error > tolerance and kernels.cache_dtype != kernels.dtype:
            log.info("A 16-bit cache moves this model's logits by %.1f%%; trying float32", error * 100)
            kernels.cache_dtype = kernels.dtype
            error = self._peers.largest(self.probe.error(runner))
        if error > tolerance:
            hint = "" if kernels.dtype == torch.float32 else "; if rounding is the cause, option.dtype=fp32 avoids it"
            raise LoadError(
                f"its logits differ from the stock forward's by {error:.1%} (allowed: {tolerance:.0%}){hint}"
            )
        log.info("The %s runner's logits are within %.3f%% of the stock forward's", runner.name, error * 100)
        return runner
