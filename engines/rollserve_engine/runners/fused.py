"""The fast path: replays the program that `modeling` records. On a CPU, all the layers are two native calls."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from ..generation.backend import Report
from ..kernels.interface import PagedCache, in_order
from ..metadata.description import Description
from ..modeling.decoder import Decoder
from ..modeling.packing import Packer
from ..modeling.program import Attend
from .base import Batch, PagedRunner


class FusedRunner(PagedRunner):
    name = "fused"

    def __init__(
        self, description: Description, weights: Mapping[str, Tensor], packer: Packer, max_rows: int, report: Report
    ) -> None:
        self.kernels = packer.kernels
        self._decoder = Decoder(description, weights, packer, max_rows, report)
        self._program = program = self._decoder.program
        attentions = program.attentions
        self.cache_shapes = [attention.cache_shape for attention in attentions if attention.shared_with is None]
        self.short_rope_length = next((rope.short_length for rope in program.rotary_tables), None)
        # All that the program reads after the last attention.
        self._carried = *program.carried.values(), attentions[-1].out

    def attach(self, cache: PagedCache[Any]) -> None:
        ops: list[Any] = []
        layer = end = 0
        for op in self._program.ops:
            if isinstance(op, Attend):
                # Layers that share another's keys and values come last. They store them again, which changes nothing.
                ops += cache.attend(layer if op.shared_with is None else op.shared_with, *op[:5])
                layer, end = layer + 1, len(ops)
            else:
                ops.append(op)
        self._cache = cache
        self._through_attention, self._after_attention = map(self.kernels.program, (ops[:end], ops[end:]))
        self._graphs: Callable[[], None] | None = None

    def capture_cuda_graphs(self, max_sequences: int) -> None:
        """Capture the layers as CUDA graphs, if the cache supports that. `attach` undoes this."""
        run = in_order([self._through_attention, self._after_attention])
        self._graphs = self._cache.record(run, self._program.rows, self._program.max_rows, max_sequences)

    def forward(self, batch: Batch) -> Tensor:
        program, wanted = self._program, len(batch.logit_rows)
        end = max(span.start + span.length for span in batch.spans)
        self._decoder.embed(
            batch.token_ids, batch.positions, end, batch.long_rope_rows if self.short_rope_length else ()
        )
        self._cache.begin_step(batch.spans)
        if self._graphs:
            self._graphs()
            return self._decoder.logits(program.normed.index_select(0, batch.logit_rows))
        self._through_attention()
        # Rows no longer mix, so those of a prompt that give no logits are done.
        if wanted < len(batch.token_ids):
            for buffer in self._carried:
                buffer[:wanted] = buffer.index_select(0, batch.logit_rows)
            program.rows.value = wanted
            program.packer.keep_logit_rows()
        if wanted:
            self._after_attention()
        return self._decoder.logits(program.normed[:wanted])
