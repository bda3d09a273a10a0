"""The instructions that multiply small integers, and add each 32-bit word's products to that word's sum."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from llvmlite import ir

from ..jit.code import I8, I16, I32, Pointer, Value, shaped
from ..jit.compiler import KernelBody
from ..jit.target import Target

# Where the processor can, LLVM fuses one of these with the addition that follows it.
PAIR_INSTRUCTIONS = {
    (16, "avx512bw"): "llvm.x86.avx512.pmaddw.d.512",
    (8, "avx2"): "llvm.x86.avx2.pmadd.wd",
    (4, "sse2"): "llvm.x86.sse2.pmadd.wd",
}
QUAD_INSTRUCTIONS = {(16, "avx512vnni"): "llvm.x86.avx512.vpdpbusd.512", (8, "avxvnni"): "llvm.x86.avx512.vpdpbusd.256"}
# Without those, these add two products of bytes into each half of a word.
SHORT_INSTRUCTIONS = {(16, "avx512bw"): "llvm.x86.avx512.pmaddubs.w.512", (8, "avx2"): "llvm.x86.avx2.pmadd.ub.sw"}
SHUFFLE_INSTRUCTIONS = {(16, "avx512bw"): "llvm.x86.avx512.pshuf.b.512", (8, "avx2"): "llvm.x86.avx2.pshuf.b"}
ZERO_POINT = 128  # Products of bytes want one side without a sign, so weights are stored this much higher.


def _available(instructions: dict[tuple[int, str], str], target: Target) -> str | None:
    usable = (name for (lanes, feature), name in instructions.items() if lanes == target.lanes and target.has(feature))
    return next(usable, None)


def _call(task: KernelBody, instructions: dict[tuple[int, str], str], element: ir.IntType, *operands: Value) -> Value:
    name = _available(instructions, task.target)
    assert name
    return task.call(name, shaped(element, task.target.lanes * 32 // element.width), *(one.node for one in operands))


def look_up(task: KernelBody, table: Sequence[int], words: Value) -> Value:
    """Replace each byte of `words` by that entry of a table of 16 bytes."""
    lanes = task.target.lanes
    codes = words.reinterpret(I8, 4 * lanes)
    if _available(SHUFFLE_INSTRUCTIONS, task.target):  # It looks in each 16 bytes of the table by themselves.
        repeated = Value(task, ir.Constant(shaped(I8, 4 * lanes), list(table) * (lanes // 4)))
        return _call(task, SHUFFLE_INSTRUCTIONS, I8, repeated, codes).reinterpret(I32, lanes)
    entries = codes
    for code, entry in enumerate(table):
        entries = task.value(entry, I8).where(codes.equals(code), entries)
    return entries.reinterpret(I32, lanes)


def integers_are_faster(target: Target) -> bool:
    return _available(PAIR_INSTRUCTIONS, target) is not None


@dataclass(frozen=True)
class Operands:
    """The types of a product's two sides."""

    weight: torch.dtype
    activation: torch.dtype
    short_sums: bool = False  # Each half of a word sums by itself, modulo 2^16, until its segment ends.

    @classmethod
    def fastest(cls, weight: torch.dtype, target: Target) -> "Operands":
        if weight != torch.int8:
            return cls(torch.int16, torch.int16)
        if _available(QUAD_INSTRUCTIONS, target):
            return cls(torch.uint8, torch.int8)
        if _available(SHORT_INSTRUCTIONS, target):
            return cls(torch.uint8, torch.int8, short_sums=True)
        return cls(torch.int8, torch.int16)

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

    def add_products(self, task: KernelBody, total: Value, weights: Value, word: Value) -> Value:
        lanes = task.target.lanes
        factors = word.broadcast(lanes).reinterpret(weights.element, lanes * self.per_word)
        if self.short_sums:
            halves = _call(task, SHORT_INSTRUCTIONS, I16, weights, factors)
            return (total.reinterpret(I16, 2 * lanes) + halves).reinterpret(I32, lanes)
        if self.activation == torch.int8:
            return _call(task, QUAD_INSTRUCTIONS, I32, total, weights, factors)
        if _available(PAIR_INSTRUCTIONS, task.target):
            return total + _call(task, PAIR_INSTRUCTIONS, I32, weights, factors)
        products = weights.convert("sext", I32) * factors.convert("sext", I32)
        return total + products.every_other(0) + products.every_other(1)

    def whole_words(self, task: KernelBody, total: Value) -> Value:
        """A segment's sums, one for each word."""
        if not self.short_sums:
            return total
        halves = total.reinterpret(I16, 2 * task.target.lanes)
        return _call(task, PAIR_INSTRUCTIONS, I32, halves, task.value(1, I16).broadcast(halves.lanes))

    def weights_of_input(self, task: KernelBody, weights: Value, place: Value) -> Value:
        """The signed integers that multiply the input at `place` in its word: their products with a one there."""
        one = task.value(1, I32) << (place * (8 * self.activation.itemsize)).convert("trunc", I32)
        total = self.add_products(task, task.value(0, I32).broadcast(task.target.lanes), weights, one)
        return self.whole_words(task, total) - (ZERO_POINT if self.weight == torch.uint8 else 0)
