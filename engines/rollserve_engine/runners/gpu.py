"""What a load on a GPU adds: the Triton kernels if they work here, a warm-up, and CUDA graphs."""

import logging
from typing import Any

import torch

from ..generation.backend import LoadError, Report
from ..generation.sequence import Chunk
from ..kernels.interface import BLOCK_SIZE, Kernels
from ..kernels.reference import TorchCache
from ..protocol.config import EngineConfig
from ..protocol.control import LoadProgress
from .base import PagedRunner, flatten
from .cache import RunnerCache
from .checking import TOLERANCE
from .fused import FusedRunner
from .probe import Probe
from .tensor_parallel import TensorParallelGroup

log = logging.getLogger(__name__)


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def wants_triton(device: torch.device, config: EngineConfig) -> bool:
    return is_gpu(device) and not config.split_over


def triton_kernels(device: torch.device, dtype: torch.dtype) -> Kernels[Any]:
    from ..kernels.cuda.kernels import TritonKernels

    return TritonKernels(device, dtype)


def warn_triton_disabled(reason: str) -> None:
    log.warning("The Triton kernels are disabled, and torch's are several times slower: %s", reason)


def triton_works(device: torch.device, tp_group: TensorParallelGroup) -> bool:
    """Asked before any weight is packed, so that a missing compiler does not cost a second load."""
    reason = None
    try:
        from ..kernels.cuda.kernels import TritonKernels

        TritonKernels(device, torch.float32).check_launch()
    except Exception as error:
        needs = "it needs a C compiler, Python's headers and a folder that it can write to"
        reason = f"Triton does not run here ({needs}): {type(error).__name__}: {error}"
    if tp_group.all_reduce_max(reason is not None):
        warn_triton_disabled(reason or "Triton does not run on another rank")
        return False
    return True


def prepare(runner: PagedRunner, cache: RunnerCache, probe: Probe, config: EngineConfig, report: Report) -> bool:
    """Run each kind of step once, so that no request waits for a compiler. Returns whether steps are now graphs."""
    report(LoadProgress("warming up"))
    _run_trial_steps(runner, probe)
    if config.cuda_graphs and config.lora:
        log.warning("CUDA graphs are not recorded under option.enable_lora, since each step has its own adapters")
    one_gpu = config.ranks == 1 and not config.split_over
    if not (config.cuda_graphs and one_gpu and isinstance(runner, FusedRunner)):
        return False
    if any(isinstance(part, TorchCache) for part in cache.paged.values()):
        return False
    if cache.states:
        log.warning("CUDA graphs are not recorded for recurrent layers, which run on torch's kernels")
        return False
    if probe.has_experts:
        log.warning("CUDA graphs are not recorded for a mixture of experts, since each step chooses its own")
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
