"""Lets AutoTP shard lazy weights, which it would otherwise read whole, on every rank."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ...kernels.lazy_tensor import LazyTensor, is_quantized
from ...runners.matrices import replace_weights
from ...weights.views import take_columns, take_rows
from .ranges import consecutive

log = logging.getLogger(__name__)


@contextmanager
def stand_ins(model: nn.Module) -> Iterator[None]:
    """Meanwhile each lazy matrix is one that holds `row + column`, and so tells afterwards what was cut out of it."""
    originals: dict[str, LazyTensor] = {}

    def stand_in(name: str, weight: Tensor) -> Tensor:
        if not isinstance(weight, LazyTensor) or weight.dim() != 2:
            return weight
        originals[name] = weight
        return torch.arange(sum(weight.shape), dtype=torch.float32).as_strided(weight.shape, (1, 1))

    def shard(name: str, cut: Tensor) -> Tensor:
        if (whole := originals.get(name)) is None:
            return cut
        if cut.shape[1] == whole.shape[1]:
            return take_rows(whole, consecutive(cut[:, 0].long().tolist()))
        (columns,) = consecutive(cut[0].long().tolist())
        return take_columns(whole, columns)

    replace_weights(model, stand_in)
    yield
    replace_weights(model, shard)
    shards = [model.get_parameter(name) for name, whole in originals.items() if is_quantized(whole)]
    if dense := [weight for weight in shards if not is_quantized(weight)]:
        millions = sum(weight.numel() for weight in dense) / 1e6
        log.warning("%d shards of %.0f million weights in all split a group, and are dequantized", len(dense), millions)
