"""A fused CPU runner as two files: its tensors, and a pickle of all that refers to them."""

import hashlib
import io
import math
import pickle
from array import array
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...generation.backend import Report
from ...generation.sequence import Chunk
from ...kernels.collectives import Collectives
from ...kernels.cpu.jit.threads import ThreadTeam
from ...kernels.cpu.kernels import CpuKernels
from ...modeling.recording import PackedModel, Replayer
from ...protocol.control import LoadProgress
from ..base import flatten
from ..cache import CacheSize
from ..fused import FusedRunner
from .tensor_file import DamagedEntry, TensorFileWriter, map_checked

TENSORS, INDEX = "tensors", "index"
PROBE = [0, 1, 2]  # A few tokens cost no more than one, since both read all the weights.


class Index(NamedTuple):
    weight_dtype: torch.dtype
    fixed_point: bool
    cache_dtype: torch.dtype
    logits: bytes  # the digest of the probe's. The CPU kernels give the same bits every time.
    checksums: "array[int]"
    model: bytes  # a `PackedModel`, pickled without its tensors
    extra: Any


def probe(runner: FusedRunner) -> tuple[bytes, int]:
    """The digest of some logits, and their width. All ranks must run it together."""
    runner.allocate(CacheSize(1, state_slots=1))
    logits = runner.forward(flatten([Chunk(0, PROBE, 0, [0], len(PROBE))], runner.kernels.device))
    runner.kernels.argmax_with_logprob(logits)  # Every step needs that kernel too.
    return hashlib.sha256(logits.numpy().data).digest(), logits.shape[1]


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, tensors: TensorFileWriter) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, Tensor):  # A shape alone keeps its identity, which tells tied weights.
            return (
                value.is_meta,
                id(value) if value.is_meta else self._tensors.place(value),
                value.dtype,
                (*value.shape,),
            )
        return "team" if isinstance(value, ThreadTeam) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, tensors: Tensor, team: ThreadTeam) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors, self._team = tensors, team
        self._shapes: dict[int, Tensor] = {}

    def persistent_load(self, id: Any) -> Any:
        if id == "team":
            return self._team
        is_meta, place, dtype, shape = id
        if is_meta:
            return self._shapes.setdefault(place, torch.empty(shape, device="meta"))
        return self._tensors[place : place + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


class RunnerWriter:
    def __init__(self, runner: FusedRunner) -> None:
        self._runner, self._tensors, self._model = runner, TensorFileWriter(), io.BytesIO()
        _Pickler(self._model, self._tensors).dump(runner.packed)
        self.size, (self._logits, _) = self._tensors.size, probe(runner)

    def write(self, folder: Path, extra: Any, report: Report) -> None:
        """`extra` is pickled with it."""
        kernels = self._runner.kernels
        assert isinstance(kernels, CpuKernels)
        checksums = self._tensors.write(
            folder / TENSORS, lambda done: report(LoadProgress("storing the packed weights", done, self.size, "bytes"))
        )
        data = pickle.dumps(
            Index(*kernels.precision, kernels.cache_dtype, self._logits, checksums, self._model.getvalue(), extra)
        )
        (folder / INDEX).write_bytes(hashlib.sha256(data).digest() + data)


def read_index(folder: Path) -> Index:
    stored, size = (folder / INDEX).read_bytes(), hashlib.sha256().digest_size
    if hashlib.sha256(data := memoryview(stored)[size:]).digest() != stored[:size]:
        raise DamagedEntry("its index does not match its checksum")
    index: Index = pickle.loads(data)
    return index


def map_runner(
    folder: Path, index: Index, threads: int, max_rows: int, collectives: Collectives[Any] | None, report: Report
) -> tuple[FusedRunner, int]:
    """And its size. It is still to be probed."""
    size = (folder / TENSORS).stat().st_size
    tensors = map_checked(
        folder / TENSORS, index.checksums, lambda done: report(LoadProgress("mapping the weights", done, size, "bytes"))
    )
    kernels = CpuKernels(index.weight_dtype, threads, fixed_point=index.fixed_point)
    kernels.cache_dtype = index.cache_dtype
    model: PackedModel = _Unpickler(index.model, tensors, kernels.team).load()
    description = replace(model.description, tied=False)  # It is tied already.
    packer = Replayer(kernels, collectives, model.linears)
    runner = FusedRunner(description, model.weights, packer, max(max_rows, len(PROBE)), lambda progress: None)
    runner.set_threads(threads)
    return runner, size
