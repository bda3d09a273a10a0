"""A server's blocks on our kernels: hidden states in, and hidden states out."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ....generation.backend import LoadError
from ....generation.sequence import Chunk
from ....kernels.interface import Kernels
from ....metadata.description import Description
from ....metadata.families import describe
from ....modeling.blocks import record_blocks
from ....modeling.packing import Packer
from ....modeling.program import Program
from ....runners.cache import CacheSize, RunnerCache
from ....runners.fused import bind
from ....runners.probe import BLOCKS_EACH, STEPS
from ....weights.dense import all_lazy
from .checking import build_checked, relative_error, require_agreement
from .reference import Reference
from .weights import FourBitPacker, read_part

log = logging.getLogger(__name__)

MAX_ROWS = 320  # a client's chunk of a prompt, beside the others' steps
KEPT_PROGRAMS = 64
RESIDUAL_ROUNDING = 8  # in units of the last place. It hides a block's share, where that is far the smaller.


class BlockRunner:
    def __init__(
        self,
        description: Description,
        weights: Mapping[str, Tensor],
        packer: Packer,
        blocks: range,
        width: int,
        on_block: Callable[[int], None],
    ) -> None:
        self.kernels, self.blocks, self.width = packer.kernels, blocks, width
        self._program = Program(packer, width, MAX_ROWS)
        self._ops = record_blocks(self._program, description, weights, blocks, on_block)
        self.cache_layout = self._program.cache_layout

    def allocate(self, size: CacheSize) -> None:
        self.cache = cache = RunnerCache(self.kernels, self.cache_layout, size)
        bound = {block: [one for op in ops for one in bind(op, cache)] for block, ops in self._ops.items()}
        self._program_of = lru_cache(KEPT_PROGRAMS)(
            lambda blocks: self.kernels.program([op for block in blocks for op in bound[block]])
        )

    def forward(self, blocks: range, chunks: Sequence[Chunk], states: Tensor) -> Tensor:
        """Through some of its blocks. The states are [rows, width]. Of a chunk's tokens only the count matters."""
        program, residual = self._program, self._program.residual[: len(states)]
        program.rows.value = len(states)
        residual.copy_(states)
        places = [place for chunk in chunks for place in range(chunk.start, chunk.start + len(chunk.tokens))]
        positions = torch.tensor(places, device=self.kernels.device)
        for tables in program.rotary_tables.values():
            tables.select(positions, chunks)
        self.cache.begin_step(chunks)
        self._program_of(blocks)()
        return residual.to("cpu", copy=True)


def _in_steps(runner: BlockRunner, block: int, inputs: Tensor) -> Tensor:
    """One block's output for two prompts, which are fed in chunks and have their cache blocks out of order."""
    tables = [list(range(first, 2 * BLOCKS_EACH, 2))[::-1] for first in range(2)]
    done, outputs = [0, 0], torch.empty_like(inputs)
    for lengths in STEPS:
        chunks = [Chunk(row, [0] * length, done[row], tables[row], 0) for row, length in enumerate(lengths)]
        given = torch.cat([inputs[row, done[row] :][:length] for row, length in enumerate(lengths)])
        for row, own in enumerate(runner.forward(range(block, block + 1), chunks, given).split(lengths)):
            outputs[row, done[row] :][: len(own)] = own
            done[row] += len(own)
    return outputs


def _check(runner: BlockRunner, description: Description, states: Mapping[int, Tensor], has_codes: bool) -> None:
    """Each block is given transformers' input, so that no error hides behind another's, and none is amplified."""
    runner.allocate(CacheSize(2 * BLOCKS_EACH, state_slots=2))
    errors, rounding = [], RESIDUAL_ROUNDING * torch.finfo(runner.kernels.dtype).eps
    for block in runner.blocks:
        given, expected = states[block], states[block + 1]
        scale = (expected - given).norm(dim=-1) + rounding * expected.norm(dim=-1)
        has_experts = description.layers[block].experts is not None
        errors.append(relative_error(_in_steps(runner, block, given), expected, scale, has_experts=has_experts))
        require_agreement(f"the output of block {block}", errors[-1], runner.kernels, has_codes=has_codes)
    log.info("Each block's output is within %.3f%% of transformers'", max(errors) * 100)


def load_blocks(
    path: Path,
    reference: Reference,
    first: int,
    blocks: range,
    device: torch.device,
    threads: int,
    int8: bool = False,
    on_block: Callable[[int], None] = lambda block: None,
) -> BlockRunner:
    """The reference covers these blocks, and begins with block `first`."""
    description, states = describe(reference.config), dict(enumerate(reference.states, first))
    is_lazy = reference.quantized or reference.int4

    def build(kernels: Kernels[Any]) -> BlockRunner:
        weights = read_part(path, blocks)
        packer = FourBitPacker(kernels, threads) if reference.int4 else Packer(kernels)
        width = states[first].shape[-1]
        runner = BlockRunner(description, all_lazy(weights) if is_lazy else weights, packer, blocks, width, on_block)
        try:
            _check(runner, description, states, int8 or is_lazy)
        except LoadError as error:
            if kernels.cache_dtype == kernels.dtype:
                raise
            log.info("With a 16-bit cache %s; trying float32", error)
            kernels.cache_dtype = kernels.dtype
            _check(runner, description, states, int8 or is_lazy)
        return runner

    return build_checked(build, device, torch.int8 if int8 else reference.weight_dtype, threads)
