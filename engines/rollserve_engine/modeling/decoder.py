"""A whole decoder: its embedding, the program of its layers, and its head."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ..generation.backend import Report
from ..kernels.lazy_tensor import identity
from ..metadata.description import Description
from ..metadata.roles import Role
from ..protocol.control import PACKING, LoadProgress
from ..weights.mapping import drop_pages
from .families import FAMILIES
from .families.family import Family
from .layers.norm import normed_residual
from .packing import NamedMatrix, Packer
from .program import Program, Scope

HEAD = "lm_head"


def _by_model_name(weights: Mapping[str, Tensor], family: Family, tied: bool) -> dict[str, Tensor]:
    """Under the names of a transformers model, whichever way the files have them."""
    named = {}
    for name, weight in weights.items():
        first, _, rest = name.partition(".")
        if first in (HEAD, family.stored_head):
            name = f"{HEAD}.{rest}"
        elif first != family.decoder:  # The decoder was saved by itself.
            name = f"{family.decoder}.{name}"
        named[name] = weight
    pair = f"{family.decoder}.{family.embedding}.weight", f"{HEAD}.weight"
    stored = [named[name] for name in pair if name in named]
    if tied and stored and _are_equal(stored[0], stored[-1]):
        if identity(stored[0]) != identity(stored[-1]):
            drop_pages(stored[-1])
        named |= dict.fromkeys(pair, stored[0])
    return named


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return identity(first) == identity(second) or torch.equal(first, second)


class Decoder:
    def __init__(
        self, description: Description, weights: Mapping[str, Tensor], packer: Packer, max_rows: int, report: Report
    ) -> None:
        """The weights are freed as they are packed."""
        family = FAMILIES[description.model_type]
        weights = _by_model_name(weights, family, description.tied)
        self.program = Program(packer, len(weights[f"{family.decoder}.{family.final_norm}.weight"]), max_rows)
        root = Scope(self.program, weights)
        decoder = root / family.decoder
        self._positions = decoder.pack([family.positions], Role.EMBEDDING) if family.positions else None
        layers = replace(decoder / family.layers, transposed=family.transposed)
        for index, layer in enumerate(description.layers):
            report(LoadProgress(PACKING, index, len(description.layers), "layers"))
            family.layer(layers / index, layer)
        normed_residual(decoder / family.final_norm, description.final_norm)

        head, embedding = (root / HEAD).matrix, (decoder / family.embedding).matrix
        if identity(head.weight) == identity(embedding.weight):
            both = NamedMatrix([*head.names, *embedding.names], head.weight)
            self.head = self._embedding = packer.pack([both], Role.HEAD, (root / HEAD).bias)
        else:
            self.head, self._embedding = root.pack([HEAD], Role.HEAD), packer.pack([embedding], Role.EMBEDDING)

    def embed(self, token_ids: Tensor, positions: Tensor, end: int) -> None:
        """Set the program's inputs for a step. All of `positions` are below `end`."""
        program = self.program
        program.rows.value = rows = len(token_ids)
        program.residual[:rows] = self._embedding.lookup(token_ids)
        if self._positions:
            program.residual[:rows] += self._positions.lookup(positions)
        for tables in program.rotary_tables.values():
            tables.select(positions, end)
