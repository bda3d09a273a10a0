"""Builds the fastest runner that agrees with transformers' forward."""

import gc
import logging
import weakref
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor

from ..generation.backend import LoadError, Report
from ..kernels.interface import Kernels
from ..kernels.lazy_tensor import LazyTensor
from ..kernels.reference import TorchKernels
from ..kernels.split import SplitKernels
from ..metadata.families import declared_unsupported_reason, describe
from ..metadata.machine import is_out_of_memory
from ..metadata.quantization.int4 import int4_scheme
from ..metadata.roles import Role
from ..modeling.packing import Packer
from ..protocol.config import EngineConfig
from ..protocol.control import LoadProgress
from ..weights.dense import all_lazy
from ..weights.widening import WidenedMatrix
from . import flat, gpu
from .base import DTYPES, PagedRunner, Runner
from .checking import TOLERANCE, RunnerCheck, rounding_hint
from .checkpoint import Checkpoint
from .fallback import calibration
from .fallback.runner import FallbackRunner
from .fused import FusedRunner
from .matrices import code_bits, held_bytes, log_dequantized, replace_dense_matrices, widen
from .packed_weight import pack_in_place
from .probe import STEPS, Probe
from .tensor_parallel import RowParallelPacker, TensorParallelGroup

log = logging.getLogger(__name__)

NO_CODES = "torch's kernels cannot multiply codes"


def choose_dtype(name: str, stored: torch.dtype, device: torch.device) -> torch.dtype:
    wanted = DTYPES.get(name, stored)
    if not gpu.is_gpu(device) and wanted != stored and wanted.itemsize == stored.itemsize:
        log.info("option.dtype=%s: the weights stay %s, which is as small and loses nothing", name, stored)
        return stored
    return gpu.usable_dtype(wanted, device, is_asked_for=name in DTYPES)


def make_kernels(
    device: torch.device,
    weight_dtype: torch.dtype,
    config: EngineConfig,
    total_weights: int,
    *,
    fixed_point: bool = False,
) -> Kernels[Any]:
    if config.split_over:
        return SplitKernels([device, *map(torch.device, config.split_over)], weight_dtype, total_weights)
    if gpu.is_gpu(device):
        return TorchKernels(device, weight_dtype)
    from ..kernels.cpu.kernels import CpuKernels

    return CpuKernels(torch.int8 if config.int8 else weight_dtype, config.threads, fixed_point=fixed_point)


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, LoadError) else f"{type(error).__name__}: {error}"


def _fused_unsupported_reason(model: Any) -> str | None:
    if not type(model).__module__.startswith("transformers.models."):
        return "the model runs code of its own"
    return declared_unsupported_reason(model.config)


class Loader:
    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Any,
        config: EngineConfig,
        device: torch.device,
        report: Report,
        tp_group: TensorParallelGroup,
    ) -> None:
        self._tokenizer, self._tp_group = tokenizer, tp_group
        self._checkpoint, self._config, self._device, self._report = checkpoint, config, device, report
        self._adapter = checkpoint.adapter
        self._on_gpu = gpu.is_gpu(device)
        self._triton = gpu.wants_triton(device, config) and gpu.triton_works(device, tp_group)
        self.int8 = config.int8 and not self._on_gpu  # The CPU's kernels do that rounding themselves.
        report(LoadProgress("opening the weights"))
        # An adapter is merged in the precision that the model is opened in.
        self._open_as = torch.float32 if self._adapter and config.dtype == "fp32" else None
        self._keeps_codes = self._triton if self._on_gpu else not config.split_over
        asked = "int4" if config.int4 else "int8" if config.int8 and self._on_gpu else None
        self._rounds_to = asked if self._keeps_codes else None
        if asked and not self._rounds_to:
            log.warning("option.quantize is not applied: %s", NO_CODES)
        # Opened whole, a model has its experts copied into stacks, for which no one rank need have room.
        self._lazy = bool(self._rounds_to) or checkpoint.quantization is not None or config.ranks > 1
        model = checkpoint.open_for_runner(self._open_as, lazily=self._lazy)
        self.generation_config, self.parameters = model.generation_config, int(model.num_parameters())
        self._vector_dtype = model.get_input_embeddings().weight.dtype
        stored = checkpoint.matrix_dtype() if self._lazy else self._vector_dtype
        self.weight_dtype = choose_dtype(config.dtype, stored, device)
        try:
            self._record_reference(model)
        except RuntimeError as error:
            if stored == torch.float32 or self._lazy:
                raise
            log.info("The model's own forward does not mix precisions (%s); checking against a float32 copy", error)
            self._record_reference(checkpoint.open_for_runner(torch.float32))
            self._model = None
        if self._code_bits and not self._keeps_codes:
            self._give_up_codes()

    def _give_up_codes(self) -> None:
        self._keeps_codes, self.weight_bytes = False, self.parameters * self.weight_dtype.itemsize
        log_dequantized(self.weight_bytes // self._config.ranks, f"since {NO_CODES}")

    def _record_reference(self, model: Any) -> None:
        """Merge the adapter, and record the logits that a runner must match."""
        if self._adapter:
            self._report(LoadProgress("merging the adapter"))
            size = self._adapter.dequantize_targets(model, self.weight_dtype)
            log_dequantized(size if self._checkpoint.quantization else 0, "where the adapter is merged into them")
            wrapped = self._adapter.attach(model)
            unmerged = self._probe(model, self._tokenizer)
            model = self._adapter.merge(wrapped)
            self.probe = self._probe(model, self._tokenizer)
            error = unmerged.deviation(self.probe.expected)
            if error > TOLERANCE[self.weight_dtype]:
                hint = rounding_hint(self.weight_dtype)
                raise LoadError(f"merging the adapter changes its logits by {error:.1%}{hint}")
            log.info("The merged adapter's logits are within %.3f%% of PEFT's", error * 100)
        self._inspect(model)
        self._model = self._quantized(model)
        self._code_bits = code_bits(model)
        dense_size = 1 if self.int8 else self.weight_dtype.itemsize
        self.weight_bytes = held_bytes(model, dense_size) if self._keeps_codes else self.parameters * dense_size
        if self._rounds_to or not self._adapter:
            self.probe = self._probe(model, self._tokenizer)

    def _probe(self, model: Any, tokenizer: Any = None) -> Probe:
        """Transformers' forward reads all the weights, so only rank 0 runs it."""
        return Probe(model, self.weight_dtype, self._report, tokenizer, judges=self._tp_group.rank == 0)

    def _inspect(self, model: Any) -> None:
        """Its weights are not yet rounded by `option.quantize`."""
        self._model_config = model.config.to_dict()
        self._unsupported_reasons = {"fused": _fused_unsupported_reason(model), "flat": flat.unsupported_reason(model)}
        if self._tp_group.size > 1 and not self._unsupported_reasons["flat"]:
            try:
                self._tp_group.check_can_shard(model)
            except LoadError as error:
                if self._unsupported_reasons["fused"] or self._config.runner == "flat":
                    raise
                self._unsupported_reasons["flat"] = str(error)

    def _quantized(self, model: Any) -> Any:
        """Apply `option.quantize` to each dense matrix. Nothing is read before a forward or a runner needs it."""
        if self._rounds_to:
            replace_dense_matrices(model, self._quantize)
        return model

    def _quantize(self, matrix: LazyTensor, name: str, role: Role, layer: int | None) -> Tensor:
        if self._rounds_to == "int8":
            shape = len(matrix), matrix.shape[1]
            source = WidenedMatrix(shape, lambda start, stop: cast(LazyTensor, matrix[start:stop]).dequantized())
            return matrix if role is Role.ROUTER else LazyTensor.of(source, matrix.dtype)
        from ..weights.int4 import RoundedMatrix

        scheme = int4_scheme(role, matrix.shape[1])
        return LazyTensor.of(RoundedMatrix(matrix, scheme, self._config.threads), matrix.dtype) if scheme else matrix

    def describe_weights(self) -> str:
        """As they are held."""
        dense = str(torch.int8 if self.int8 else self.weight_dtype).removeprefix("torch.")
        origin = self._checkpoint.quantization
        if not (self._code_bits and self._keeps_codes):
            return f"{dense} weights" + (f" (dequantized from {origin})" if self._code_bits else "")
        *narrower, widest = map(str, self._code_bits)
        bits = f"{', '.join(narrower)} and {widest}" if narrower else widest
        return f"{bits}-bit weights ({', '.join(filter(None, (origin, self._rounds_to)))})"

    @property
    def _check(self) -> RunnerCheck:
        has_codes = bool(self._code_bits) and self._keeps_codes and not self._on_gpu  # There no activation is rounded.
        return RunnerCheck(self.probe, self._tp_group, self._device, self.int8, has_codes)

    def _open(self, dtype: torch.dtype | None) -> Any:
        self._report(LoadProgress("opening the weights"))
        model = self._checkpoint.open_for_runner(dtype, lazily=self._lazy)
        if self._adapter:
            self._adapter.dequantize_targets(model, self.weight_dtype)
            model = self._adapter.merge(self._adapter.attach(model))
        return self._quantized(model)

    def _take_model(self) -> Any:
        """Packing frees a model's weights, so the next runner must open it again."""
        model, self._model = self._model, None
        return self._open(self._open_as) if model is None else model

    def build_runner(self, max_rows: int) -> Runner:
        max_rows = max(max_rows, *map(sum, STEPS))
        wanted, single_rank = self._config.runner, self._config.ranks == 1
        reason = None
        for name in (FusedRunner.name, flat.FlatRunner.name):
            if wanted not in ("auto", name):
                continue
            reason = self._unsupported_reasons[name]
            if reason is None:
                try:
                    runner = self._build_on_best_kernels(name, max_rows)
                    if self._config.int8_cache and self._device.type == "cpu":
                        self._check.try_int8_cache(runner)
                    return runner
                except Exception as error:
                    if is_out_of_memory(error):  # A slower runner would need no less.
                        raise
                    if not (single_rank or isinstance(error, LoadError)):
                        raise  # The other ranks may not have failed, so we cannot try the next runner together.
                    reason = _cause(error)
                    log.warning("The %s runner is disabled: %s", name, reason)
                gc.collect()  # A runner and its model refer to each other.
            elif name == "flat":
                log.info("The flat runner cannot serve this model: %s", reason)
            if wanted == name:
                raise LoadError(f"option.runner={wanted} cannot serve this model: {reason}")
        if not single_rank:
            reason = reason or "option.runner=fallback"
            raise LoadError(f"the fallback runner cannot be divided among ranks, and this model needs it: {reason}")
        if self._config.int8_cache:
            log.warning("option.kv_cache_dtype is not applied: the fallback runner uses the model's own cache")
        try:
            return self._build_fallback(max_rows)
        except LoadError as failure:
            raise LoadError(
                f"the architecture {self._checkpoint.config.model_type!r} is not supported: {failure}"
            ) from failure

    def _build_fallback(self, max_rows: int) -> FallbackRunner:
        # One GPU gains nothing from packing, and transformers knows which of a model's weights must stay float32.
        if not self._on_gpu or self._config.split_over:
            try:
                return self._calibrate(*self._pack_model(), max_rows)
            except LoadError as error:
                if self._config.split_over:
                    raise
                log.warning("Packed weights are disabled, and the model is held in float32: %s", error)
            gc.collect()
            self.weight_dtype, self.int8 = torch.float32, False
        self._model = None
        model = self._open(self.weight_dtype)
        if self._lazy:
            self._keeps_codes = False
            widen(model, self.weight_dtype, "for the fallback runner")
        model = model.to(self._device)
        return self._calibrate(model, TorchKernels(self._device, self.weight_dtype), max_rows)

    def _pack_model(self) -> tuple[Any, Kernels[Any]]:
        model = self._take_model()
        kernels = make_kernels(self._device, self.weight_dtype, self._config, self.parameters)
        pack_in_place(model, Packer(kernels), self._report)
        return model, kernels

    def _calibrate(self, model: Any, kernels: Kernels[Any], max_rows: int) -> FallbackRunner:
        runner = FallbackRunner(model, kernels, max_rows)
        try:
            error = calibration.calibrate(runner, self.probe, self._check.tolerance(kernels), self._report)
        except LoadError as failure:
            raise LoadError(f"{failure}{rounding_hint(kernels.dtype)}") from failure
        log.info("The fallback runner's logits are within %.3f%% of transformers'", error * 100)
        return runner

    @property
    def _fixed_point(self) -> bool:
        if self._on_gpu or self._config.split_over or self.int8 or self.weight_dtype.itemsize != 2:
            return False
        from ..kernels.cpu.jit.target import host_target
        from ..kernels.cpu.matmul.dot_products import integers_are_faster

        return not self._tp_group.all_reduce_max(not integers_are_faster(host_target()))

    def _build_on_best_kernels(self, name: str, max_rows: int) -> PagedRunner:
        if not (self._triton or self._fixed_point):
            return self._build_and_check(name, max_rows, fastest=False)
        try:
            return self._build_and_check(name, max_rows, fastest=True)
        except Exception as error:
            if is_out_of_memory(error) or (self._config.ranks > 1 and not isinstance(error, LoadError)):
                raise
            reason = _cause(error)
        gc.collect()
        runner = self._build_and_check(name, max_rows, fastest=False)
        # Only now is it clear that the kernels were at fault, and not the runner.
        if self._triton:
            gpu.warn_triton_disabled(reason)
            if self._code_bits:
                self._give_up_codes()
        else:
            log.warning("Fixed point is disabled, and float32 is slower on batches: %s", reason)
        return runner

    def _build_and_check(self, name: str, max_rows: int, *, fastest: bool) -> PagedRunner:
        """`fastest` takes the Triton kernels on a GPU, and fixed-point products on a CPU."""
        if fastest and self._triton:
            kernels = gpu.triton_kernels(self._device, self.weight_dtype)
        else:
            kernels = make_kernels(self._device, self.weight_dtype, self._config, self.parameters, fixed_point=fastest)
        runner = self._build(name, Packer(kernels, self._tp_group.collectives), max_rows)
        self._report(LoadProgress("compiling and checking kernels"))
        self._check.verify(runner, can_step_down=fastest)
        if fastest and self._triton and (self._code_bits or self.probe.has_experts):
            gpu.check_every_route(runner, self.probe, max_rows, self._tp_group)
        return runner

    def _build(self, name: str, packer: Packer, max_rows: int) -> PagedRunner:
        if name == flat.FlatRunner.name:
            model = self._take_model()
            packer = RowParallelPacker(packer, self._shard(model)) if packer.collectives else packer
            return flat.FlatRunner(model, packer, self._report)
        weights = self._take_model().state_dict() if self._adapter or self._rounds_to else self._stored_weights()
        return FusedRunner(describe(self._model_config), weights, packer, max_rows, self._report)

    def _stored_weights(self) -> Mapping[str, Tensor]:
        model = None if self._model is None else weakref.ref(self._model)
        self._model = None
        if model and model():  # The pages that its forward has read go only with its mapping.
            gc.collect()
        weights = self._checkpoint.weights()
        # As in the reference forward, a norm or a bias that is stored wider than the matrices is rounded.
        return {
            name: weight.to(self._vector_dtype) if weight.dim() == 1 else weight
            for name, weight in (all_lazy(weights) if self._lazy else weights).items()
        }

    def _shard(self, model: Any) -> dict[str, slice]:
        self._report(LoadProgress("importing DeepSpeed"))
        return self._tp_group.shard(model)
