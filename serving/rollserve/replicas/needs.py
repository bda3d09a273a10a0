"""What a worker needs, and how much of a GPU's spare memory its cache may take besides.

A cache on a GPU is allocated whole and never shrinks, so room for other workers has to be left beforehand.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from rollserve_engine.metadata.context import stated_context

from ..config.settings.model import GPU_UTILIZATION
from ..planning.memory import MIN_CACHE_TOKENS, Footprint
from ..planning.mode import Mode
from ..planning.placement import Device, ParallelConfig
from ..planning.spec import ModelSpec

STEP_BYTES = 1 << 30  # are left to each worker on each of its GPUs, for what a step allocates
MODEST_TOKENS = 8192  # No room is kept for a worker that may never start, if that leaves a cache smaller than this.


class Need(NamedTuple):
    """Of one worker."""

    spec: ModelSpec
    device: Device
    parallel: ParallelConfig

    @property
    def footprint(self) -> Footprint:
        return self.spec.memory.footprint(self.spec.settings, self.device, self.parallel)

    @property
    def context(self) -> int:
        config = self.spec.config
        stated = stated_context(config.get("text_config") or config)
        return self.spec.settings.max_model_len or stated or MIN_CACHE_TOKENS

    @property
    def weight(self) -> float:
        """Its part in the division of spare memory. It has none if its cache has a set size, or if it has no cache."""
        settings = self.spec.settings
        grows = self.spec.plan.mode is Mode.ROLLING and not settings.kv_cache_tokens
        return (settings.gpu_memory_utilization or GPU_UTILIZATION) if grows else 0

    def extra_bytes(self, tokens: int) -> int:
        """What a cache of so many tokens, or else of a full batch of full contexts, takes beyond the footprint."""
        tokens = min(tokens, self.spec.settings.max_rolling_batch_size * self.context)
        larger = self.spec.memory.footprint(replace(self.spec.settings, kv_cache_tokens=tokens), *self[1:])
        return max(0, larger.cache - self.footprint.cache) if self.weight else 0


def cache_share(need: Need, spare: int, running: int, certain: Sequence[Need], possible: Sequence[Need]) -> int:
    """In bytes, beyond its footprint. `spare` is what that leaves, beside so many workers that are `running`.

    The others are yet to start: for their models' minimums, or on demand.
    """
    if not need.weight:
        return 0
    step = STEP_BYTES * len(need.device.gpus)
    spare -= step * (running + 1) + sum(other.footprint.total + step for other in certain)
    weights = sum(one.weight for one in (need, *certain))
    modest = sum(one.extra_bytes(MODEST_TOKENS) for one in (need, *certain))
    for other in possible:
        left, wanted = spare - other.footprint.total - step, modest + other.extra_bytes(MODEST_TOKENS)
        if left >= wanted:
            spare, modest, weights = left, wanted, weights + other.weight
    share = max(0, int(spare * need.weight / weights))
    if need.spec.settings.gpu_memory_utilization:
        return share
    # One more part stays free for a model that is registered later, unless this one can hardly do without it.
    usual = need.extra_bytes(max(need.context, need.spec.settings.max_rolling_batch_size * MIN_CACHE_TOKENS))
    return max(min(share, usual), int(share * weights / (weights + need.weight)))
