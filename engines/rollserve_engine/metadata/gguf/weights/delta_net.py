"""How llama.cpp's converter rearranges the weights of a gated delta net."""

from dataclasses import dataclass, replace
from typing import Self

from ...architectures import Config
from .weight import Part, Swap, Weight


@dataclass(frozen=True)
class DeltaNet:
    key_heads: int
    value_heads: int
    head_width: int

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(config["linear_num_key_heads"], config["linear_num_value_heads"], config["linear_key_head_dim"])

    @property
    def keys(self) -> int:
        return self.key_heads * self.head_width

    @property
    def values(self) -> int:
        return self.value_heads * self.head_width

    def by_key_head(self, qkv: Part, gates: Part) -> tuple[Part, ...]:
        """Qwen3-Next has each key head's query, key, values and gates together. A file has each kind together."""
        width, values = self.head_width, self.values // self.key_heads
        kinds = (qkv, 0, width), (qkv, self.keys, width), (qkv, 2 * self.keys, values), (gates, 0, values)
        return tuple(
            replace(part, rows=range(first + head * size, first + (head + 1) * size))
            for head in range(self.key_heads)
            for part, first, size in kinds
        )

    def regrouped(self, module: str, weight: Weight) -> Weight:
        """Qwen3.5 has the value heads of one key head together. In a file the key heads take turns."""
        part = weight.parts[0]
        if self.key_heads == self.value_heads:
            return weight
        if module == "ssm_out":
            return replace(weight, column_swap=self._swap(self.head_width))
        if module in ("attn_qkv", "ssm_conv1d"):
            values = replace(part, rows=part.rows[2 * self.keys :], swap=self._swap(self.head_width))
            return replace(weight, parts=(replace(part, rows=part.rows[: 2 * self.keys]), values))
        if module in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
            return replace(weight, parts=(replace(part, swap=self._swap(len(part.rows) // self.value_heads)),))
        return weight

    def _swap(self, each: int) -> Swap:
        return 1, self.value_heads // self.key_heads, self.key_heads, each
