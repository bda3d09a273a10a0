"""A tensor whose values stay in their `MatrixSource` until something computes with them.

It lets quantized weights go wherever dense ones do: into a transformers model, through its renaming and stacking,
and on to `Kernels.pack`. Kernels that can multiply codes take those from `runs`. To everything else it is the
dequantized weight.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .quantized import MatrixSource

aten = torch.ops.aten
READ_AT_ONCE = 1 << 20  # weights


class Run(NamedTuple):
    """Consecutive rows of one source."""

    source: MatrixSource
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start

    def pieces(self) -> Iterator["Run"]:
        """Each is small enough to hold in float32."""
        step = 64 * max(1, READ_AT_ONCE // (64 * self.source.shape[1]))
        return (Run(self.source, start, min(start + step, self.stop)) for start in range(self.start, self.stop, step))


class LazyTensor(Tensor):
    """A matrix, or a stack of them. Taking or joining whole rows keeps it lazy; any other operation dequantizes it."""

    runs: tuple[Run, ...]
    transposed: bool  # Its last two axes are the sources' inputs and outputs, in that order.

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, runs: Sequence[Run], dtype: torch.dtype, stack: Sequence[int] = (), transposed: bool = False
    ) -> "LazyTensor":
        matrix = sum(run.rows for run in runs) // math.prod(stack), runs[0].source.shape[1]
        with torch.inference_mode(False):  # A view of a normal tensor must be a normal tensor.
            self = Tensor._make_wrapper_subclass(cls, (*stack, *matrix[:: -1 if transposed else 1]), dtype=dtype)
        self.runs, self.transposed = tuple(runs), transposed
        return self

    @classmethod
    def of(cls, source: MatrixSource, dtype: torch.dtype, stack: Sequence[int] = ()) -> "LazyTensor":
        """With `stack`, the source holds that many matrices, one after another."""
        return cls([Run(source, 0, source.shape[0])], dtype, stack)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor({tuple(self.shape)}, {self.dtype})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """A copy is made to be changed, so it is dense."""
        dense = self.dequantized()
        return torch.nn.Parameter(dense, self.requires_grad) if isinstance(self, torch.nn.Parameter) else dense

    def as_dtype(self, dtype: torch.dtype) -> "LazyTensor":
        """`to` would dequantize it."""
        return LazyTensor(self.runs, dtype, self.shape[:-2], self.transposed)

    def dequantized(self, dtype: torch.dtype | None = None) -> Tensor:
        out = torch.empty(sum(run.rows for run in self.runs), self.runs[0].source.shape[1], dtype=dtype or self.dtype)
        pieces = [piece for run in self.runs for piece in run.pieces()]
        for piece, rows in zip(pieces, out.split([piece.rows for piece in pieces]), strict=True):
            rows.copy_(piece.source.dequantize(piece.start, piece.stop))
        out = out.view(*self.shape[:-2], -1, out.shape[1])
        return out.mT if self.transposed else out

    def _rows(self, start: int, stop: int) -> list[Run]:
        """Counted through the whole stack."""
        taken = []
        for run in self.runs:
            if max(start, 0) < min(stop, run.rows):
                taken.append(Run(run.source, run.start + max(start, 0), run.start + min(stop, run.rows)))
            start, stop = start - run.rows, stop - run.rows
        return taken

    @property
    def _outputs(self) -> int:
        return self.shape[-1 if self.transposed else -2]

    def _is_outputs_axis(self, dim: int) -> bool:
        return dim % self.dim() == self.dim() - (1 if self.transposed else 2)

    def _matrix(self, index: int, start: int = 0, stop: int | None = None) -> list[Run]:
        first = index * self._outputs
        return self._rows(first + start, first + (self._outputs if stop is None else stop))

    def _like(self, runs: Sequence[Run], stack: Sequence[int] | None = None) -> "LazyTensor":
        return LazyTensor(runs, self.dtype, self.shape[:-2] if stack is None else stack, self.transposed)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        lazily = _LAZY_OPERATIONS.get(function)
        if lazily and (result := lazily(*args, **kwargs)) is not None:
            return result
        if (result := function.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if function._schema.is_mutable and isinstance(args[0], cls):
            raise TypeError(f"quantized weights cannot be changed in place ({function})")
        if function is aten._to_copy.default:  # Straight to the new type, so that it is rounded once.
            return function(args[0].dequantized(kwargs.get("dtype")), **kwargs)
        if function is aten.copy_.default:
            return function(args[0], args[1].dequantized(args[0].dtype))
        with torch.inference_mode(False):  # The result may count as a view.
            args, kwargs = tree_map_only(cls, cls.dequantized, (args, kwargs))
            return function(*args, **kwargs)


def is_quantized(weight: Tensor) -> bool:
    return isinstance(weight, LazyTensor) and any(run.source.scheme for run in weight.runs)


def identity(weight: Tensor) -> Hashable:
    """Equal for tied weights, for as long as both live."""
    return weight.runs if isinstance(weight, LazyTensor) else weight.data_ptr() or id(weight)


# Each of these gives None where its result cannot be lazy.


def _same(x: LazyTensor, **_: Any) -> LazyTensor:
    return x._like(x.runs)


def _transpose(x: LazyTensor, first: int = 0, second: int = 1) -> LazyTensor | None:
    if {first % x.dim(), second % x.dim()} != {x.dim() - 1, x.dim() - 2}:
        return None
    return LazyTensor(x.runs, x.dtype, x.shape[:-2], not x.transposed)


def _permute(x: LazyTensor, dims: Sequence[int]) -> LazyTensor | None:
    return _transpose(x) if list(dims) == [1, 0] else None


def _slice(x: LazyTensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
    start, end, _ = slice(start, end).indices(x.shape[dim])
    if step == 1 and end - start == x.shape[dim]:
        return _same(x)
    if step != 1 or end <= start or not x._is_outputs_axis(dim):
        return None
    return x._like([run for index in range(math.prod(x.shape[:-2])) for run in x._matrix(index, start, end)])


def _split(x: LazyTensor, sizes: int | Sequence[int], dim: int = 0) -> list[Tensor] | None:
    if not x._is_outputs_axis(dim):
        return None
    if isinstance(sizes, int):
        sizes = [min(sizes, x.shape[dim] - start) for start in range(0, x.shape[dim], sizes)]
    return [x.narrow(dim, sum(sizes[:index]), size) for index, size in enumerate(sizes)]


def _select(x: LazyTensor, dim: int, index: int) -> Tensor | None:
    if x.dim() == 2 and dim == 0:
        with torch.inference_mode(False):  # The result counts as a view.
            return _embedding(x, torch.tensor(index % len(x)))
    return x._like(x._matrix(index % len(x)), ()) if x.dim() == 3 and dim == 0 else None


def _unbind(x: LazyTensor, dim: int = 0) -> list[Tensor] | None:
    return [x[index] for index in range(len(x))] if x.dim() == 3 and dim == 0 else None


def _alike(parts: Sequence[Any]) -> bool:
    return all(isinstance(part, LazyTensor) and part.transposed == parts[0].transposed for part in parts)


def _cat(parts: Sequence[LazyTensor], dim: int = 0) -> LazyTensor | None:
    if not (_alike(parts) and parts[0]._is_outputs_axis(dim)):
        return None
    matrices = range(math.prod(parts[0].shape[:-2]))
    return parts[0]._like([run for index in matrices for part in parts for run in part._matrix(index)])


def _stack(parts: Sequence[LazyTensor], dim: int = 0) -> LazyTensor | None:
    if not (_alike(parts) and parts[0].dim() == 2 and dim == 0):
        return None
    return parts[0]._like([run for part in parts for run in part.runs], [len(parts)])


def _embedding(x: LazyTensor, ids: Tensor, *_: Any) -> Tensor | None:
    """Reads only the rows that are asked for."""
    if x.transposed or not ids.numel():
        return None
    rows = x._like([run for id in ids.flatten().tolist() for run in x._rows(id, id + 1)])
    return rows.dequantized().view(*ids.shape, -1)


def _index(x: LazyTensor, indices: Sequence[Tensor | None]) -> Tensor | None:
    ids = indices[0]
    takes_rows = x.dim() == 2 and len(indices) == 1 and ids is not None and ids.dtype == torch.int64
    return _embedding(x, ids.where(ids >= 0, ids + len(x))) if takes_rows and ids is not None else None


def _equal(x: Tensor, other: Tensor) -> bool | None:
    """transformers compares an embedding with its head before it ties them."""
    if x.dim() != 2 or x.shape != other.shape or any(getattr(each, "transposed", False) for each in (x, other)):
        return None
    step = max(1, READ_AT_ONCE // x.shape[1])
    return all(bool((ours == theirs).all()) for ours, theirs in zip(x.split(step), other.split(step), strict=True))


_LAZY_OPERATIONS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.detach.default, aten.alias.default, aten.clone.default), _same),
    **dict.fromkeys((aten.t.default, aten.transpose.int), _transpose),
    **dict.fromkeys((aten.split.Tensor, aten.split_with_sizes.default), _split),
    aten.permute.default: _permute,
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.unbind.int: _unbind,
    aten.cat.default: _cat,
    aten.stack.default: _stack,
    aten.embedding.default: _embedding,
    aten.index.Tensor: _index,
    aten.equal.default: _equal,
}
