"""The instructions that multiply small integers, and add each 32-bit word's products to that word's sum."""

from dataclasses import dataclass

import torch

from .code import I8, I16, I32, Pointer, Value, shaped
from .compiler import Task
from .target import Target

# Where the processor can, LLVM fuses one of these with the addition that follows it.
PAIR_INSTRUCTIONS = {
    (16, "avx512bw"): "llvm.x86.avx512.pmaddw.d.512",
    (8, "avx2"): "llvm.x86.avx2.pmadd.wd",
    (4, "sse2"): "llvm.x86.sse2.pmadd.wd",
}
QUAD_INSTRUCTIONS = {
    (16, "avx512vnni"): "llvm.x86.avx512.vpdpbusd.512",
    (8, "avxvnni"): "llvm.x86.avx512.vpdpbusd.256",
}
UNSIGNED_ZERO = 128  # The quad instructions want one side without a sign, so weights are stored this much higher.


def _offered(instructions: dict[tuple[int, str], str], target: Target) -> str | None:
    usable = (name for (lanes, feature), name in instructions.items() if lanes == target.lanes and target.has(feature))
    return next(usable, None)


def integers_are_faster(target: Target) -> bool:
    return _offered(PAIR_INSTRUCTIONS, target) is not None


@dataclass(frozen=True)
class Operands:
    """The types of a product's two sides."""

    weight: torch.dtype
    activation: torch.dtype

    @classmethod
    def fastest(cls, weight: torch.dtype, target: Target) -> "Operands":
        if weight != torch.int8:
            return cls(torch.int16, torch.int16)
        return cls(torch.uint8, torch.int8) if _offered(QUAD_INSTRUCTIONS, target) else cls(torch.int8, torch.int16)

    @property
    def per_word(self) -> int:
        return 4 // self.activation.itemsize

    @property
    def vector_bytes(self) -> int:
        """Of weights, for each lane."""
        return self.per_word * self.weight.itemsize

    def load_weights(self, source: Pointer, lanes: int) -> Value:
        weights = source.to(I16 if self.weight == torch.int16 else I8).load(lanes * self.per_word)
        return weights.convert("sext", I16) if self.weight == torch.int8 else weights

    def add_products(self, task: Task, total: Value, weights: Value, word: Value) -> Value:
        lanes = task.target.lanes
        factors = word.widen(lanes).reinterpret(weights.element, lanes * self.per_word)
        if self.activation == torch.int8:
            quads = _offered(QUAD_INSTRUCTIONS, task.target)
            assert quads
            return task.call(quads, shaped(I32, lanes), total.node, weights.node, factors.node)
        if pairs := _offered(PAIR_INSTRUCTIONS, task.target):
            return total + task.call(pairs, shaped(I32, lanes), weights.node, factors.node)
        products = weights.convert("sext", I32) * factors.convert("sext", I32)
        return total + products.every_other(0) + products.every_other(1)
