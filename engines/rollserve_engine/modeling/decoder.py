"""A whole decoder: its embedding, the program of its layers, and its head."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..generation.backend import Report
from ..generation.sequence import Chunk
from ..kernels.interface import Rows
from ..kernels.lazy_tensor import identity
from ..metadata.description import Description
from ..metadata.roles import Role
from ..protocol.control import PACKING, LoadProgress
from ..weights.mapping import drop_pages
from .families import family_of
from .families.family import Family
from .image_inputs import image_rows, mrope_positions
from .layers.norm import normed_residual
from .packing import NamedMatrix, Packer
from .program import Program, Scope
from .recording import Recorder

HEAD = "lm_head"
# How transformers has begun the names of a vision-language model's text weights, in its files and in its classes.
_TEXT_MODEL = re.compile(r"(model\.)?(language_model|text_model)\.(model\.)?|model\.(?=(embed_tokens|layers|norm)\.)")


def by_model_name(weights: Mapping[str, Tensor], family: Family, tied: bool) -> dict[str, Tensor]:
    """Under the names of a transformers model, whichever way the files have them."""
    named = {}
    for name, weight in weights.items():
        inner = name[match.end() :] if (match := _TEXT_MODEL.match(name)) else name
        first, _, rest = inner.partition(".")
        if first in (HEAD, family.stored_head):
            named[f"{HEAD}.{rest}"] = weight
        elif match or "." not in family.decoder:  # Beside a text model lies its image encoder.
            named[inner if first == family.decoder else f"{family.decoder}.{inner}"] = weight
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
        family = family_of(description)
        self._logit_softcap = description.logit_softcap
        packer = weights = Recorder(packer, by_model_name(weights, family, description.tied))
        width = len(weights[f"{family.decoder}.{family.final_norm}.weight"])
        self.program = Program(packer, width, max_rows)
        root = Scope(self.program, weights)
        decoder = root / family.decoder
        self._positions = decoder.pack([family.positions], Role.EMBEDDING) if family.positions else None
        if family.before_layers:
            family.before_layers(decoder, description)
        layers = replace(decoder / family.layers, transposed=family.transposed)
        self._pad_token_id, self._has_deepstack_rows = description.pad_token_id, False
        self._deepstack = [self.program.buffer(f"deepstack {index}", width) for index in range(description.deepstack)]
        for index, layer in enumerate(description.layers):
            report(LoadProgress(PACKING, index, len(description.layers), "layers"))
            family.layer(layers / index, layer)
            if index < description.deepstack:
                self._add_deepstack(index)
        normed_residual(decoder / family.final_norm, description.final_norm)

        head, embedding = (root / HEAD).matrix, (decoder / family.embedding).matrix
        if identity(head.weight) == identity(embedding.weight):
            both = NamedMatrix([*head.names, *embedding.names], head.weight)
            self.head = self._embedding = self.program.pack_vocabulary(both, Role.HEAD, (root / HEAD).bias)
        else:
            self.head = self.program.pack_vocabulary(head, Role.HEAD, (root / HEAD).bias)
            self._embedding = self.program.pack_vocabulary(embedding, Role.EMBEDDING)
        self.program.embed_tokens(self._embedding, self.program.residual, description.embedding_scale)
        self._sum_embeddings = self._sum_over_ranks([out for _, out, _ in self.program.embeddings])
        self._sum_deepstack = self._sum_over_ranks(self._deepstack)
        self.packed = weights.finish(description)

    def _sum_over_ranks(self, buffers: list[Tensor]) -> Callable[[], None]:
        program, collectives = self.program, self.program.packer.collectives
        if not collectives:
            return lambda: None
        return program.kernels.program([collectives.all_reduce(buffer, buffer, program.rows) for buffer in buffers])

    def _add_deepstack(self, index: int) -> None:
        """Qwen3-VL adds more of an image's features after each of the first layers."""
        program = self.program
        program.carried[f"deepstack {index}"] = self._deepstack[index]
        program.ops.append(program.kernels.add(self._deepstack[index], program.residual, program.rows))

    def logits(self, normed: Tensor) -> Tensor:
        logits, kernels = self.head(normed), self.program.kernels
        if self._logit_softcap and len(logits):
            kernels.program([kernels.softcap(logits, self._logit_softcap, Rows(len(logits)))])()
        return logits

    def embed(self, token_ids: Tensor, positions: Tensor, chunks: Sequence[Chunk]) -> None:
        """Set the program's inputs for a step."""
        program, has_images = self.program, any(chunk.images for chunk in chunks)
        program.rows.value = rows = len(token_ids)
        pictured, features = image_rows(chunks) if has_images else ([], [])
        if pictured:
            token_ids = token_ids.index_fill(0, token_ids.new_tensor(pictured), self._pad_token_id)
        for table, out, scale in program.embeddings:
            out[:rows] = table.lookup(token_ids) if scale == 1 else table.lookup(token_ids) * scale
        self._place_features(pictured, features)
        self._sum_embeddings()
        if self._positions:
            program.residual[:rows] += self._positions.lookup(positions)
        for rope, tables in program.rotary_tables.items():
            if has_images and rope.axes:
                tables.select_by_axis(mrope_positions(chunks, positions.device), chunks)
            else:
                tables.select(positions, chunks)

    def _place_features(self, rows: list[int], features: list[Tensor]) -> None:
        if self._has_deepstack_rows:
            for buffer in self._deepstack:
                buffer.zero_()
        self._has_deepstack_rows = bool(rows)
        if rows:
            buffers = self.program.residual, *self._deepstack
            if self.program.packer.rank:  # Only rank 0 has the features, and the sums bring them here.
                self.program.residual[rows] = 0
            else:
                for buffer, part in zip(buffers, torch.cat(features).chunk(len(buffers), dim=1), strict=True):
                    buffer[rows] = part.to(buffer)
            self._sum_deepstack()
