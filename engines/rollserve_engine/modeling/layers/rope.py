"""Rotary position embedding."""

from torch import Tensor

from ...metadata.rope import Rope
from ..program import Program
from ..rotary_tables import RotaryTables


def rotate(program: Program, rope: Rope, heads: Tensor) -> None:
    """In place, on [rows, heads, width]. Layers with the same RoPE share its tables."""
    if rope not in program.rotary_tables:
        program.rotary_tables[rope] = RotaryTables(rope, program.max_rows, program.kernels.device)
    tables = program.rotary_tables[rope]
    program.ops.append(program.kernels.rotate(heads, tables.cos, tables.sin, program.rows))
