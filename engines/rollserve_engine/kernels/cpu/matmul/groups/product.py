"""The kernel that multiplies a panel of codes by rows of 8-bit activations.

A group's sum is exact. The groups are then scaled and added in one order, so a row's result is the same in any batch.
"""

from typing import NamedTuple

import torch

from ...jit.code import F32, I8, I16, I32, Pointer, Value, Variable
from ...jit.compiler import KernelBody
from ...memory import CACHE_LINE
from ..linear import tiles_of, write_row
from ..outliers import FloatInputs
from .activations import Slot
from .layout import CHUNK, WIDE_OPERANDS, WORDS, Group, Layout

PREFETCH_BYTES = 6144
EVEN_BYTES = 0x00FF_00FF


class Tile(NamedTuple):
    """Its `totals` are laid out [row][vector]. It prefetches `prefetch_step` more bytes for each chunk of inputs."""

    panel: Pointer
    top: Value
    totals: Pointer
    prefetch_from: Pointer
    prefetch_step: Value


def _max_height(task: KernelBody) -> int:
    """With 32 registers, a tile's integer sums and its float sums both stay in them."""
    return 6 if task.target.registers == 32 else 4


def _add_word(
    task: KernelBody, layout: Layout, codes: list[Value], words: list[Pointer], sums: list[list[Variable]]
) -> None:
    operands, lanes = layout.operands, layout.lanes
    if operands.activation == torch.int8:
        passes = [[vector.reinterpret(I8, 4 * lanes) for vector in codes]]
    else:
        passes = [
            [((vector >> shift) & EVEN_BYTES).reinterpret(I16, 2 * lanes) for vector in codes] for shift in (0, 8)
        ]
    for index, vectors in enumerate(passes):
        for row_words, row_sums in zip(words, sums, strict=True):
            word = row_words[index]
            for vector, total in zip(vectors, row_sums, strict=True):
                total.set(operands.add_products(task, total, vector, word))


def _sum_group(
    task: KernelBody, layout: Layout, tile: Tile, slots: list[Slot], index: Value, within: Value
) -> list[list[Value]]:
    """The integer sums of the panel's group `index`, which is `within` its segment, as floats: [row][vector]."""
    group, chunk_bytes, chunks = Group(layout, tile.panel, index), layout.code_bytes(CHUNK), layout.group // CHUNK
    words_each = 4 // layout.operands.per_word
    starts = [slot.first_sums[within] if layout.centre else task.value(0, I32) for slot in slots]
    sums = [[Variable(start.broadcast(layout.lanes)) for _ in range(2)] for start in starts]
    with task.loop(0, chunks) as chunk:
        ahead = tile.prefetch_from + (index * chunks + chunk) * tile.prefetch_step
        for offset in range(0, chunk_bytes + CACHE_LINE // 2, CACHE_LINE):
            (ahead + offset).prefetch()
        for word in range(WORDS):
            place = ((within * chunks + chunk) * WORDS + word) * words_each
            codes = layout.read_codes(task, group.codes + chunk * chunk_bytes, word)
            _add_word(task, layout, codes, [slot.words + place for slot in slots], sums)
    return [[layout.operands.whole_words(task, total).convert("sitofp", F32) for total in row] for row in sums]


def _scale_super_block(
    task: KernelBody, layout: Layout, first: Group, slots: list[Slot], partial: list[list[Variable]]
) -> None:
    """Apply the scale that its groups share, and add their minimums, which are summed in integers."""
    for row in partial:
        for half, part in enumerate(row):
            part.set(part * first.block_floats("scales", half))
    if not layout.has_shared_minimums:
        return
    sums = [[Variable(task.value(0, I32).broadcast(layout.lanes)) for _ in range(2)] for _ in slots]
    with task.loop(0, layout.segment // layout.scheme.group // 2) as pair:
        multipliers = [first.minimum_multipliers(pair, half) for half in range(2)]
        for slot, row_sums in zip(slots, sums, strict=True):
            for vector, total in zip(multipliers, row_sums, strict=True):
                total.set(WIDE_OPERANDS.add_products(task, total, vector, slot.short_sums.to(I32)[pair]))
    for row, row_sums in zip(partial, sums, strict=True):
        for half, (part, total) in enumerate(zip(row, row_sums, strict=True)):
            part.set(total.convert("sitofp", F32).fma(first.block_floats("minimums", half), part))


def _multiply_tile(task: KernelBody, layout: Layout, tile: Tile, height: int) -> None:
    lanes, groups, per_segment = layout.lanes, task.integer("groups"), layout.segment // layout.group
    for index in range(2 * height):
        (tile.totals + index * lanes).store(task.floats(0.0, lanes))
    with task.loop(0, groups, per_segment) as first:
        scratch = task.pointer("scratch") + first // per_segment * task.integer("segment_stride")
        scratch += tile.top * Slot.size(layout)
        slots = [Slot(layout, scratch + row * Slot.size(layout)) for row in range(height)]
        # Adding minus zero changes nothing, so LLVM drops it where a segment is one group.
        partial = [[Variable(task.floats(-0.0, lanes)) for _ in range(2)] for _ in slots]
        with task.loop(0, (groups - first).at_most(per_segment) if per_segment > 1 else 1) as within:
            sums = _sum_group(task, layout, tile, slots, first + within, within)
            group = Group(layout, tile.panel, first + within)
            for half in range(2):
                scale = group.scale(half)
                offset = group.offset(half, scale) if layout.has_offsets else None
                for slot, row_sums, row in zip(slots, sums, partial, strict=True):
                    value = row_sums[half].fma(scale, row[half])
                    row[half].set(value if offset is None else offset.fma(slot.sums[within], value))
        if layout.scheme.super_block:
            _scale_super_block(task, layout, Group(layout, tile.panel, first), slots, partial)
        for index, part in enumerate(part for row in partial for part in row):
            total = tile.totals + index * lanes
            total.store(part.fma(slots[index // 2].scale[0], total.load(lanes)))


def _weights_of_input(task: KernelBody, layout: Layout, panel: Pointer, index: Value) -> list[Value]:
    """Dequantized, for both vectors of outputs."""
    lanes, group = layout.lanes, Group(layout, panel, index // layout.group)
    chunk, words = group.codes + index % layout.group // CHUNK * layout.code_bytes(CHUNK), task.stack(8 * lanes, I32)
    for word in range(WORDS):
        for half, codes in enumerate(layout.read_codes(task, chunk, word)):
            (words + (2 * word + half) * lanes).store(codes)
    weights = []
    for half in range(2):
        codes = (words + (index % CHUNK // 4 * 2 + half) * lanes).load(lanes)
        weights.append(group.dequantize(half, (codes >> (index % 4 * 8).convert("trunc", I32)) & 0xFF))
    return weights


def product(task: KernelBody, layout: Layout) -> None:
    lanes, max_height, panel_bytes = layout.lanes, _max_height(task), task.integer("panel_bytes")
    panel, bias = task.pointer("weights", I8) + task.column * panel_bytes, task.pointer("bias")
    totals = task.stack(max_height * 2 * lanes)
    chunks = task.integer("groups") * (layout.group // CHUNK)

    for index, tiles, top, bottom in tiles_of(task, max_height):
        # With several tiles, each prefetches its part of the next panel while it computes on this one.
        share = panel_bytes // tiles
        ahead = (panel_bytes + index * share).where(tiles > 1, PREFETCH_BYTES)
        tile = Tile(panel, top, totals, panel + ahead, (share + chunks - 1) // chunks)
        for height in task.each_case(bottom - top, range(1, max_height + 1)):
            _multiply_tile(task, layout, tile, height)
        with task.loop(0, bottom - top) as row:
            products, biases = totals + row * (2 * lanes), bias + task.column * (2 * lanes)
            sums = [Variable((products + at).load(lanes) + (biases + at).load(lanes)) for at in (0, lanes)]
            outliers = FloatInputs(task, top + row)
            with task.loop(0, outliers.count) as entry:
                for weight, total in zip(
                    _weights_of_input(task, layout, panel, outliers.index(entry)), sums, strict=True
                ):
                    total.set(weight.fma(outliers.value(entry), total))
            write_row(task, top + row, *sums)


def dequantize(task: KernelBody, layout: Layout) -> None:
    """The rows `ids` of the weight, with their inputs in the stored order."""
    lanes, inputs = layout.lanes, task.integer("inputs")
    vectors = task.stack(2 * lanes)
    with task.loop(task.start, task.stop) as row:
        id = task.pointer("ids", I32)[row].convert("sext", task.start.element)
        panel = task.pointer("weights", I8) + id // (2 * lanes) * task.integer("panel_bytes")
        with task.loop(0, inputs) as index:
            for half, weight in enumerate(_weights_of_input(task, layout, panel, index)):
                (vectors + half * lanes).store(weight)
            task.pointer("out")[row * inputs + index] = vectors[id % (2 * lanes)]
