"""The Llama family's forward pass, recorded once as a program of kernels. On a CPU a step is one native call."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...capabilities.architectures import fused_objection
from ...generation.backend import Report
from ...kernels.interface import AttentionRule, CacheShape, Kernels, Linear, PagedCache, Rows
from ...protocol.messages import LoadProgress
from .peers import pack_layer
from .runner import Batch, PagedRunner


def objection(model: Any) -> str | None:
    """Why the fused runner must not serve this model, if that is so."""
    if not type(model).__module__.startswith("transformers.models."):
        return "the model runs code of its own"
    config = model.config
    declared = vars(type(config)).get("__annotations__", {}).keys() | {"model_type"}
    return fused_objection({name: getattr(config, name, None) for name in declared})


class Layer(NamedTuple):
    before_attention: list[Any]
    rule: AttentionRule
    after_attention: list[Any]


class FusedRunner(PagedRunner):
    name = "fused"

    def __init__(self, model: Any, kernels: Kernels[Any], max_rows: int, report: Report) -> None:
        config, decoder = model.config, model.model
        self.kernels = kernels
        self._rows = Rows(0)
        # From the weights, which may be one rank's share, and not from the config.
        attention, mlp = decoder.layers[0].self_attn, decoder.layers[0].mlp
        width = attention.head_dim
        heads, kv_heads = len(attention.q_proj.weight) // width, len(attention.k_proj.weight) // width
        self.cache_shapes = [CacheShape(kv_heads, width, width)] * len(decoder.layers)

        self._residual = kernels.buffer(max_rows, config.hidden_size)
        self._normed = kernels.buffer(max_rows, config.hidden_size)
        self._qkv = kernels.buffer(max_rows, (heads + 2 * kv_heads) * width)
        self._attended = kernels.buffer(max_rows, heads * width)
        self._inner = kernels.buffer(max_rows, len(mlp.up_proj.weight))
        all_heads = self._qkv.unflatten(1, (-1, width))
        self._q, self._k, self._v = all_heads.split([heads, kv_heads, kv_heads], dim=1)
        self._rotated = all_heads[:, : heads + kv_heads]
        self._cos, self._sin = torch.zeros(2, max_rows, width // 2, device=kernels.device)
        self._frequencies = decoder.rotary_emb.inv_freq.to(kernels.device, torch.float32)
        self._rotation_scale = decoder.rotary_emb.attention_scaling
        self._tabled = 0

        self._layers = []
        for index, layer in enumerate(decoder.layers):
            report(LoadProgress("packing weights", index, len(decoder.layers), "layers"))
            self._layers.append(self._record(layer, config))
        self._final_norm = self._norm(decoder.norm, self._residual[:, None], self._normed[:, None])
        tied = model.lm_head.weight.data_ptr() == decoder.embed_tokens.weight.data_ptr()
        self._head = self._pack(model.lm_head)
        self._embedding = self._head if tied else self._pack(decoder.embed_tokens)

    def _pack(self, *modules: nn.Module, gated: bool = False) -> Linear[Any]:
        weights = [module.get_parameter("weight") for module in modules]
        biases = [bias for module in modules if (bias := getattr(module, "bias", None)) is not None]
        return pack_layer(self.kernels, modules[0], weights, torch.cat(biases) if biases else None, gated)

    def _norm(self, module: Any, x: Tensor, out: Tensor) -> Any:
        return self.kernels.rms_norm(x, module.weight, module.variance_epsilon, out, self._rows)

    def _record(self, layer: Any, config: Any) -> Layer:
        attention, mlp, rows = layer.self_attn, layer.mlp, self._rows
        before = [
            self._norm(layer.input_layernorm, self._residual[:, None], self._normed[:, None]),
            self._pack(attention.q_proj, attention.k_proj, attention.v_proj).multiply(self._normed, self._qkv, rows),
        ]
        if hasattr(attention, "q_norm"):
            before += [self._norm(attention.q_norm, self._q, self._q), self._norm(attention.k_norm, self._k, self._k)]
        before.append(self.kernels.rotate(self._rotated, self._cos, self._sin, rows))
        after = [
            self._pack(attention.o_proj).multiply(self._attended, self._residual, rows, accumulate=True),
            self._norm(layer.post_attention_layernorm, self._residual[:, None], self._normed[:, None]),
            self._pack(mlp.gate_proj, mlp.up_proj, gated=True).multiply(self._normed, self._inner, rows),
            self._pack(mlp.down_proj).multiply(self._inner, self._residual, rows, accumulate=True),
        ]
        # Mistral has one window for all layers, Qwen one per layer, and Llama ignores the field.
        window = config.sliding_window if config.model_type == "mistral" else getattr(attention, "sliding_window", None)
        return Layer(before, AttentionRule(attention.scaling, window), after)

    def attach(self, cache: PagedCache[Any]) -> None:
        attended = self._attended.unflatten(1, self._q.shape[1:])
        ops = []
        for index, layer in enumerate(self._layers):
            ops += layer.before_attention
            ops += cache.attend(index, self._q, self._k, self._v, attended, layer.rule)
            ops += layer.after_attention
        self._cache = cache
        self._run_layers: Callable[[], None] = self.kernels.program([*ops, self._final_norm])

    def record_steps(self, max_sequences: int) -> None:
        """Have the cache replay the layers, if it can. Attaching it again undoes this."""
        self._run_layers = self._cache.record(self._run_layers, self._rows, len(self._residual), max_sequences)

    def _rotations(self, length: int) -> tuple[Tensor, Tensor]:
        """A table of cosines and one of sines, for at least this many positions."""
        if length > self._tabled:
            self._tabled = 1 << max(length - 1, 1023).bit_length()
            angles = torch.arange(self._tabled, device=self.kernels.device)[:, None] * self._frequencies
            self._tables = angles.cos() * self._rotation_scale, angles.sin() * self._rotation_scale
        return self._tables

    def forward(self, batch: Batch) -> Tensor:
        rows = len(batch.token_ids)
        self._residual[:rows] = self._embedding.lookup(batch.token_ids)
        cos, sin = self._rotations(max(span.start + span.length for span in batch.spans))
        torch.index_select(cos, 0, batch.positions, out=self._cos[:rows])
        torch.index_select(sin, 0, batch.positions, out=self._sin[:rows])
        self._rows.value = rows
        self._cache.begin_step(batch.spans)
        self._run_layers()
        return self._head(self._normed.index_select(0, batch.logit_rows))
