"""Runs an unmodified transformers decoder on a flat batch, by supplying its attention and its weights."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, activations

from ..generation.backend import LoadError, Report
from ..generation.sequence import Chunk
from ..kernels.interface import AttentionConfig, CacheLayout, CacheShape, Rows
from ..metadata.architectures import flat_unsupported_reason
from ..modeling.packing import Packer
from .base import Batch, PagedRunner, flatten
from .cache import RunnerCache
from .packed_weight import pack_in_place

ATTENTION_NAME = "rollserve_paged"
TANH_GELUS = (activations.NewGELUActivation, activations.FastGELUActivation, activations.GELUTanh)


def unsupported_reason(model: Any) -> str | None:
    """Why the flat runner must not serve this model, if that is known without trying."""
    if reason := flat_unsupported_reason(model.config.to_dict()):
        return reason
    if not model.is_backend_compatible():
        return "its attention does not go through transformers' attention interface"
    return None


def _paged_attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    if attention_mask is not None or "rollserve_runner" not in options:
        raise LoadError("its attention needs a mask of its own, or does not pass our arguments on")
    rule = AttentionConfig(
        scale=options.get("scaling") or q.shape[-1] ** -0.5,
        window=options.get("sliding_window"),
        softcap=options.get("softcap"),
        sinks=options.get("s_aux"),
    )
    runner: FlatRunner = options["rollserve_runner"]
    q, k, v = (part[0].transpose(0, 1).to(runner.kernels.dtype).contiguous() for part in (q, k, v))
    return runner.attend(q, k, v, rule)[None], None


AttentionInterface.register(ATTENTION_NAME, _paged_attention)


class FlatRunner(PagedRunner):
    name = "flat"

    def __init__(self, model: Any, packer: Packer, report: Report) -> None:
        self.kernels = kernels = packer.kernels
        self._model = model
        pack_in_place(model, packer, report)
        model.set_attn_implementation(ATTENTION_NAME)
        for module in model.modules():
            if type(module) in TANH_GELUS:
                module.forward = self._gelu

        # Shapes come from a dry run, since the config does not give them for every architecture.
        self.cache_layout = CacheLayout()
        self._cache: RunnerCache | None = None
        self.forward(flatten([Chunk(0, [0], 0, [], 1)], kernels.device))
        if not self.cache_layout.attention:
            raise LoadError("it has no attention that goes through transformers' attention interface")
        if not self.cache_layout.window:
            self.length_cap = _declared_window(model.config.get_text_config())

    def _gelu(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(self.kernels.dtype).contiguous()
        out = rows.new_empty(rows.shape)
        self.kernels.program([self.kernels.gelu(rows, out, Rows(len(rows)), exact=False)])()
        return out.view(x.shape)

    def attach(self, cache: RunnerCache) -> None:
        self._cache = cache

    def attend(self, q: Tensor, k: Tensor, v: Tensor, rule: AttentionConfig) -> Tensor:
        out = q.new_empty((*q.shape[:2], v.shape[2]))
        if self._cache is None:
            self.cache_layout.attention.append((CacheShape(k.shape[1], k.shape[2], v.shape[2]), rule.window))
            return out.zero_()
        # Numbered by call, not by layer: some architectures attend twice in a layer.
        self.kernels.program(self._cache.attend(self._attention_calls, q, k, v, out, rule))()
        self._attention_calls += 1
        return out

    def forward(self, batch: Batch) -> Tensor:
        self._attention_calls = 0
        if self._cache is not None:
            self._cache.begin_step(batch.chunks)
        output = self._model(
            input_ids=batch.token_ids[None],
            position_ids=batch.positions[None],
            use_cache=False,
            logits_to_keep=batch.logit_rows,
            rollserve_runner=self,
        )
        logits: Tensor = output.logits[0]
        return logits.contiguous()


def _declared_window(config: Any) -> int | None:
    """Our attention does not see a sliding window that is applied only by a mask, so sequences must fit in it."""
    layer_types = getattr(config, "layer_types", None)
    declared = "sliding_attention" in layer_types if layer_types else hasattr(type(config), "sliding_window")
    return getattr(config, "sliding_window", None) or None if declared else None
