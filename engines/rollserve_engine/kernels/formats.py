"""Matrices that share their input may differ in format, as in a Q4_K_M file. Each format needs its own product."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .lazy_tensor import LazyTensor
from .quantized import MatrixSource


def _same_format(a: MatrixSource | None, b: MatrixSource | None) -> bool:
    if a is None or b is None:
        return a is b
    if a.order is None or b.order is None:
        return a.scheme == b.scheme and a.order is b.order
    return a.scheme == b.scheme and torch.equal(a.order, b.order)


def split_by_format(weights: Sequence[Tensor]) -> list[tuple[MatrixSource | None, list[Tensor]]]:
    """Runs of rows that one product can hold, each with a source that shows its format, or None if it is dense."""
    formats: list[tuple[MatrixSource | None, list[Tensor]]] = []
    for weight in weights:
        pieces: list[tuple[MatrixSource | None, Tensor]] = [(None, weight)]
        if isinstance(weight, LazyTensor) and not weight.transposed and any(run.source.scheme for run in weight.runs):
            pieces = [
                (run.source if run.source.scheme else None, LazyTensor([run], weight.dtype)) for run in weight.runs
            ]
        for source, piece in pieces:
            if not (formats and _same_format(formats[-1][0], source)):
                formats.append((source, []))
            formats[-1][1].append(piece)
    return formats
