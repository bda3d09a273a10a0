"""A decoder's forward pass, recorded once as a program of kernels. On a CPU all its layers are one native call."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...generation.backend import Report
from ...kernels.interface import AttentionConfig, CacheShape, Kernels, Linear, PagedCache, Rows
from ...kernels.lazy_tensor import identity
from ...metadata.architectures import EXACT_GELU, GATED_TYPES, activation, fused_unsupported_reason
from ...metadata.roles import Role
from ...protocol.control import LoadProgress
from ...weights.mapping import drop_pages
from ..base import Batch, PagedRunner
from ..tensor_parallel import pack_layer
from .architectures import architecture_of


def _declared_fields(config: Any) -> dict[str, Any]:
    names = vars(type(config)).get("__annotations__", {}).keys() | {"model_type"}
    return {name: getattr(config, name, None) for name in names}


def unsupported_reason(model: Any) -> str | None:
    """Why the fused runner must not serve this model, if that is so."""
    if not type(model).__module__.startswith("transformers.models."):
        return "the model runs code of its own"
    return fused_unsupported_reason(_declared_fields(model.config))


def _matrix(module: Any) -> Tensor:
    """[outputs, inputs]"""
    weight: Tensor = module.weight
    return weight.T if isinstance(module, Conv1D) else weight


def _submodules(module: nn.Module, names: Sequence[str]) -> list[nn.Module]:
    return [module.get_submodule(name) for name in names]


class RotaryEmbedding:
    """RoPE's cosines and sines for the rows of a step."""

    def __init__(self, module: Any, max_rows: int, device: torch.device) -> None:
        self._frequencies, self._scale = module.inv_freq.to(device, torch.float32), module.attention_scaling
        self.cos, self.sin = torch.zeros(2, max_rows, len(self._frequencies), device=device)
        self._table_length = 0

    def select_positions(self, batch: Batch) -> None:
        length = max(span.start + span.length for span in batch.spans)
        if length > self._table_length:
            self._table_length = 1 << max(length - 1, 1023).bit_length()
            angles = torch.arange(self._table_length, device=self.cos.device)[:, None] * self._frequencies
            self._tables = angles.cos() * self._scale, angles.sin() * self._scale
        for table, out in zip(self._tables, (self.cos, self.sin), strict=True):
            torch.index_select(table, 0, batch.positions, out=out[: len(batch.positions)])


class LayerOps(NamedTuple):
    before_attention: list[Any]
    attention: AttentionConfig
    after_attention: list[Any]


class FusedRunner(PagedRunner):
    """Each kernel call is bound at load to buffers of `max_rows` rows. A step fills them and sets `_rows`."""

    name = "fused"

    def __init__(self, model: Any, kernels: Kernels[Any], max_rows: int, report: Report) -> None:
        self.kernels = kernels
        self._config, decoder = model.config, model.base_model
        self._architecture = architecture = architecture_of(model.config)
        self._gated = model.config.model_type in GATED_TYPES
        self._rows = Rows(0)
        layers = decoder.get_submodule(architecture.layers)
        self.cache_shapes = [self._allocate(layers[0], max_rows)] * len(layers)
        self._positions = (
            self._pack(decoder.get_submodule(architecture.positions))
            if architecture.positions
            else RotaryEmbedding(decoder.rotary_emb, max_rows, kernels.device)
        )
        self._layers = []
        for index, layer in enumerate(layers):
            report(LoadProgress("packing weights", index, len(layers), "layers"))
            self._layers.append(self._record_layer(layer))
        self._final_norm = self._norm_residual(decoder.get_submodule(architecture.final_norm))
        head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
        self._head = self._pack(head, role=Role.HEAD)
        tied = identity(head.weight) == identity(embedding.weight)
        self._embedding = self._head if tied else self._pack(embedding)

    def _allocate(self, layer: Any, max_rows: int) -> CacheShape:
        """Sizes come from the weights, which may be one rank's shard, and not from the config."""
        architecture, buffer = self._architecture, self.kernels.buffer
        attention = layer.get_submodule(architecture.attention)
        width = getattr(attention, "head_dim", None) or attention.head_size
        hidden, attended = _matrix(attention.get_submodule(architecture.output)).shape
        projected = sum(len(_matrix(part)) for part in _submodules(attention, architecture.qkv))
        heads, kv_heads = attended // width, (projected - attended) // width // 2

        self._residual, self._normed = buffer(max_rows, hidden), buffer(max_rows, hidden)
        self._qkv, self._attended = buffer(max_rows, projected), buffer(max_rows, attended)
        self._projected = buffer(max_rows, projected) if architecture.interleaved else self._qkv
        self._intermediate = buffer(max_rows, _matrix(layer.mlp.get_submodule(architecture.down)).shape[1])
        all_heads = self._qkv.unflatten(1, (-1, width))
        self._q, self._k, self._v = all_heads.split([heads, kv_heads, kv_heads], dim=1)
        self._rotated = all_heads[:, : heads + kv_heads]
        return CacheShape(kv_heads, width, width)

    def _pack(self, *modules: Any, gated: bool = False, role: Role = Role.OTHER) -> Linear[Any]:
        biases = [bias for module in modules if (bias := getattr(module, "bias", None)) is not None]
        bias = torch.cat(biases) if biases else None
        linear = pack_layer(self.kernels, modules[0], [_matrix(module) for module in modules], bias, gated, role=role)
        for module in modules:
            drop_pages(module.weight)  # Packing cannot free a transposed weight row by row.
        return linear

    def _norm(self, module: Any, x: Tensor, out: Tensor) -> Any:
        if isinstance(module, nn.LayerNorm):
            return self.kernels.layer_norm(x, module.weight, module.bias, module.eps, out, self._rows)
        return self.kernels.rms_norm(x, module.weight, module.variance_epsilon, out, self._rows)

    def _norm_residual(self, module: nn.Module) -> Any:
        return self._norm(module, self._residual[:, None], self._normed[:, None])

    def _add_to_residual(self, module: nn.Module, x: Tensor) -> Any:
        return self._pack(module).multiply(x, self._residual, self._rows, accumulate=True)

    def _record_layer(self, layer: Any) -> LayerOps:
        architecture = self._architecture
        attention = layer.get_submodule(architecture.attention)
        before = [self._norm_residual(layer.get_submodule(architecture.attention_norm)), *self._record_qkv(attention)]
        output = self._add_to_residual(attention.get_submodule(architecture.output), self._attended)
        mlp_up = self._record_mlp_up(layer)
        after = [*mlp_up, output] if architecture.parallel else [output, *mlp_up]
        after.append(self._add_to_residual(layer.mlp.get_submodule(architecture.down), self._intermediate))
        window = getattr(self._config if architecture.window_in_config else attention, "sliding_window", None)
        return LayerOps(before, AttentionConfig(attention.scaling, window), after)

    def _record_qkv(self, attention: nn.Module) -> list[Any]:
        """The projection to queries, keys and values, with their norms and RoPE."""
        architecture, rows = self._architecture, self._rows
        ops = [self._pack(*_submodules(attention, architecture.qkv)).multiply(self._normed, self._projected, rows)]
        if architecture.interleaved:
            heads, width = self._q.shape[1:]
            ops.append(self.kernels.transpose(self._projected.unflatten(1, (heads, 3, width)), self._qkv, rows))
        for norm, x in zip(_submodules(attention, architecture.head_norms), (self._q, self._k), strict=False):
            ops.append(self._norm(norm, x, x))
        if isinstance(self._positions, RotaryEmbedding):
            ops.append(self.kernels.rotate(self._rotated, self._positions.cos, self._positions.sin, rows))
        return ops

    def _record_mlp_up(self, layer: Any) -> list[Any]:
        """The MLP's norm, up projection and activation."""
        architecture, rows = self._architecture, self._rows
        ops = [self._norm_residual(layer.get_submodule(architecture.mlp_norm))] if architecture.mlp_norm else []
        ops.append(
            self._pack(*_submodules(layer.mlp, architecture.up), gated=self._gated).multiply(
                self._normed, self._intermediate, rows
            )
        )
        if not self._gated:
            exact = activation(_declared_fields(self._config)) == EXACT_GELU
            ops.append(self.kernels.gelu(self._intermediate, self._intermediate, rows, exact=exact))
        return ops

    def attach(self, cache: PagedCache[Any]) -> None:
        attended = self._attended.unflatten(1, self._q.shape[1:])
        ops = []
        for index, layer in enumerate(self._layers):
            ops += layer.before_attention
            ops += cache.attend(index, self._q, self._k, self._v, attended, layer.attention)
            ops += layer.after_attention
        self._cache = cache
        self._run_layers: Callable[[], None] = self.kernels.program([*ops, self._final_norm])

    def capture_cuda_graphs(self, max_sequences: int) -> None:
        """Capture the layers as CUDA graphs, if the cache supports that. `attach` undoes this."""
        self._run_layers = self._cache.record(self._run_layers, self._rows, len(self._residual), max_sequences)

    def forward(self, batch: Batch) -> Tensor:
        self._rows.value = rows = len(batch.token_ids)
        self._residual[:rows] = self._embedding.lookup(batch.token_ids)
        if isinstance(self._positions, RotaryEmbedding):
            self._positions.select_positions(batch)
        else:
            self._residual[:rows] += self._positions.lookup(batch.positions)
        self._cache.begin_step(batch.spans)
        self._run_layers()
        return self._head(self._normed.index_select(0, batch.logit_rows))
