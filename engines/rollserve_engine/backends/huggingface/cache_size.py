"""How long a sequence may be, and how large the cache."""

import logging
import math
from operator import itemgetter

import torch

from ...generation.backend import LoadError
from ...generation.scheduling.sliding_window import most_window_blocks
from ...kernels.interface import BLOCK_SIZE
from ...metadata.architectures import Config, rope_length_cap
from ...metadata.context import stated_context
from ...metadata.machine import available_memory
from ...protocol.config import EngineConfig
from ...runners.base import PagedRunner, Runner
from ...runners.cache import CacheSize
from ...runners.tensor_parallel import TensorParallelGroup

log = logging.getLogger(__name__)

DEFAULT_CONTEXT = 2048  # for a model whose config gives no limit
# The rest of a computer's free memory is left to other programs and to the steps themselves.
CPU_CACHE_SHARE = 0.5
GPU_STEP_RESERVE = 2 << 30
SMALLEST_STEP = 256 << 20  # A cache that is asked for, or that the budget has counted on, may leave only this.
CUDA_CONTEXT = 500 << 20  # what a process holds of a card beside torch's tensors
SLOTS_PER_SEQUENCE = 4  # of recurrent state: its own, and checkpoints


class NoRoomForCache(LoadError, MemoryError):
    pass


def _context_length(text_config: Config, config: EngineConfig, runner: Runner) -> int:
    length = stated_context(text_config) or config.max_length or DEFAULT_CONTEXT
    rope_cap = None if runner.short_rope_length else rope_length_cap(text_config)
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


def _gpu_bytes(gpu: torch.device, config: EngineConfig) -> tuple[int, int]:
    """The most that a cache could take, and what it takes unless it is told otherwise."""
    free, total = torch.cuda.mem_get_info(gpu)
    allowed = int(total * config.gpu_memory_utilization) - torch.cuda.memory_reserved(gpu) - CUDA_CONTEXT
    return free - SMALLEST_STEP, min(free - GPU_STEP_RESERVE, allowed)


def _free_bytes(config: EngineConfig, runner: Runner) -> tuple[int, float]:
    """And the share of them that the cache takes unless it is told otherwise."""
    kernels, budgeted = runner.kernels, math.inf if config.free_memory is None else config.free_memory
    if kernels.device.type != "cuda":
        return int(min(available_memory(), budgeted)), config.memory_share * CPU_CACHE_SHARE
    torch.cuda.empty_cache()
    gpus, parts = [kernels.device], 1.0
    if isinstance(runner, PagedRunner):  # Each GPU holds an equal number of layers, so the fullest one decides.
        layers = len(runner.cache_layout.attention) or 1
        gpus = [device for device in kernels.devices if device.type == "cuda"]
        parts = layers / -(-layers // len(gpus))
    most, usual = (min(sizes) * parts for sizes in zip(*(_gpu_bytes(gpu, config) for gpu in gpus), strict=True))
    return int(most), max(0, min(usual * config.memory_share, budgeted)) / max(most, 1)


def _divide(room: int, block_bytes: int, window_bytes: int, one_sequence: int, windows: int) -> int:
    """How many blocks fit beside those of the sliding windows, of which more than `windows` would be of no use.

    With little room, short sequences need as many of one kind as of the other. A long one gets up to half of it.
    """
    full_bytes = max(block_bytes - window_bytes, 1)
    beside_windows = (room - windows * window_bytes) // full_bytes
    return max(room // max(block_bytes, 1), beside_windows, min(one_sequence, room // 2 // full_bytes))


def _cache_size(config: EngineConfig, runner: Runner, max_length: int, per_window: int) -> CacheSize:
    """`per_window` is the most blocks that one sequence's sliding windows take, if they have blocks of their own."""
    (free, share), sizes = _free_bytes(config, runner), runner.cache_bytes()
    free -= sizes.per_sequence * config.max_batch_size
    slots = 0
    if sizes.per_state:
        slots = max(1, min(SLOTS_PER_SEQUENCE * config.max_batch_size, int(free * share) // 2 // sizes.per_state))
    block_bytes, window_bytes = sizes.per_token * BLOCK_SIZE, sizes.per_window_token * BLOCK_SIZE * bool(per_window)
    windows = (config.max_batch_size + 1) * per_window  # The one more is for the prefix cache.

    if config.cache_tokens:
        size = CacheSize(blocks := -(-config.cache_tokens // BLOCK_SIZE), min(blocks, windows), slots)
        needed = blocks * (block_bytes - window_bytes) + size.window_blocks * window_bytes + slots * sizes.per_state
        if needed > free:
            raise NoRoomForCache(
                f"option.kv_cache_tokens={config.cache_tokens} needs {needed / 1e6:.0f} MB, "
                f"but {max(free, 0) / 1e6:.0f} MB are free"
            )
        return size
    room = max(int(free * share) - slots * sizes.per_state, min(free, config.min_cache_tokens * sizes.per_token))
    one_sequence = -(-max_length // BLOCK_SIZE)
    blocks = _divide(room, block_bytes, window_bytes, one_sequence, windows)
    blocks = min(blocks, config.max_batch_size * one_sequence)
    window_blocks = min(blocks, windows, (room - blocks * (block_bytes - window_bytes)) // max(window_bytes, 1))
    if window_blocks < min(blocks, per_window):  # Not even one window fits, so no sequence will outgrow it.
        blocks, window_blocks = room // block_bytes, 0
    if blocks < 1:
        raise NoRoomForCache(
            f"after the weights, {max(free, 0) / 1e6:.0f} MB are free: too little for a key-value cache"
        )
    return CacheSize(blocks, window_blocks, slots)


def size_cache(
    config: EngineConfig, text_config: Config, runner: Runner, tp_group: TensorParallelGroup, max_chunk: int
) -> tuple[CacheSize, int]:
    """The cache, and the length that it allows."""
    max_length = _context_length(text_config, config, runner)
    sides = 1 if runner.decoder_start is None else 2  # An encoder-decoder's prompt and output may each be that long.
    window = runner.cache_layout.window if isinstance(runner, PagedRunner) and config.trims_windows else None
    per_window = most_window_blocks(window, max_chunk, BLOCK_SIZE) if window and window < max_length else 0
    own = _cache_size(config, runner, max_length * sides, per_window)
    size = CacheSize(*(-int(tp_group.all_reduce_max(-count)) for count in own))
    cached = size.blocks * BLOCK_SIZE // sides
    if cached < max_length:
        log.warning("Sequences are limited to %d tokens, not %d: the cache holds no more", cached, max_length)
    return size, min(cached, max_length)
