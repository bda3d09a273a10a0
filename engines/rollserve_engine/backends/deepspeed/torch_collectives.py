"""Collectives through torch.distributed, for GPUs and for ranks on different machines."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import pairwise

import torch
from torch import Tensor, distributed
from torch.nn import functional

from ...kernels.collectives import Collectives, Partition
from ...kernels.interface import Rows

Run = Callable[[], object]


class RankLost(Exception):
    """A collective failed. All later ones would too, so the whole group must start again."""


@contextmanager
def _collective() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankLost(str(error).splitlines()[0]) from error


def all_reduce(tensor: Tensor, operation: distributed.ReduceOp.RedOpType = distributed.ReduceOp.SUM) -> Tensor:
    with _collective():
        distributed.all_reduce(tensor, operation)
    return tensor


class TorchCollectives(Collectives[Run]):
    def __init__(self, device: torch.device) -> None:
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self.description = "NCCL" if device.type == "cuda" else "gloo"

    def _gather(self, x: Tensor) -> list[Tensor]:
        parts = list(x.new_empty(self.size, *x.shape))
        with _collective():
            distributed.all_gather(parts, x.contiguous())
        return parts

    def _sum(self, x: Tensor) -> Tensor:
        """The order of gloo's own sums depends on a row's place in the batch. A GPU's products do anyway."""
        return (
            reduce(Tensor.add_, self._gather(x))
            if x.is_cpu
            else all_reduce(x.clone(memory_format=torch.contiguous_format))
        )

    def all_reduce(self, x: Tensor, out: Tensor, rows: Rows, *, accumulate: bool = False) -> Run:
        write = Tensor.add_ if accumulate else Tensor.copy_
        return lambda: write(out[: rows.value], self._sum(x[: rows.value]))

    def all_gather(self, x: Tensor, out: Tensor, rows: Rows, columns: Partition, *, accumulate: bool = False) -> Run:
        write = Tensor.add_ if accumulate else Tensor.copy_
        targets = [out[:, start:stop] for start, stop in pairwise(columns.bounds)]
        padding = max(target.shape[1] for target in targets) - columns.length

        def run() -> None:
            for target, part in zip(targets, self._gather(functional.pad(x[: rows.value], (0, padding))), strict=True):
                write(target[: rows.value], part[:, : target.shape[1]])

        return run

    def broadcast(self, numbers: Sequence[int]) -> list[int]:
        """Rank 0's numbers, on every rank. Every rank must answer, even if there are none."""
        if not (length := int(all_reduce(torch.tensor(len(numbers))))):
            return []
        tensor = torch.tensor(numbers) if numbers else torch.empty(length, dtype=torch.int64)
        with _collective():
            distributed.broadcast(tensor, 0)
        return tensor.tolist()
