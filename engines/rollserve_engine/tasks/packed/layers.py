"""Sends a model's products, norms and activations to our kernels."""

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import activations

from ...kernels.interface import Kernels, Rows
from ...metadata.roles import Role
from ...modeling.packing import NamedMatrix, Packer
from ...runners.flat import TANH_GELUS
from ...runners.packed_weight import PackedWeight


def pack_layers(model: nn.Module, kernels: Kernels[Any]) -> None:
    """The matrices are freed as they are packed. Embeddings stay as they are: a text reads few of their rows."""
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    widths = {module.out_features for module in model.modules() if isinstance(module, nn.Linear)}
    for name, module in list(model.named_modules()):
        if type(module) is nn.Linear and type(module.weight) is nn.Parameter and uses[id(module.weight)] == 1:
            linear = Packer(kernels).pack([NamedMatrix([name], module.weight.data)], Role.OTHER, module.bias)
            del module.weight
            # Some models read the weight themselves, and the packed product holds the bias.
            vars(module).update(weight=PackedWeight(linear, kernels, transposed=False), forward=linear, bias=None)
        elif type(module) is nn.LayerNorm and module.weight is not None and module.weight.dim() == 1:
            bias = torch.zeros_like(module.weight) if module.bias is None else module.bias
            vars(module)["forward"] = partial(_layer_norm, kernels, module.weight.data, bias.data, module.eps)
        elif type(module) in (activations.GELUActivation, *TANH_GELUS):
            vars(module)["forward"] = partial(_gelu, kernels, widths, type(module) is activations.GELUActivation)


def _layer_norm(kernels: Kernels[Any], weight: Tensor, bias: Tensor, epsilon: float, x: Tensor) -> Tensor:
    rows = x.reshape(-1, 1, x.shape[-1]).contiguous()
    out = torch.empty_like(rows)
    kernels.program([kernels.layer_norm(rows, weight, bias, epsilon, out, Rows(len(rows)))])()
    return out.view(x.shape)


def _gelu(kernels: Kernels[Any], widths: set[int], exact: bool, x: Tensor) -> Tensor:
    if x.shape[-1] not in widths:  # A kernel is compiled for each width, and after a convolution that is any length.
        return nn.functional.gelu(x, approximate="none" if exact else "tanh")
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    out = torch.empty_like(rows)
    kernels.program([kernels.gelu(rows, out, Rows(len(rows)), exact=exact)])()
    return out.view(x.shape)
