"""Where a panel keeps its codes and scales: how they are put there, and how a kernel reads them.

A panel is a run of blocks, one for each float scale. A block starts with its scales, and the bytes of its groups. Then
come its codes, in chunks of 16 inputs. In a chunk, each lane of a vector has a word for 4 inputs of one output. The low
halves of its bytes are for the panel's first vector of outputs, and the high halves for the second. Codes of 5 or 6
bits have their other bits in one or two more vectors, and those of 8 bits have whole bytes.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from .....metadata.quantization.scheme import FLOAT_BYTES, Scheme
from ...jit.code import F16, F32, I16, I32, Pointer, Value
from ...jit.compiler import KernelBody
from ...jit.target import Target
from ..dot_products import Operands, look_up

CHUNK, WORDS = 16, 4  # inputs, and words of them
BYTES = 0x0101_0101  # times a byte, that byte in each place of a word
WHOLE_ROW = 1 << 30
# Inputs whose activations share a scale. Fine codes need fine activations, and coarse ones gain speed from long runs.
LONG_SEGMENT, SHORT_SEGMENT = 128, 32
WIDE_OPERANDS = Operands(torch.int16, torch.int16)


def _centre(scheme: Scheme) -> int:
    if scheme.table:
        return 128
    return 1 << (scheme.bits - 1) if scheme.zero_point is None else scheme.zero_point


@dataclass(frozen=True)
class Layout:
    """All that a kernel is specialised to. It does not depend on a matrix's shape."""

    scheme: Scheme
    lanes: int
    operands: Operands
    segment: int
    group: int  # inputs that are summed in integers: a stored group, or an even part of it

    @classmethod
    def choose(cls, scheme: Scheme, inputs: int, target: Target) -> "Layout":
        if scheme.group >= inputs and not scheme.super_block:
            scheme = replace(scheme, group=WHOLE_ROW)
        if scheme.scale_dtype == "float16" and not target.converts_float16:
            scheme = replace(scheme, scale_dtype="float32")
        centre, highest = _centre(scheme), 255 if scheme.table else (1 << scheme.bits) - 1
        operands = Operands.fastest(torch.int8, target)
        # Without VNNI, the sum of two products of bytes is clipped to 16 bits.
        if operands.weight != torch.uint8 or (operands.short_sums and highest > 127):
            operands = WIDE_OPERANDS
        segment = scheme.super_block or (LONG_SEGMENT if scheme.bits == 4 else SHORT_SEGMENT)
        group = math.gcd(scheme.group, segment)
        while operands.short_sums and group // 2 * max(centre, highest - centre) * 127 >= 1 << 15:
            group //= 2
        if group < CHUNK:
            operands, group = WIDE_OPERANDS, math.gcd(scheme.group, segment)
        return cls(scheme, target.lanes, operands, segment, group)

    @property
    def centre(self) -> int:
        """The kernel takes this from every code, by starting each sum at `-centre * sum(activations)`."""
        return _centre(self.scheme)

    @property
    def has_offsets(self) -> bool:
        """Whether each group adds a float times its activations' sum."""
        return self.scheme.zero_point is None or (self.scheme.minimums and not self.scheme.super_block)

    @property
    def has_shared_minimums(self) -> bool:
        return self.scheme.minimums and bool(self.scheme.super_block)

    @cached_property
    def header(self) -> dict[str, int]:
        """The bytes that a block has for each output, by the fields of `QuantizedRows`, in their order."""
        scheme = self.scheme
        floats, groups = FLOAT_BYTES[scheme.scale_dtype], scheme.block // scheme.group
        sizes = {
            "scales": floats,
            "minimums": floats * scheme.minimums,
            "scale_multipliers": groups * bool(scheme.super_block),
            "minimum_multipliers": groups * bool(scheme.super_block and scheme.minimums),
            "zero_points": groups * (scheme.zero_point is None),
        }
        return {name: size for name, size in sizes.items() if size}

    def header_bytes(self, before: str | None = None) -> int:
        names = list(self.header)
        return 2 * self.lanes * sum(self.header[name] for name in names[: names.index(before) if before else None])

    def code_bytes(self, inputs: int) -> int:
        return inputs // CHUNK * self.scheme.bits * 4 * self.lanes

    def blocks(self, inputs: int) -> tuple[int, int]:
        """How many a row has, and the inputs in each."""
        block = -(-inputs // self.group) * self.group if self.scheme.group == WHOLE_ROW else self.scheme.block
        return -(-inputs // block), block

    def panel_shape(self, inputs: int) -> tuple[int, int]:
        count, block = self.blocks(inputs)
        return count, self.header_bytes() + self.code_bytes(block)

    def _high_bits(self, word: int, half: int) -> tuple[int, int]:
        """Which vector after a chunk's first four has the bits above the fourth, and how far up in its bytes."""
        return divmod((word * 2 + half) * (self.scheme.bits - 4), 8)

    def _fields(self, panels: Tensor) -> dict[str, Tensor]:
        """Views of [panels, blocks, bytes], each [panels, outputs, blocks, vectors, values that lie together]."""
        views = {}
        for name, size in self.header.items():
            data = panels.narrow(2, self.header_bytes(name), size * 2 * self.lanes)
            dtype = torch.uint8 if name == "zero_points" else torch.int8
            data = data.view(getattr(torch, self.scheme.scale_dtype) if name in ("scales", "minimums") else dtype)
            together = 2 if name == "minimum_multipliers" else 1  # One instruction multiplies a pair.
            views[name] = data.unflatten(2, (-1, 2 * self.lanes, together)).permute(0, 3, 1, 2, 4)
        return views

    def _vectors(self, panels: Tensor) -> Tensor:
        """A view of the codes, as words: [vector of a chunk, panels, lanes, blocks, chunks]."""
        words = panels[:, :, self.header_bytes() :].view(torch.int32)
        return words.view(*words.shape[:2], -1, self.scheme.bits, self.lanes).permute(3, 0, 4, 1, 2)

    def pack(self, rows: dict[str, Tensor], panels: Tensor) -> None:
        """`rows` has the fields of `QuantizedRows`, each [panels, outputs of a panel, values]."""
        for name, view in self._fields(panels).items():
            view.copy_(_padded(rows[name], view.shape[2:].numel()).view(view.shape))
        vectors, bits = self._vectors(panels), self.scheme.bits
        _, count, _, blocks, chunks = vectors.shape
        words = _padded(rows["codes"], blocks * chunks * CHUNK).view(torch.int32)
        # [word, half, panels, lanes, blocks, chunks], laid out as the panels are
        words = words.view(count, 2, self.lanes, blocks, chunks, WORDS).permute(0, 3, 4, 5, 1, 2).contiguous()
        words = words.permute(3, 4, 0, 5, 1, 2)
        if bits == 8:
            vectors.unflatten(0, (WORDS, 2)).copy_(words)
            return
        low = words if bits == 4 else words & (0x0F * BYTES)
        torch.add(low[:, 0], low[:, 1], alpha=16, out=vectors[:WORDS])
        if bits > 4:
            high = (words - low).bitwise_right_shift_(4)
            vectors[WORDS:] = 0
            for word in range(WORDS):
                for half in range(2):
                    vector, shift = self._high_bits(word, half)
                    vectors[WORDS + vector].add_(high[word, half], alpha=1 << shift)

    def read_codes(self, task: KernelBody, chunk: Pointer, word: int) -> list[Value]:
        """One word of inputs for both vectors of outputs, with a code in each byte."""
        bits, lanes = self.scheme.bits, self.lanes

        def vector(index: int) -> Value:
            return (chunk.to(I32) + index * lanes).load(lanes)

        if bits == 8:
            return [vector(2 * word + half) for half in range(2)]
        both = vector(word)
        codes = [both & (0x0F * BYTES), (both >> 4) & (0x0F * BYTES)]
        for half in range(2 * (bits > 4)):
            index, shift = self._high_bits(word, half)
            high = vector(WORDS + index)
            high = high << (4 - shift) if shift <= 4 else high >> (shift - 4)
            codes[half] = codes[half] | (high & (((1 << bits) - 16) * BYTES))
        if table := self.scheme.table:
            return [look_up(task, [value + self.centre for value in table], code) for code in codes]
        return codes


def _padded(values: Tensor, width: int) -> Tensor:
    return functional.pad(values, (0, width - values.shape[-1])) if width > values.shape[-1] else values


class Group:
    """One group of a panel, as a kernel sees it."""

    def __init__(self, layout: Layout, panel: Pointer, index: Value) -> None:
        scheme, per_block = layout.scheme, layout.scheme.block // layout.group
        self._layout, within = layout, index % per_block
        self._block = panel + index // per_block * (layout.header_bytes() + layout.code_bytes(scheme.block))
        self._stored_group = within // (scheme.group // layout.group)
        self.codes = self._block + (within * layout.code_bytes(layout.group) + layout.header_bytes())

    def block_floats(self, name: str, half: int) -> Value:
        """Its block's scales, or minimums."""
        layout, dtype = self._layout, self._layout.scheme.scale_dtype
        field = (self._block + layout.header_bytes(name)).to({"float16": F16, "bfloat16": I16, "float32": F32}[dtype])
        values = (field + half * layout.lanes).load(layout.lanes)
        if dtype == "bfloat16":
            return (values.convert("zext", I32) << 16).convert("bitcast", F32)
        return values.convert("fpext", F32) if dtype == "float16" else values

    def minimum_multipliers(self, pair: Value, half: int) -> Value:
        """Those of two groups of its block, in the halves of each word."""
        lanes, field = self._layout.lanes, self._block + self._layout.header_bytes("minimum_multipliers")
        return (field + (pair * 2 + half) * (2 * lanes)).load(2 * lanes).convert("sext", I16)

    def _bytes(self, name: str, half: int, extension: str) -> Value:
        layout = self._layout
        field = self._block + (self._stored_group * (2 * layout.lanes) + layout.header_bytes(name))
        return (field + half * layout.lanes).load(layout.lanes).convert(extension, I32).convert("sitofp", F32)

    def scale(self, half: int) -> Value:
        """In a super-block, only the group's multiplier."""
        if self._layout.scheme.super_block:
            return self._bytes("scale_multipliers", half, "sext")
        return self.block_floats("scales", half)

    def offset(self, half: int, scale: Value) -> Value:
        """What a weight has besides `scale * (code - centre)`, if the layout `has_offsets`."""
        layout, terms = self._layout, []
        if layout.scheme.zero_point is None:
            terms.append(scale * (float(layout.centre) - self._bytes("zero_points", half, "zext")))
        if layout.scheme.minimums and not layout.scheme.super_block:
            terms.append(self.block_floats("minimums", half))
        return sum(terms[1:], terms[0])

    def dequantize(self, half: int, codes: Value) -> Value:
        layout, scale = self._layout, self.scale(half)
        weights = (codes - layout.centre).convert("sitofp", F32) * scale
        if layout.has_offsets:
            weights = weights + self.offset(half, scale)
        if layout.scheme.super_block:
            weights = weights * self.block_floats("scales", half)
        if layout.has_shared_minimums:
            pair = self.minimum_multipliers(self._stored_group // 2, half).convert("sitofp", F32)
            own = pair.every_other(0).where((self._stored_group % 2).equals(0), pair.every_other(1))
            weights = own.fma(self.block_floats("minimums", half), weights)
        return weights
