"""The matrices of a transformers model: where they are, what they are for, and how to put others in their place."""

import logging
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..kernels.lazy_tensor import LazyTensor, identity, is_quantized
from ..metadata.roles import Role, layer_of, role_of
from ..weights.dense import as_lazy
from ..weights.views import by_rows

log = logging.getLogger(__name__)


class Matrix(NamedTuple):
    """A weight that is worth packing. It may be a stack of experts' matrices."""

    name: str  # in the model's state dict
    module: nn.Module
    transposed: bool  # It is stored [inputs, outputs].
    role: Role

    @property
    def attribute(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def weight(self) -> Tensor:
        return self.module.get_parameter(self.attribute)


def find_matrices(model: Any) -> list[Matrix]:
    head = getattr(model.get_output_embeddings(), "weight", None)
    found = []
    for path, module in model.named_modules():
        own = dict(module.named_parameters(recurse=False))
        if isinstance(module, nn.Linear | nn.Embedding | Conv1D):
            own, transposed = {"weight": module.weight}, isinstance(module, Conv1D)
        elif hasattr(module, "is_transposed"):  # transformers' mark on a stack of experts
            own, transposed = {key: stack for key, stack in own.items() if stack.dim() == 3}, bool(module.is_transposed)
        elif type(module).__name__ == "Llama4TextExperts":
            transposed = True
        else:
            continue
        for key, weight in own.items():
            role = Role.EMBEDDING if isinstance(module, nn.Embedding) else role_of(f"{path}.{key}")
            is_head = head is not None and identity(weight) == identity(head)
            found.append(Matrix(f"{path}.{key}", module, transposed, Role.HEAD if is_head else role))
    return found


def replace_weights(model: nn.Module, replacement: Callable[[str, Tensor], Tensor]) -> None:
    """`replacement` gets each parameter with its name. Tied ones come once, and stay tied."""
    replaced: dict[int, tuple[Tensor, Tensor]] = {}  # The originals stay referenced, so that no id is reused.
    for name, weight in list(model.named_parameters(remove_duplicate=False)):
        if id(weight) not in replaced:
            new = replacement(name, weight)
            replaced[id(weight)] = weight, new if new is weight else nn.Parameter(new, requires_grad=False)
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, replaced[id(weight)][1])


def replace_dense_matrices(
    model: nn.Module, replacement: Callable[[LazyTensor, str, Role, int | None], Tensor]
) -> None:
    """`replacement` gets each as a lazy [outputs, inputs] matrix, with its name, its role and its layer's index.

    Experts come one by one, and a tied matrix comes once.
    """
    matrices = {matrix.name: matrix for matrix in find_matrices(model)}

    def replace_one(matrix: Matrix, weight: Tensor) -> Tensor:
        if weight.dim() == 3:
            return torch.stack([replace_one(matrix, expert) for expert in weight])
        oriented = weight.T if matrix.transposed else weight
        assert isinstance(oriented, LazyTensor)
        new = replacement(by_rows(oriented), matrix.name, matrix.role, layer_of(matrix.name))
        return new.T if matrix.transposed else new

    def replace(name: str, weight: Tensor) -> Tensor:
        return weight if name not in matrices or is_quantized(weight) else replace_one(matrices[name], as_lazy(weight))

    replace_weights(model, replace)


def code_bits(model: nn.Module) -> list[int]:
    """The widths of the codes that its quantized matrices have."""
    runs = (run for weight in model.parameters() if isinstance(weight, LazyTensor) for run in weight.runs)
    return sorted({run.source.scheme.bits for run in runs if run.source.scheme})


def held_bytes(model: nn.Module, dense_size: int) -> int:
    """What its weights take when codes are kept, and each of the others takes `dense_size` bytes."""

    def size(weight: Tensor) -> int:
        if not isinstance(weight, LazyTensor):
            return weight.numel() * dense_size
        counts = ((run.source.scheme, run.rows * run.source.shape[1]) for run in weight.runs)
        return sum(scheme.bytes(count) if scheme else count * dense_size for scheme, count in counts)

    return sum(map(size, model.parameters()))


def dequantize(model: nn.Module, dtype: torch.dtype | None, only: Collection[Tensor] | None = None) -> int:
    """Make the model's lazy weights plain tensors. Returns the bytes that they now take."""
    chosen = {id(weight) for weight in (model.parameters() if only is None else only) if isinstance(weight, LazyTensor)}
    sizes = []

    def dequantized(name: str, weight: Tensor) -> Tensor:
        if id(weight) not in chosen or not isinstance(weight, LazyTensor):
            return weight
        dense = weight.dequantized(dtype).contiguous()
        sizes.append(dense.nbytes)
        return dense

    replace_weights(model, dequantized)
    return sum(sizes)


def log_dequantized(size: int, why: str) -> None:
    if size:
        log.warning("Quantized weights are dequantized %s, and take %.0f MB", why, size / 1e6)


def widen(model: nn.Module, dtype: torch.dtype, why: str) -> None:
    """Make a model that was opened lazily a plain one. Buffers, such as RoPE's frequencies, keep their precision."""
    log_dequantized(dequantize(model, dtype), why)
    replace_weights(model, lambda _, weight: weight.to(dtype) if weight.is_floating_point() else weight)
