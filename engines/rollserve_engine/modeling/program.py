"""What layers record into: kernel calls, each bound once to buffers that all layers share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..generation.backend import LoadError
from ..kernels.collectives import Partition
from ..kernels.interface import AttentionConfig, CacheLayout, CacheShape, DeltaWeights, Linear, Rows, StateShape
from ..metadata.roles import Role, layer_of
from ..metadata.rope import Rope
from ..weights.views import has_reordered_inputs, take_rows
from .packing import NamedMatrix, Packer
from .rotary_tables import RotaryTables
from .sharding import Sharded, VocabularyShard, divide_aligned, with_rows


class Attend(NamedTuple):
    """Stands among the kernel calls for those of a cache, which comes later. The tensors are [rows, heads, width]."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    config: AttentionConfig


class Recur(NamedTuple):
    """The same for the recurrent state."""

    qkv: Tensor
    b: Tensor
    a: Tensor
    out: Tensor
    weights: DeltaWeights


class CacheCall(NamedTuple):
    layer: int  # among those of its kind in the `CacheLayout`
    arguments: Attend | Recur


class TokenEmbedding(NamedTuple):
    table: Linear[Any]
    out: Tensor
    scale: float


class Program:
    """A step looks its tokens up in the `embeddings`, sets `rows`, and runs `ops`."""

    def __init__(self, packer: Packer, hidden_size: int, max_rows: int) -> None:
        self.packer, self.kernels, self.max_rows = packer, packer.kernels, max_rows
        self.rows = Rows(0)
        self.ops: list[Any] = []
        self.rotary_tables: dict[Rope, RotaryTables] = {}
        self._buffers: dict[tuple[str, int], Tensor] = {}
        self.residual, self.normed = self.buffer("residual", hidden_size), self.buffer("normed", hidden_size)
        self.embeddings: list[TokenEmbedding] = []
        self.carried = {"residual": self.residual, "normed": self.normed}  # what is read across an attention
        self.cache_layout = CacheLayout()
        self.kv_heads: dict[int, int] = {}  # of each layer so far, on all the ranks together
        self.mixing_ops = 0  # After so many of the `ops`, rows no longer read one another.

    def attend(self, call: Attend, shared_with: int | None) -> None:
        """Layers that share another's keys and values come last, so that layer's index is its place in the cache."""
        stored = self.cache_layout.attention
        self.ops.append(CacheCall(len(stored) if shared_with is None else shared_with, call))
        if shared_with is None:
            stored.append((CacheShape(call.k.shape[1], call.k.shape[2], call.v.shape[2]), call.config.window))

    def recur(self, call: Recur, shape: StateShape) -> None:
        self.ops.append(CacheCall(len(self.cache_layout.states), call))
        self.cache_layout.states.append(shape)

    def end_mixing(self, out: Tensor) -> None:
        """Of an attention's buffers, only `out` is read from here on."""
        self.mixing_ops, self.carried["attended"] = len(self.ops), out

    def embed_tokens(self, table: Linear[Any], out: Tensor, scale: float) -> None:
        self.embeddings.append(TokenEmbedding(table, out, scale))

    def buffer(self, use: str, width: int, *, copies: int = 1) -> Tensor:
        """With room for so many `copies` of each row."""
        if (use, width) not in self._buffers:
            self._buffers[use, width] = self.kernels.buffer(self.max_rows * copies, width)
        return self._buffers[use, width]

    def pack(
        self,
        matrices: Sequence[NamedMatrix],
        role: Role,
        bias: Tensor | None,
        rows: Sequence[slice] = (),
        *,
        gated: bool = False,
    ) -> Linear[Any]:
        """One product for matrices that share their input. A rank gets only its `rows` of them, if any are given."""
        if rows and self.packer.collectives:
            matrices, bias = with_rows(matrices, rows), None if bias is None else take_rows(bias, rows)
        return self.packer.pack(matrices, role, bias, gated=gated)

    def pack_columns(self, matrix: NamedMatrix, role: Role, bias: Tensor | None, columns: Partition) -> Linear[Any]:
        """A product over this rank's inputs. The ranks' products are to be summed, so only the first has the bias."""
        if self.packer.collectives:
            matrix, bias = matrix._replace(columns=columns.own), None if self.packer.rank else bias
        return self.packer.pack([matrix], role, bias)

    def pack_vocabulary(self, matrix: NamedMatrix, role: Role, bias: Tensor | None = None) -> Linear[Any]:
        tokens = divide_aligned(len(matrix.weight), self.packer)
        linear = self.pack([matrix], role, bias, [tokens.own])
        return VocabularyShard(linear, tokens, self.packer) if self.packer.collectives else linear

    def sum_over_ranks(self, record: Callable[[Tensor, bool], Any], out: Tensor, *, accumulate: bool) -> None:
        """`record` gives the operation that writes this rank's term to a buffer, or that adds it there."""
        if collectives := self.packer.collectives:
            term = self.buffer("term", out.shape[1])
            self.ops += [record(term, False), collectives.all_reduce(term, out, self.rows, accumulate=accumulate)]
        else:
            self.ops.append(record(out, accumulate))


@dataclass(frozen=True)
class Scope:
    """One module's weights, and the program that it records into. `scope / "mlp"` is a module inside it."""

    program: Program
    weights: Mapping[str, Tensor]
    path: str = ""
    transposed: bool = False  # Its matrices are stored [inputs, outputs].

    def __truediv__(self, name: str | int) -> "Scope":
        return replace(self, path=f"{self.path}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.path + name in self.weights

    @property
    def layer_index(self) -> int:
        return layer_of(self.path) or 0

    def tensor(self, name: str) -> Tensor:
        if name not in self:
            raise LoadError(f"the checkpoint lacks {self.path}{name}")
        return self.weights[self.path + name]

    @property
    def matrix(self) -> NamedMatrix:
        weight = self.tensor("weight")
        return NamedMatrix([f"{self.path}weight"], weight.T if self.transposed else weight)

    @property
    def bias(self) -> Tensor | None:
        return self.weights.get(f"{self.path}bias")

    def outputs(self, names: Sequence[str]) -> int:
        """Of these linear layers together, on all the ranks."""
        return sum(len((self / name).matrix.weight) for name in names)

    def pack(self, names: Sequence[str], role: Role, rows: Sequence[slice] = (), *, gated: bool = False) -> Linear[Any]:
        """As `Program.pack`, for these linear layers."""
        parts, bias = [self / name for name in names], None
        if any(part.bias is not None for part in parts):
            bias = torch.cat([torch.zeros(len(one.matrix.weight)) if one.bias is None else one.bias for one in parts])
        return self.program.pack([part.matrix for part in parts], role, bias, rows, gated=gated)

    def project(self, name: str, role: Role, given: Sharded, out: Tensor, *, accumulate: bool = False) -> None:
        """Multiply an activation that is divided among the ranks. Each of them gets the whole product."""
        program, layer, (x, columns) = self.program, self / name, given
        collectives, outputs = program.packer.collectives, divide_aligned(out.shape[1], program.packer)
        if has_reordered_inputs(layer.matrix.weight):
            linear = self.pack([name], role, [outputs.own])
        else:
            linear = program.pack_columns(layer.matrix, role, layer.bias, columns)
        # Asked of the packed matrix, since a load from the packed cache knows only the shape of the stored one.
        if collectives and linear.inputs > columns.length:
            # Every rank has some inputs of each group. So the ranks divide the outputs, and first exchange the inputs.
            whole, own = program.buffer("gathered", linear.inputs), program.buffer("term", linear.outputs)
            program.ops.append(collectives.all_gather(x, whole, program.rows, columns))
            program.ops.append(linear.multiply(whole, own, program.rows))
            program.ops.append(collectives.all_gather(own, out, program.rows, outputs, accumulate=accumulate))
        else:
            program.sum_over_ranks(
                lambda into, adds: linear.multiply(x, into, program.rows, accumulate=adds), out, accumulate=accumulate
            )

    def add_to_residual(self, name: str, role: Role, x: Sharded) -> None:
        self.project(name, role, x, self.program.residual, accumulate=True)
