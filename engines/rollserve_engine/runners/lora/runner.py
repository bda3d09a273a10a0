"""A fused or flat runner whose chunks may each name an adapter."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ...generation.sequence import Chunk
from ...kernels.low_rank import Factors
from ...metadata.vision import is_in_vision_tower
from ...protocol.sampling_params import LoraRequest
from ..base import Batch, PagedRunner
from ..cache import RunnerCache
from .files import read_factors
from .layers import LoadedAdapter, LoraLayers
from .targets import TargetModule


class LoraRunner(PagedRunner):
    """Its steps are never recorded as CUDA graphs, which would replay one step's choice of adapters."""

    def __init__(self, inner: PagedRunner, layers: LoraLayers, targets: Mapping[str, TargetModule]) -> None:
        self._inner, self._layers, self._targets = inner, layers, targets
        self.name, self.kernels, self.length_cap = inner.name, inner.kernels, inner.length_cap
        self.cache_layout, self.short_rope_length = inner.cache_layout, inner.short_rope_length
        self.held: dict[int, Any] = {}
        self._change_vision_tower: set[int] = set()

    def read(self, adapter: LoraRequest) -> LoadedAdapter:
        factors = read_factors(adapter, self._targets)
        if any(map(is_in_vision_tower, factors)):
            self._change_vision_tower.add(adapter.id)
        return self.hold(adapter.id, factors)

    def hold(self, id: int, factors: Mapping[str, Factors]) -> LoadedAdapter:
        return self._layers.hold(id, factors)

    def attach(self, cache: RunnerCache) -> None:
        self._inner.attach(cache)

    def why_refused(self, chunk: Chunk) -> str | None:
        if chunk.images and chunk.adapter in self._change_vision_tower:
            return "the adapter changes the vision tower, which only a merged checkpoint can do"
        return None

    def forward(self, batch: Batch) -> Tensor:
        layers, held = self._layers, self.held
        if reason := next(filter(None, map(self.why_refused, batch.chunks)), None):
            raise ValueError(reason)
        # The probe's chunks name no adapter, so the trial adapter is held under the id 0.
        chosen = [(held[chunk.adapter] if chunk.adapter else held.get(0), chunk) for chunk in batch.chunks]
        layers.token_rows.choose([(adapter, len(chunk.tokens)) for adapter, chunk in chosen])
        layers.logit_rows.choose([(adapter, chunk.logit_count) for adapter, chunk in chosen])
        return self._inner.forward(batch)
