"""Finds each weight among a file's tensors, checks its shape, and notes what the converter did to it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from ...architectures import Config
from ..config.fields import FULL
from ..contents import Contents
from ..shape import Shape
from .delta_net import DeltaNet
from .names import GATE_UP, HYBRIDS, QKV, Names, names_in_layer
from .shapes import Shapes, shapes_in_layer
from .weight import EXPERT, Part, Swap, Weight

# A file may have the first in place of the others.
FUSED = {"attn_qkv": QKV, "ffn_gate_up_exps": GATE_UP}
NORMS_PLUS_ONE = ("gemma2", "gemma3_text", *HYBRIDS)


@dataclass(frozen=True)
class _Block:
    """The tensors of one layer, or those around the layers."""

    contents: Contents
    shape: Shape
    config: Config
    shapes: Shapes
    prefix: str = ""
    delta_net: DeltaNet | None = None

    def locate(self, names: Iterable[tuple[str, str]]) -> dict[str, Weight]:
        """`names` pairs those in the file with those in a checkpoint."""
        stored: dict[str, list[str]] = {}
        for tensor, name in names:
            stored.setdefault(name, []).append(tensor)
        return {name: self._weight(name, tensors) for name, tensors in stored.items()}

    def _weight(self, name: str, tensors: list[str]) -> Weight:
        module, model_type = tensors[0].partition(".")[0], self.config["model_type"]
        parts, shape = self._parts(tensors), self._shape_of(tensors[0])
        interleaved = model_type == "gpt_oss" and len(parts) > 1
        if interleaved and parts[0].tensor.type != parts[1].tensor.type:
            types = f"in {parts[0].tensor.type.name} and {parts[1].tensor.type.name}"
            raise self.contents.unsupported(f"the experts' gate and up matrices of one layer {types}")
        weight = Weight(parts, interleaved)
        if len(shape) == 1 or tensors[0].endswith(".bias"):
            added = model_type in NORMS_PLUS_ONE and module.endswith("norm") and module != "ssm_norm"
            small_shape = (*shape[:-1], len(parts) * shape[-1])
            weight = replace(weight, small_shape=small_shape, added=int(added), negated_exp=module == "ssm_a")
        elif module == "ssm_conv1d":
            weight = replace(weight, small_shape=(shape[0], 1, shape[1]))
        else:
            stacked = len(shape) == 3 and EXPERT not in name
            is_conv1d = model_type == "gpt2" and bool(self.prefix)
            weight = replace(weight, stacked=stacked, transposed=is_conv1d or (stacked and model_type == "gpt_oss"))
        return self.delta_net.regrouped(module, weight) if self.delta_net and model_type != "qwen3_next" else weight

    def _parts(self, tensors: list[str]) -> tuple[Part, ...]:
        if self.delta_net and len(tensors) > 1:
            if self._has("ssm_in"):  # Early files have it as the checkpoint does.
                return (self._part("ssm_in.weight"),)
            return self.delta_net.by_key_head(*map(self._part, tensors))
        return tuple(map(self._part, tensors))

    def _part(self, tensor: str) -> Part:
        module, dot, kind = tensor.partition(".")
        stored, start = tensor, 0
        for fused, modules in FUSED.items():
            if module in modules and self._has(fused):
                stored = fused + dot + kind
                start = sum(self.shapes[before][-2] for before in modules[: modules.index(module)])
        found = self.contents.tensor(self.prefix + stored, self._shape_of(stored))
        return Part(found, self._layout(stored), range(start, start + self._layout(tensor)[1]), self._swap(module))

    def _has(self, module: str) -> bool:
        return f"{self.prefix}{module}.weight" in self.contents.tensors

    def _shape_of(self, tensor: str) -> tuple[int, ...]:
        if tensor in self.shapes:
            return self.shapes[tensor]
        module, _, kind = tensor.partition(".")
        shape = self.shapes[module]
        return shape[:-1] if kind == "bias" and len(shape) > 1 else shape

    def _layout(self, tensor: str) -> tuple[int, int, int]:
        shape = self._shape_of(tensor)
        *stack, rows, columns = (*shape, 1) if len(shape) == 1 or tensor.endswith(".bias") else shape
        return math.prod(stack), rows, columns

    def _swap(self, module: str) -> Swap | None:
        architecture, shape = self.contents.architecture, self.shape
        if architecture == "llama" and module in ("attn_q", "attn_k"):  # RoPE turns neighbours there, and not halves.
            return shape.heads if module == "attn_q" else shape.kv_heads, shape.head_width // 2, 2, 1
        if architecture == "gptneox" and module == "attn_qkv":  # transformers keeps each head's three parts together.
            return 1, 3, shape.heads, shape.head_width
        return None


def _tensors(names: Names, config: Config, modules: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    biased = {*names.biased, *(one for key, some in names.bias_fields.items() if config.get(key) for one in some)}
    for module, name in modules:
        for kind in ("weight", "bias") if module in biased else ("weight",):
            yield f"{module}.{kind}", f"{name}.{kind}"


def locate_weights(contents: Contents, shape: Shape, config: Config) -> dict[str, Weight]:
    """By their names in a transformers checkpoint."""
    names, tied = names_in_layer(config, 0), config["tie_word_embeddings"]
    outer = ((module, name) for module, name in names.outer.items() if not (tied and module == "output"))
    weights = _Block(contents, shape, config, shapes_in_layer(shape, config, 0)).locate(_tensors(names, config, outer))
    for index in range(shape.layers):
        names, shapes = names_in_layer(config, index), shapes_in_layer(shape, config, index)
        is_recurrent = config["model_type"] in HYBRIDS and config["layer_types"][index] != FULL
        layer = _Block(contents, shape, config, shapes, f"blk.{index}.", DeltaNet.of(config) if is_recurrent else None)
        own = layer.locate([*_tensors(names, config, names.layer.items()), *names.parameters.items()])
        weights |= {f"{names.layers}.{index}.{name}": weight for name, weight in own.items()}
        for module in names.skipped:
            contents.skip(f"blk.{index}.{module}.")
    for index in range(shape.layers, shape.layers + shape.draft_layers):
        contents.skip(f"blk.{index}.")
    for part in (part for weight in weights.values() if weight.small_shape for part in weight.parts):
        if part.tensor.type.scheme:
            raise contents.unsupported(f"a vector in {part.tensor.type.name}")
    return weights
