"""Rounds activations to 8 bits for the product with quantized weights.

Each segment of a row has a slot of scratch, and the slots are laid out [segment][row]. A slot holds the segment's
scale; for each group, the word from which its sums start and the sum of its activations; and then the activations.
"""

import torch

from ...jit.code import F32, I8, I16, I32, Pointer, Value
from ...jit.compiler import KernelBody
from ...jit.maths import ROUNDING_BIAS, magnitude
from ..outliers import split_row
from ..quantize import LARGEST_INT8, SMALLEST_SCALE, max_or_nan, sums_by_half
from .layout import CHUNK, Layout


class Slot:
    def __init__(self, layout: Layout, start: Pointer) -> None:
        groups = layout.segment // layout.group
        self.scale, self.first_sums, self.sums = start, (start + 1).to(I32), start + (1 + groups)
        self.short_sums = (start + (1 + 2 * groups)).to(I16)  # of the stored groups
        self.words = (start + (1 + 3 * groups)).to(I32)

    @staticmethod
    def size(layout: Layout) -> int:
        """In words."""
        return 1 + 3 * (layout.segment // layout.group) + layout.segment // layout.operands.per_word


def _quantize_segment(task: KernelBody, layout: Layout, x: Pointer, slot: Slot, length: int) -> None:
    chunks = [
        (x + start).load(min(CHUNK, length - start)).pad(CHUNK, 0.0) if start < length else task.floats(0.0, CHUNK)
        for start in range(0, length + -length % layout.group, CHUNK)
    ]
    highest = task.floats(0.0, CHUNK)
    for values in chunks:
        highest = max_or_nan(highest, magnitude(values))
    slot.scale[0] = scale = (highest.reduce(max_or_nan) / LARGEST_INT8).at_least(SMALLEST_SCALE)
    inverse, per_group = 1.0 / scale, layout.group // CHUNK
    for group in range(len(chunks) // per_group):
        total = task.value(0, I32).broadcast(CHUNK)
        for index in range(group * per_group, (group + 1) * per_group):
            codes = chunks[index].fma(inverse, ROUNDING_BIAS).convert("bitcast", I32).convert("trunc", I8)
            total = total + codes.convert("sext", I32)
            _store(layout, slot, index, codes)
        whole = total.reduce(Value.__add__)
        if layout.has_offsets:
            slot.sums[group] = whole.convert("sitofp", F32)
        if layout.has_shared_minimums:
            stored, part = divmod(group, layout.scheme.group // layout.group)
            short = whole.convert("trunc", I16)
            slot.short_sums[stored] = short + slot.short_sums[stored] if part else short
        if layout.operands.short_sums:
            low, high = (half * -layout.centre for half in sums_by_half(task, total))
            slot.first_sums[group] = (low & 0xFFFF) + (high << 16)
        else:
            slot.first_sums[group] = whole * -layout.centre


def _store(layout: Layout, slot: Slot, chunk: int, codes: Value) -> None:
    if layout.operands.activation == torch.int8:
        (slot.words.to(I8) + chunk * CHUNK).store(codes)
        return
    # Such a product takes a word's even codes first, and then its odd ones.
    order = [first + place for first in range(0, CHUNK, 4) for place in (0, 2, 1, 3)]
    (slot.words.to(I16) + chunk * CHUNK).store(codes.shuffle(order).convert("sext", I16))


def quantize_rows(task: KernelBody, layout: Layout, inputs: int, reordered: bool) -> None:
    whole, rest = divmod(inputs, layout.segment)
    with task.loop(task.start, task.stop) as row:
        x = task.pointer("x") + row * task.integer("x_stride")
        if reordered:
            x, given = task.stack(inputs), x
            with task.loop(0, inputs) as place:
                x[place] = given[task.pointer("order", I32)[place]]
        x = split_row(task, x, row, inputs)
        slots, stride = task.pointer("scratch") + row * Slot.size(layout), task.integer("segment_stride")
        with task.loop(0, whole) as segment:
            slot = Slot(layout, slots + segment * stride)
            _quantize_segment(task, layout, x + segment * layout.segment, slot, layout.segment)
        if rest:
            _quantize_segment(task, layout, x + whole * layout.segment, Slot(layout, slots + whole * stride), rest)
