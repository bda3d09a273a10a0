"""How long a sequence may be, and how large the cache."""

import logging
from operator import itemgetter
from typing import Any

import torch

from ...generation.backend import LoadError
from ...kernels.interface import BLOCK_SIZE
from ...metadata.architectures import rope_length_cap
from ...metadata.machine import available_memory
from ...protocol.config import EngineConfig
from ...runners.base import PagedRunner, Runner
from ...runners.tensor_parallel import TensorParallelGroup

log = logging.getLogger(__name__)

DEFAULT_CONTEXT = 2048  # for a model whose config gives no limit
LENGTH_FIELDS = ("max_position_embeddings", "max_seq_len", "max_decoder_position_embeddings")
# The rest of a computer's free memory is left to other programs and to the steps themselves.
CPU_CACHE_SHARE = 0.5
GPU_STEP_RESERVE = 2 << 30


def _context_length(model_config: Any, config: EngineConfig, runner: Runner) -> int:
    text_config = model_config.get_text_config()
    stated = (getattr(text_config, name, None) or 0 for name in LENGTH_FIELDS)
    length = next((value for value in stated if value > 0), config.max_length or DEFAULT_CONTEXT)
    rope_cap = None if runner.short_rope_length else rope_length_cap(text_config.to_dict())
    limits = {
        "that is the model's own limit": length,
        "its RoPE type changes every position's encoding beyond that": rope_cap,
        "its sliding window is applied only through a mask": runner.length_cap,
    }
    reason, limit = min(((reason, value) for reason, value in limits.items() if value), key=itemgetter(1))
    wanted = config.max_length or length
    if limit < wanted:
        log.warning("Sequences are limited to %d tokens, not %d: %s", limit, wanted, reason)
    return int(min(limit, wanted))


def _gpu_free_bytes(gpu: torch.device, config: EngineConfig) -> int:
    free, total = torch.cuda.mem_get_info(gpu)
    return free - max(GPU_STEP_RESERVE, int(total * (1 - config.gpu_memory_utilization)))


def _cache_blocks(config: EngineConfig, runner: Runner, max_length: int) -> int:
    kernels, cache_bytes = runner.kernels, runner.cache_bytes()
    block_bytes = cache_bytes.per_token * BLOCK_SIZE
    if kernels.device.type == "cuda":
        torch.cuda.empty_cache()
        if isinstance(runner, PagedRunner):
            # Each GPU holds an equal number of layers, so the fullest one decides.
            layers = len(runner.cache_shapes)
            gpus = [device for device in kernels.devices if device.type == "cuda"]
            free = min(_gpu_free_bytes(gpu, config) for gpu in gpus) * layers // -(-layers // len(gpus))
        else:
            free = _gpu_free_bytes(kernels.device, config)
        share = config.memory_share
    else:
        free, share = available_memory(), config.memory_share * CPU_CACHE_SHARE
    free -= cache_bytes.per_sequence * config.max_batch_size

    if config.cache_tokens:
        blocks = -(-config.cache_tokens // BLOCK_SIZE)
        if blocks * block_bytes > free:
            raise LoadError(
                f"option.kv_cache_tokens={config.cache_tokens} needs {blocks * block_bytes / 1e6:.0f} MB, "
                f"but {max(free, 0) / 1e6:.0f} MB are free"
            )
        return blocks
    blocks = min(int(free * share) // block_bytes, config.max_batch_size * -(-max_length // BLOCK_SIZE))
    if blocks < 1:
        raise LoadError(f"after the weights, {max(free, 0) / 1e6:.0f} MB are free: too little for a key-value cache")
    return blocks


def size_cache(
    config: EngineConfig, model_config: Any, runner: Runner, tp_group: TensorParallelGroup
) -> tuple[int, int]:
    """The number of blocks, and the length that they allow."""
    max_length = _context_length(model_config, config, runner)
    sides = 1 if runner.decoder_start is None else 2  # An encoder-decoder's prompt and output may each be that long.
    blocks = -int(tp_group.all_reduce_max(-_cache_blocks(config, runner, max_length * sides)))
    cached = blocks * BLOCK_SIZE // sides
    if cached < max_length:
        log.warning("Sequences are limited to %d tokens, not %d: the cache holds no more", cached, max_length)
    return blocks, min(cached, max_length)
