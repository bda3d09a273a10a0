"""The fast path: replays the program that `modeling` records. On a CPU, all the layers are two native calls."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from ..generation.backend import Report
from ..kernels.interface import in_order
from ..metadata.description import Description
from ..modeling.decoder import Decoder
from ..modeling.packing import Packer
from ..modeling.program import Attend, CacheCall
from .base import Batch, PagedRunner, StateLost
from .cache import RunnerCache


def bind(op: Any, cache: RunnerCache) -> list[Any]:
    if not isinstance(op, CacheCall):
        return [op]
    if isinstance(op.arguments, Attend):
        return cache.attend(op.layer, *op.arguments)
    assert cache.states
    return cache.states.gated_delta(op.layer, *op.arguments)


class FusedRunner(PagedRunner):
    name = "fused"

    def __init__(
        self, description: Description, weights: Mapping[str, Tensor], packer: Packer, max_rows: int, report: Report
    ) -> None:
        self.kernels = packer.kernels
        self._decoder = Decoder(description, weights, packer, max_rows, report)
        self._program = program = self._decoder.program
        self.cache_layout, self.packed = program.cache_layout, self._decoder.packed
        self.short_rope_length = next((rope.short_length for rope in program.rotary_tables), None)

    def attach(self, cache: RunnerCache) -> None:
        ops, cut = self._program.ops, self._program.mixing_ops
        self._cache = cache
        self._through_attention, self._after_attention = (
            self.kernels.program([bound for op in part for bound in bind(op, cache)]) for part in (ops[:cut], ops[cut:])
        )
        self._graphs: Callable[[], None] | None = None

    def capture_cuda_graphs(self, max_sequences: int) -> None:
        """Capture the layers as CUDA graphs, if the cache supports that. `attach` undoes this."""
        run = in_order([self._through_attention, self._after_attention])
        self._graphs = self._cache.record(run, self._program.rows, self._program.max_rows, max_sequences)

    def forward(self, batch: Batch) -> Tensor:
        self._decoder.embed(batch.token_ids, batch.positions, batch.chunks)
        self._cache.begin_step(batch.chunks)
        try:
            return self._run(batch)
        except Exception as error:
            if self._cache.states:
                raise StateLost(f"{type(error).__name__}: {error}") from error
            raise

    def _run(self, batch: Batch) -> Tensor:
        program, wanted = self._program, len(batch.logit_rows)
        if self._graphs:
            self._graphs()
            return self._decoder.logits(program.normed.index_select(0, batch.logit_rows))
        self._through_attention()
        # Rows no longer mix, so those of a prompt that give no logits are done.
        if wanted < len(batch.token_ids):
            for buffer in program.carried.values():
                buffer[:wanted] = buffer.index_select(0, batch.logit_rows)
            program.rows.value = wanted
            program.packer.keep_logit_rows()
        if wanted:
            self._after_attention()
        return self._decoder.logits(program.normed[:wanted])
