"""Attention over texts that lie end to end, in which each text sees only itself."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from ...generation.backend import LoadError
from ...kernels.interface import BLOCK_SIZE, AttentionConfig, CacheShape, Kernels, PagedCache, Span

ATTENTION_NAME = "rollserve_texts"


class FlatAttention:
    """No layer needs another's keys, so all the layers of one shape use the same small cache."""

    def __init__(self, kernels: Kernels[Any]) -> None:
        self._kernels = kernels
        self._caches: dict[CacheShape, PagedCache[Any]] = {}
        self._begun: set[CacheShape] = set()
        self._spans: list[Span] = []
        self._capacity = 0

    def begin(self, lengths: Sequence[int]) -> None:
        self._spans, self._begun, used = [], set(), 0
        for length in lengths:
            blocks = range(used, used := used + -(-length // BLOCK_SIZE))
            self._spans.append(Span(0, length, blocks, bidirectional=True))
        if used > self._capacity:
            self._caches, self._capacity = {}, 2 * used

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, rule: AttentionConfig) -> Tensor:
        shape = CacheShape(k.shape[1], k.shape[2], v.shape[2])
        if shape not in self._caches:
            self._caches[shape] = self._kernels.cache([shape], self._capacity)
        if shape not in self._begun:
            self._begun.add(shape)
            self._caches[shape].begin_step(self._spans)
        out = q.new_empty((*q.shape[:2], v.shape[2]))
        self._kernels.program(self._caches[shape].attend(0, q, k, v, out, rule))()
        return out


def _attend(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    if attention_mask is not None or "rollserve_attention" not in options or options.get("position_bias") is not None:
        raise LoadError("its attention needs a mask or a bias of its own")
    causal = options.get("is_causal")
    rule = AttentionConfig(
        scale=options.get("scaling") or q.shape[-1] ** -0.5,
        softcap=options.get("softcap"),
        sinks=options.get("s_aux"),
        bidirectional=not (getattr(module, "is_causal", False) if causal is None else causal),
    )
    q, k, v = (part[0].transpose(0, 1).contiguous() for part in (q, k, v))
    return options["rollserve_attention"](q, k, v, rule)[None], None


AttentionInterface.register(ATTENTION_NAME, _attend)
