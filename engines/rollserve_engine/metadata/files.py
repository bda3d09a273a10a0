"""Which of a checkpoint's files hold its weights, and what can be told of them without reading a tensor."""

import json
import math
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from .architectures import Config
from .quantization.config import Quantization
from .quantization.contents import Contents, sort_tensors
from .quantization.stored import StoredTensor

INDEX = ".index.json"
# In the order in which transformers looks for them.
WEIGHT_FILES = ("model.safetensors", f"model.safetensors{INDEX}", "pytorch_model.bin", f"pytorch_model.bin{INDEX}")
LFS_POINTER = b"version https://git-lfs"
MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit

Header = dict[str, dict[str, Any]]  # each tensor's dtype, shape and data_offsets


class DamagedFile(ValueError):
    def __init__(self, file: Path, cause: str, fix: str = "copy or download it again") -> None:
        super().__init__(f"{file} {cause}")
        self.fix = fix


def weights_entry(config: Config, exists: Callable[[str], bool]) -> str | None:
    """The one file of weights, or the index of the shards. Any other weights beside them are never read."""
    named = config.get("transformers_weights")
    return next(filter(exists, (named,) if isinstance(named, str) else WEIGHT_FILES), None)


def shards_in(index: Path, needs: Callable[[str], bool] | None = None) -> list[str]:
    """With `needs`, only those that hold a weight of such a name."""
    refuse_lfs_pointer(index)
    try:
        weight_map = json.loads(index.read_bytes())["weight_map"]
        return sorted({str(shard) for name, shard in weight_map.items() if not needs or needs(name)})
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DamagedFile(index, f"is damaged, and gives no weight_map: {error}") from error


def weight_files(directory: Path, config: Config) -> list[Path]:
    entry = weights_entry(config, lambda name: (directory / name).is_file())
    if entry is None:
        return []
    return [directory / name for name in (shards_in(directory / entry) if entry.endswith(INDEX) else [entry])]


def is_lfs_pointer(file: Path) -> bool:
    with file.open("rb") as content:
        return content.read(len(LFS_POINTER)) == LFS_POINTER


def refuse_lfs_pointer(file: Path) -> None:
    if is_lfs_pointer(file):
        fix = "install Git LFS, and run `git lfs pull` in the clone"
        raise DamagedFile(file, "is a Git LFS pointer, not the file itself", fix)


def read_header(file: Path) -> Header:
    """Raises DamagedFile unless the file is whole. A pickle gives no tensors: only torch can list them."""
    refuse_lfs_pointer(file)
    size = file.stat().st_size
    with file.open("rb") as content:
        start = content.read(8)
        if not start:
            raise DamagedFile(file, "is damaged or incomplete: it is empty")
        if file.suffix != ".safetensors":
            if start.startswith(b"PK") and not zipfile.is_zipfile(content):
                raise DamagedFile(file, "is damaged or incomplete: its end is missing")
            return {}
        length = int.from_bytes(start, "little")
        try:
            header: Header = json.loads(content.read(length) if length <= MAX_HEADER_BYTES else b"")
            header.pop("__metadata__", None)
            expected = 8 + length + max((tensor["data_offsets"][1] for tensor in header.values()), default=0)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise DamagedFile(file, "is damaged or incomplete: it has no safetensors header") from None
    if size != expected:
        raise DamagedFile(file, f"is damaged or incomplete: it has {size:,} bytes, and its header says {expected:,}")
    return header


def stored_dtype(files: Iterable[Path]) -> str | None:
    """Of most of the dense matrices' values, as safetensors spells it. config.json often says otherwise."""
    values: Counter[str] = Counter()
    for tensor in (tensor for file in files for tensor in read_header(file).values()):
        if len(tensor["shape"]) == 2 and not tensor["dtype"].startswith(("I", "U", "F8")):
            values[tensor["dtype"]] += math.prod(tensor["shape"])
    return values.most_common(1)[0][0] if values else None


def read_contents(files: Iterable[Path], quantization: Quantization) -> Contents:
    """Raises QuantizationError or DamagedFile for what would fail at load. A pickle looks empty, as its header does."""
    tensors = {}
    for file in files:
        for name, entry in read_header(file).items():
            start, stop = entry["data_offsets"]
            read = partial(_read_tensor, file, start, stop)
            tensors[name] = StoredTensor(entry["dtype"], tuple(entry["shape"]), stop - start, read)
    return sort_tensors(tensors, quantization)


def _read_tensor(file: Path, start: int, stop: int) -> bytes:
    with file.open("rb") as content:
        content.seek(8 + int.from_bytes(content.read(8), "little") + start)
        return content.read(stop - start)
