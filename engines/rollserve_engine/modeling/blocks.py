"""Some consecutive layers of a decoder, without its embedding and its head: what one server of a swarm computes."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..metadata.description import Description
from .decoder import by_model_name
from .families import family_of
from .program import Program, Scope


def record_blocks(
    program: Program,
    description: Description,
    weights: Mapping[str, Tensor],
    blocks: range,
    on_block: Callable[[int], None],
) -> dict[int, list[Any]]:
    """Each block's part of `program.ops`. It reads and writes `program.residual`, and needs nothing else of another."""
    family = family_of(description)
    root = Scope(program, by_model_name(weights, family, tied=False))
    layers, ops = replace(root / family.decoder / family.layers, transposed=family.transposed), {}
    for block in blocks:
        on_block(block)
        first = len(program.ops)
        family.layer(layers / block, description.layers[block])
        ops[block] = program.ops[first:]
    return ops
