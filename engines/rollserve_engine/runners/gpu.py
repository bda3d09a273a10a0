"""What a load on a GPU adds: the Triton kernels if they work here, a warm-up, and CUDA graphs."""

import logging
from typing import Any

import torch

from ..generation.backend import LoadError, Report
from ..generation.sequence import Chunk
from ..kernels.interface import BLOCK_SIZE, Kernels
from ..kernels.reference import TorchKernels
from ..metadata.machine import is_out_of_memory
from ..protocol.config import EngineConfig
from ..protocol.control import LoadProgress
from .base import PagedRunner, flatten
from .cache import CacheSize, RunnerCache
from .checking import TOLERANCE
from .fused import FusedRunner
from .probe import Probe
from .tensor_parallel import TensorParallelGroup

log = logging.getLogger(__name__)

AMPERE = (8, 0)  # the compute capability that Triton and bfloat16 need
# The rows of two steps. With those of the trial steps, they take every route that a product has.
LARGER_STEPS = (64, 80)


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else AMPERE


def _why_too_old(device: torch.device) -> str | None:
    if capability(device) >= AMPERE:
        return None
    return "Triton and bfloat16 need compute capability 8.0, and this GPU has {}.{}".format(*capability(device))


def usable_dtype(dtype: torch.dtype, device: torch.device, *, is_asked_for: bool) -> torch.dtype:
    if dtype != torch.bfloat16 or not (lack := _why_too_old(device)):
        return dtype
    if is_asked_for:
        raise LoadError(f"option.dtype=bf16 cannot be served: {lack}; set fp16 or fp32, or remove it")
    log.warning("The model runs in float16, which some models overflow: %s", lack)
    return torch.float16


def wants_triton(device: torch.device, config: EngineConfig) -> bool:
    return is_gpu(device) and not config.split_over


def triton_kernels(device: torch.device, dtype: torch.dtype) -> Kernels[Any]:
    if reason := _why_too_old(device):
        raise LoadError(reason)
    from ..kernels.cuda.kernels import TritonKernels

    return TritonKernels(device, dtype)


def warn_triton_disabled(reason: str) -> None:
    log.warning("The Triton kernels are disabled, and torch's are several times slower: %s", reason)


def _why_no_triton(device: torch.device) -> str | None:
    if reason := _why_too_old(device):
        return reason
    try:
        from ..kernels.cuda.kernels import TritonKernels

        TritonKernels(device, torch.float32).check_launch()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        needs = "it needs a C compiler, Python's headers and a folder that it can write to"
        return f"Triton does not run here ({needs}): {type(error).__name__}: {error}"
    return None


def triton_works(device: torch.device, tp_group: TensorParallelGroup) -> bool:
    """Asked before any weight is packed, so that a missing compiler does not cost a second load."""
    reason = _why_no_triton(device)
    if tp_group.all_reduce_max(reason is not None):
        warn_triton_disabled(reason or "Triton does not run on another rank")
        return False
    return True


def check_every_route(runner: PagedRunner, probe: Probe, max_rows: int, tp_group: TensorParallelGroup) -> None:
    """Codes and experts have a kernel for each size of step. This compiles them all, and raises if one is wrong."""
    runner.allocate(CacheSize(sequences := max(LARGER_STEPS) // BLOCK_SIZE, state_slots=sequences))
    errors = {"one token": _run_trial_steps(runner, probe)}
    for rows in sorted({min(rows, max_rows) for rows in LARGER_STEPS}):
        lengths = [min(BLOCK_SIZE, rows - first) for first in range(0, rows, BLOCK_SIZE)]
        chunks = [Chunk(id, probe.prompts[0][:length], 0, [id], length) for id, length in enumerate(lengths)]
        logits = runner.forward(flatten(chunks, runner.kernels.device)).float().cpu()
        errors[f"{rows} tokens"] = max(
            probe.deviation(own[None]) for own in logits.split(lengths) if len(own) == BLOCK_SIZE
        )
    for size, own in errors.items():
        if (error := tp_group.all_reduce_max(own)) > TOLERANCE[runner.kernels.dtype]:
            raise LoadError(f"in a step of {size}, its logits differ from transformers' by {error:.1%}")


def prepare(runner: PagedRunner, cache: RunnerCache, probe: Probe, config: EngineConfig, report: Report) -> bool:
    """Run each kind of step once, so that no request waits for a compiler. Returns whether steps are now graphs."""
    report(LoadProgress("warming up"))
    _run_trial_steps(runner, probe)
    if config.cuda_graphs and config.lora:
        log.warning("CUDA graphs are not recorded under option.enable_lora, since each step has its own adapters")
    one_gpu = config.ranks == 1 and not config.split_over
    if not (config.cuda_graphs and one_gpu and isinstance(runner, FusedRunner)):
        return False
    assert isinstance(runner.kernels, TorchKernels)
    if runner.kernels.waits_for_device:
        why = "torch's kernels, and experts that differ in format or in the order of their inputs, wait for the GPU"
        log.warning("CUDA graphs are not recorded: %s", why)
        return False
    report(LoadProgress("recording CUDA graphs"))
    try:
        runner.capture_cuda_graphs(config.max_batch_size)
        if (error := _run_trial_steps(runner, probe)) > TOLERANCE[runner.kernels.dtype]:
            raise LoadError(f"their logits differ from transformers' by {error:.1%}")
    except Exception as error:
        log.warning("CUDA graphs are disabled, so each step takes longer: %s", error)
        runner.attach(cache)
        return False
    return True


def _run_trial_steps(runner: PagedRunner, probe: Probe) -> float:
    """The deviation over a prefill and two decode steps. They use one block, since the cache may have no more."""
    tokens, logits = probe.prompts[0][:BLOCK_SIZE], []
    for start, end in ((0, BLOCK_SIZE - 2), (BLOCK_SIZE - 2, BLOCK_SIZE - 1), (BLOCK_SIZE - 1, BLOCK_SIZE)):
        chunk = Chunk(0, tokens[start:end], start, [0], end - start)
        logits.append(runner.forward(flatten([chunk], runner.kernels.device)).float().cpu())
    return probe.deviation(torch.cat(logits)[None])
