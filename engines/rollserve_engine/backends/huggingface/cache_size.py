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

UNSTATED_CONTEXT = 2048
LENGTH_FIELDS = ("max_position_embeddings", "max_seq_len", "max_decoder_position_embeddings")
# The rest of a computer's free memory is left to other programs and to the steps themselves.
CPU_CACHE_SHARE = 0.5
GPU_STEP_RESERVE = 2 << 30


def _context_length(config: Any, request: EngineConfig, runner: Runner) -> int:
    text_config = config.get_text_config()
    stated = (getattr(text_config, name, None) or 0 for name in LENGTH_FIELDS)
    length = next((value for value in stated if value > 0), request.max_length or UNSTATED_CONTEXT)
    limits = {
        "that is the model's own limit": length,
        "its RoPE type changes every position's encoding beyond that": rope_length_cap(text_config.to_dict()),
        "its sliding window is applied only through a mask": runner.length_cap,
    }
    reason, limit = min(((reason, value) for reason, value in limits.items() if value), key=itemgetter(1))
    wanted = request.max_length or length
    if limit < wanted:
        log.warning("Sequences are limited to %d tokens, not %d: %s", limit, wanted, reason)
    return int(min(limit, wanted))


def _gpu_room(gpu: torch.device, request: EngineConfig) -> int:
    free, total = torch.cuda.mem_get_info(gpu)
    return free - max(GPU_STEP_RESERVE, int(total * (1 - request.gpu_memory_utilization)))


def _cache_blocks(request: EngineConfig, runner: Runner, max_length: int) -> int:
    kernels, footprint = runner.kernels, runner.footprint()
    block_bytes = footprint.per_token * BLOCK_SIZE
    if kernels.device.type == "cuda":
        torch.cuda.empty_cache()
        if isinstance(runner, PagedRunner):
            # Each GPU holds an equal run of layers, so the fullest one decides.
            layers = len(runner.cache_shapes)
            gpus = [device for device in kernels.devices if device.type == "cuda"]
            room = min(_gpu_room(gpu, request) for gpu in gpus) * layers // -(-layers // len(gpus))
        else:
            room = _gpu_room(kernels.device, request)
        share = request.memory_share
    else:
        room, share = available_memory(), request.memory_share * CPU_CACHE_SHARE
    room -= footprint.per_sequence * request.max_batch_size

    if request.cache_tokens:
        blocks = -(-request.cache_tokens // BLOCK_SIZE)
        if blocks * block_bytes > room:
            raise LoadError(
                f"option.kv_cache_tokens={request.cache_tokens} needs {blocks * block_bytes / 1e6:.0f} MB, "
                f"but {max(room, 0) / 1e6:.0f} MB are free"
            )
        return blocks
    blocks = min(int(room * share) // block_bytes, request.max_batch_size * -(-max_length // BLOCK_SIZE))
    if blocks < 1:
        raise LoadError(f"after the weights, {max(room, 0) / 1e6:.0f} MB are free: too little for a key-value cache")
    return blocks


def size_cache(request: EngineConfig, config: Any, runner: Runner, tp_group: TensorParallelGroup) -> tuple[int, int]:
    """The number of blocks, and the length that they allow."""
    max_length = _context_length(config, request, runner)
    sides = 1 if runner.decoder_start is None else 2  # An encoder-decoder's prompt and output may each be that long.
    blocks = -int(tp_group.largest(-_cache_blocks(request, runner, max_length * sides)))
    held = blocks * BLOCK_SIZE // sides
    if held < max_length:
        log.warning("Sequences are limited to %d tokens, not %d: the cache holds no more", held, max_length)
    return blocks, min(held, max_length)
