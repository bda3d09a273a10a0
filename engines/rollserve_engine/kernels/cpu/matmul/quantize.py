"""Kernels that quantize weights and activations for the fixed-point product."""

import torch

from ..jit.code import F32, I8, I16, I32, Pointer, Value, Variable
from ..jit.compiler import KernelBody
from ..jit.maths import ROUNDING_BIAS
from .dot_products import ZERO_POINT, Operands
from .outliers import split_row

MAX_SEGMENT = {torch.int16: 256, torch.int8: 64}  # inputs, by the type of the activations
# A sum is no more than the product of the two sides' Euclidean norms, and these keep that under 2^31.
ACTIVATION_NORM, WEIGHT_NORM = 32_700.0, 65_500.0
# Likewise under 2^15, for the 32 products of a 16-bit sum (`short_sums`). Rounding adds at most sqrt(8) to each.
SHORT_ACTIVATION_NORM, SHORT_WEIGHT_NORM = 144.0, 220.0
LARGEST_INT8, LARGEST_INT16 = 127.0, 32_767.0
SMALLEST_SCALE = 2.0**-100
# One segment of one row is a slot of scratch: these two words, and then the activations.
SCALE, FIRST_SUM, HEADER_WORDS = range(3)
INPUTS_AT_ONCE = 16  # Segments and padded rows are multiples of this.
MANTISSA, EXPONENT = 0x007F_FFFF, 0x7F80_0000


def segment_length(inputs: int, operands: Operands) -> int:
    """Near-equal lengths, in whole vectors."""
    count = -(-inputs // MAX_SEGMENT[operands.activation])
    return -(-inputs // (INPUTS_AT_ONCE * count)) * INPUTS_AT_ONCE


def slot_words(operands: Operands) -> int:
    return HEADER_WORDS + MAX_SEGMENT[operands.activation] // operands.per_word


def max_or_nan(a: Value, b: Value) -> Value:
    return a.at_least(b) + b * 0.0


def sums_by_half(task: KernelBody, values: Value) -> tuple[Value, Value]:
    """Of the lanes that go to a word's low half, and of those that go to its high one."""
    assert values.lanes
    is_high = (task.iota(values.lanes) & 2) > 0
    nothing = task.value(0, values.element).broadcast(values.lanes)
    return nothing.where(is_high, values).reduce(Value.__add__), values.where(is_high, nothing).reduce(Value.__add__)


def _sqrt(task: KernelBody, value: Value) -> Value:
    return task.call("llvm.sqrt.f32", F32, value.node)


def _activation_scale(task: KernelBody, x: Pointer, length: int, operands: Operands) -> Value:
    lanes = task.target.lanes
    squares, highest = (Variable(task.floats(0.0, lanes)) for _ in range(2))
    for offset, count in task.each_vector(length, lanes):
        values = (x + offset).load(count).pad(lanes, 0.0)
        squares.set(values.fma(values, squares))
        sizes = values.at_least(0.0 - values)
        if operands.short_sums:  # The instruction clips a pair's sum, so the two share the range of one.
            sizes = (sizes.every_other(0) + sizes.every_other(1)).pad(lanes, 0.0)
        highest.set(highest.at_least(sizes))
    # Through the squares a NaN reaches the scale, and so every output.
    if operands.activation == torch.int16:
        return _sqrt(task, squares.reduce(Value.__add__)) / ACTIVATION_NORM
    if operands.short_sums:
        norm = _sqrt(task, max_or_nan(*sums_by_half(task, squares)))
        return (norm / SHORT_ACTIVATION_NORM).at_least(highest.reduce(Value.at_least) / LARGEST_INT8)
    return squares.fma(0.0, highest).reduce(max_or_nan) / LARGEST_INT8


def _quantize_segment(task: KernelBody, x: Pointer, slot: Pointer, length: int, operands: Operands) -> None:
    lanes, narrow = task.target.lanes, operands.activation == torch.int8
    scale = _activation_scale(task, x, length, operands)
    slot[SCALE] = scale = scale.at_least(SMALLEST_SCALE)
    inverse, total = 1.0 / scale, Variable(task.value(0, I32).broadcast(lanes))
    integers = (slot + HEADER_WORDS).to(I8 if narrow else I16)
    for offset, count in task.each_vector(length, lanes):
        rounded = (x + offset).load(count).fma(inverse, ROUNDING_BIAS).convert("bitcast", I32)
        (integers + offset).store(short := rounded.convert("trunc", integers.element))
        total.set(total + short.convert("sext", I32).pad(lanes, 0))
    if operands.short_sums:
        low, high = (half * -ZERO_POINT for half in sums_by_half(task, total))
        slot.to(I32)[FIRST_SUM] = (low & 0xFFFF) + (high << 16)
    elif operands.weight == torch.uint8:
        slot.to(I32)[FIRST_SUM] = total.reduce(Value.__add__) * -ZERO_POINT


def quantize_activations(task: KernelBody, inputs: int, operands: Operands) -> None:
    length = segment_length(inputs, operands)
    whole, rest = divmod(inputs, length)
    with task.loop(task.start, task.stop) as row:
        x = split_row(task, task.pointer("x") + row * task.integer("x_stride"), row, inputs)
        slots, stride = task.pointer("scratch") + row * slot_words(operands), task.integer("segment_stride")
        with task.loop(0, whole) as segment:
            _quantize_segment(task, x + segment * length, slots + segment * stride, length, operands)
        if rest:
            _quantize_segment(task, x + whole * length, slots + whole * stride, rest, operands)


def _weight_scale(task: KernelBody, row: Pointer, operands: Operands) -> Value:
    inputs, length = task.integer("inputs"), task.integer("segment_length")
    highest, longest = Variable(task.floats(0.0, INPUTS_AT_ONCE)), Variable(task.floats(0.0, None))
    with task.loop(0, inputs, length) as first:
        squares = Variable(task.floats(0.0, INPUTS_AT_ONCE))
        with task.loop(first, (first + length).at_most(inputs), INPUTS_AT_ONCE) as offset:
            values = (row + offset).load(INPUTS_AT_ONCE)
            squares.set(values.fma(values, squares))
            highest.set(highest.at_least(values.at_least(0.0 - values)))
        total = max_or_nan(*sums_by_half(task, squares)) if operands.short_sums else squares.reduce(Value.__add__)
        longest.set(max_or_nan(longest, total))
    largest, norm, nan_or_zero = highest.reduce(Value.at_least), _sqrt(task, longest), longest * 0.0
    if operands.weight != torch.int16:
        min_scale = (norm / SHORT_WEIGHT_NORM).at_least(SMALLEST_SCALE) if operands.short_sums else SMALLEST_SCALE
        return (largest / LARGEST_INT8).at_least(min_scale) + nan_or_zero
    needed = (largest / LARGEST_INT16).at_least(norm / task.real("norm")).at_least(SMALLEST_SCALE)
    # With the next power of two, all but the tiniest of a row's bfloat16 weights stay exactly as they were.
    return ((needed.convert("bitcast", I32) + MANTISSA) & EXPONENT).convert("bitcast", F32) + nan_or_zero


def quantize_weights(task: KernelBody, operands: Operands) -> None:
    """Put padded float32 rows into their panels. They are outputs `first` and up, in runs of `run` to a panel."""
    inputs, width = task.integer("inputs"), 2 * task.target.lanes
    integer, word = (I16 if operands.weight == torch.int16 else I8), (I32 if operands.vector_bytes == 4 else I16)
    with task.loop(task.start, task.stop) as index:
        row, output = task.pointer("rows") + index * inputs, task.integer("first") + index
        panel, place = output // task.integer("run"), output % task.integer("run") + task.integer("place")
        task.pointer("scales")[panel * width + place] = scale = _weight_scale(task, row, operands)
        column = task.pointer("weights", word) + (panel * (inputs // operands.per_word) * width + place)
        with task.loop(0, inputs, INPUTS_AT_ONCE) as offset:
            rounded = (row + offset).load(INPUTS_AT_ONCE).fma(1.0 / scale, ROUNDING_BIAS).convert("bitcast", I32)
            stored = rounded + ZERO_POINT if operands.weight == torch.uint8 else rounded
            words = stored.convert("trunc", integer).reinterpret(word, INPUTS_AT_ONCE // operands.per_word)
            for lane in range(INPUTS_AT_ONCE // operands.per_word):
                column[(offset // operands.per_word + lane) * width] = words.lane(lane)
