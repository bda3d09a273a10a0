"""The tensors of safetensors files and of pickles, as they are stored."""

import mmap
import pickle
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from ..kernels.lazy_tensor import LazyTensor
from ..kernels.quantized import MatrixSource
from ..metadata.files import DamagedFile, read_header
from .mapping import drop_pages, mapped_addresses

SAFETENSORS_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "BOOL": torch.bool,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
}


def can_be_mapped(file: Path) -> bool:
    """All but the pickles of torch before 1.6."""
    return file.suffix == ".safetensors" or zipfile.is_zipfile(file)


def read_tensors(files: Iterable[Path]) -> dict[str, Tensor]:
    """Those of a file that `can_be_mapped` take no memory until they are read, and survive `drop_pages`."""
    tensors: dict[str, Tensor] = {}
    for file in files:
        tensors |= _map_safetensors(file) if file.suffix == ".safetensors" else _unpickle(file)
    return tensors


def _map_safetensors(file: Path) -> dict[str, Tensor]:
    """The safetensors library does not promise to map a tensor, and a copy would not survive `drop_pages`."""
    header = read_header(file)
    with file.open("rb") as content:
        mapping = mmap.mmap(content.fileno(), 0, access=mmap.ACCESS_COPY)
    data = 8 + int.from_bytes(mapping[:8], "little")
    tensors: dict[str, Tensor] = {}
    for name, entry in header.items():
        if (dtype := SAFETENSORS_DTYPES.get(entry.get("dtype", ""))) is None:
            cause = f"holds {name} as {entry.get('dtype')}, a type that is not read"
            raise DamagedFile(file, cause, "use another export of the model")
        try:
            start, stop = entry["data_offsets"]
            count = (stop - start) // dtype.itemsize
            flat = torch.frombuffer(mapping, dtype=dtype, count=count, offset=data + start) if count else None
            tensors[name] = (torch.empty(0, dtype=dtype) if flat is None else flat).view(entry["shape"])
        except (ValueError, RuntimeError, LookupError, TypeError):
            raise DamagedFile(file, f"is damaged: the shape of {name} does not fit its bytes") from None
    return tensors


def _unpickle(file: Path) -> dict[str, Tensor]:
    read_header(file)
    try:
        tensors = torch.load(file, "cpu", weights_only=True, mmap=can_be_mapped(file))
    except (pickle.UnpicklingError, RuntimeError, EOFError):
        raise DamagedFile(file, "holds more than tensors, or is damaged", "save it as safetensors") from None
    if not isinstance(tensors, dict):
        raise DamagedFile(file, "is not a table of tensors", "save it as safetensors")
    return {name: tensor for name, tensor in tensors.items() if isinstance(tensor, Tensor)}


class DenseMatrix(MatrixSource):
    def __init__(self, matrix: Tensor, *, mapped: bool) -> None:
        """`mapped` says that it is a file's, unchanged, so that its pages can be dropped once they are read."""
        self.shape, self._matrix, self._mapped = (matrix.shape[0], matrix.shape[1]), matrix, mapped

    def read(self, start: int, stop: int) -> Tensor:
        rows = self._matrix[start:stop].to(torch.float32, copy=True)
        if self._mapped:
            drop_pages(self._matrix[start:stop])
        return rows


def as_lazy(weight: Tensor, *, mapped: bool = False) -> Tensor:
    """A matrix or a stack of them as a float32 `LazyTensor`, which copies nothing. Any other tensor stays as it is."""
    if isinstance(weight, LazyTensor):
        return weight.as_dtype(torch.float32)
    if weight.dim() not in (2, 3) or not weight.is_floating_point() or not weight.numel():
        return weight
    source = DenseMatrix(weight.flatten(0, -2), mapped=mapped and weight.is_contiguous())
    return LazyTensor.of(source, torch.float32, weight.shape[:-2])


def all_lazy(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`as_lazy` of a reader's tensors, none of which may have been changed in place."""
    files = mapped_addresses()

    def is_mapped(weight: Tensor) -> bool:
        return not isinstance(weight, LazyTensor) and any(weight.data_ptr() in file for file in files)

    return {name: as_lazy(weight, mapped=weight.dim() > 1 and is_mapped(weight)) for name, weight in weights.items()}
