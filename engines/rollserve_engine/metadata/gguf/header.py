"""Reads the header of one GGUF file, which may hold anything: every count is checked before it is believed.

The gguf package's reader takes seconds over a large vocabulary. This one steps over arrays until they are asked for.
"""

import math
import os
import reprlib
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from ..files import DamagedFile, refuse_lfs_pointer
from .tensor_types import OTHER_TENSOR_TYPES, TENSOR_TYPES, TensorType

MAGIC = b"GGUF"
OLDER_FORMATS = {b"lmgg": "GGML", b"fmgg": "GGMF", b"tjgg": "GGJT", b"algg": "GGLA"}
VERSIONS = (2, 3)
DEFAULT_ALIGNMENT = 32
# The `struct` format of each type of value, by its number.
SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
INTEGERS, FLOAT, BOOLEAN, STRING, ARRAY = (4, 5), 6, 7, 8, 9
# Several times what the largest models have.
MAX_HEADER_BYTES = 1 << 28
MAX_ENTRIES = 1 << 16  # keys, or tensors
MAX_ARRAY_ITEMS = 1 << 23  # of all arrays together
MAX_DIMENSIONS = 4

_LENGTH = struct.Struct("<Q")
_short = reprlib.Repr()
_short.maxstring = 80
quoted = _short.repr  # for what an error quotes from a file


class UnsupportedFile(DamagedFile):
    """It is whole, but cannot be served."""

    def __init__(self, file: Path, cause: str, fix: str = "serve the model's safetensors checkpoint instead") -> None:
        super().__init__(file, cause, fix)


@dataclass(frozen=True)
class Array:
    file: Path
    offset: int
    kind: int
    count: int

    def __repr__(self) -> str:
        return "a list"

    def read(self) -> list[Any]:
        with self.file.open("rb") as content:
            content.seek(self.offset)
            reader = _Reader(self.file, content)
            if self.kind == STRING:
                return [reader.string() for _ in range(self.count)]
            return list(reader.unpack(f"{self.count}{SCALARS[self.kind]}"))


Value = bool | int | float | str | Array


@dataclass(frozen=True)
class StoredTensor:
    name: str
    type: TensorType
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's
    file: Path
    offset: int

    @property
    def weights(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.type.stored_bytes(self.weights)


@dataclass(frozen=True)
class Header:
    keys: dict[str, Value]
    tensors: list[StoredTensor]


class _Reader:
    def __init__(self, file: Path, content: BinaryIO) -> None:
        self._file, self._content = file, content
        self._size, self._position = os.fstat(content.fileno()).st_size, content.tell()
        self._items_left = MAX_ARRAY_ITEMS

    def _damaged(self, cause: str) -> DamagedFile:
        return DamagedFile(self._file, f"is damaged or incomplete: {cause}")

    def _check_end(self, end: int) -> None:
        if end > self._size:
            raise self._damaged(f"it has {self._size:,} bytes, and its header is longer")
        if end > MAX_HEADER_BYTES:
            raise self._damaged(f"its header takes more than {MAX_HEADER_BYTES:,} bytes")

    def _take(self, length: int) -> bytes:
        self._position += length
        self._check_end(self._position)
        data = self._content.read(length)
        if len(data) < length:
            raise self._damaged("it shrank while it was read")
        return data

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self._take(struct.calcsize(f"<{layout}")))

    def string(self) -> str:
        return self._take(_LENGTH.unpack(self._take(_LENGTH.size))[0]).decode(errors="replace")

    def _skip_strings(self, count: int) -> None:
        """A vocabulary has half a million, so this walks through blocks of the file and not string by string."""
        unpack_from, prefix = _LENGTH.unpack_from, _LENGTH.size
        while count:
            self._check_end(self._position + prefix * count)
            self._content.seek(self._position)
            block, at = self._take(min(prefix * count, 1 << 16)), 0
            last = len(block) - prefix
            while count and at <= last:
                at += prefix + unpack_from(block, at)[0]
                count -= 1
            self._position += at - len(block)

    def _array(self, key: str) -> Array:
        kind, count = self.unpack("IQ")
        if kind != STRING and kind not in SCALARS:
            what = "lists" if kind == ARRAY else f"the unknown type {kind}"
            raise self._damaged(f"its key {quoted(key)} is a list of {what}")
        if count > self._items_left:
            raise self._damaged(f"its key {quoted(key)} claims {count:,} items")
        self._items_left -= count
        array = Array(self._file, self._position, kind, count)
        if kind == STRING:
            self._skip_strings(count)
        else:
            self._position += count * struct.calcsize(f"<{SCALARS[kind]}")
        self._check_end(self._position)
        self._content.seek(self._position)
        return array

    def _value(self, key: str) -> Value:
        (kind,) = self.unpack("I")
        if kind == STRING:
            return self.string()
        if kind == ARRAY:
            return self._array(key)
        if kind not in SCALARS:
            raise self._damaged(f"its key {quoted(key)} has the unknown type {kind}")
        value: float = self.unpack(SCALARS[kind])[0]
        return value

    def _tensor(self) -> StoredTensor:
        """Its offset is still counted from the end of the header."""
        name, (dimensions,) = self.string(), self.unpack("I")
        if not 1 <= dimensions <= MAX_DIMENSIONS:
            raise self._damaged(f"its tensor {quoted(name)} has {dimensions:,} dimensions")
        *sizes, number, offset = self.unpack(f"{dimensions}QIQ")
        if number not in TENSOR_TYPES:
            kind = OTHER_TENSOR_TYPES.get(number, f"number {number}")
            cause = f"holds {quoted(name)} in the tensor type {kind}, which is not supported"
            raise UnsupportedFile(self._file, cause, "take another quantization of the model, such as Q4_K_M")
        tensor = StoredTensor(name, TENSOR_TYPES[number], tuple(reversed(sizes)), self._file, offset)
        if not tensor.weights or sizes[0] % tensor.type.block:
            raise self._damaged(f"its {tensor.type.name} tensor {quoted(name)} cannot have the shape {tensor.shape}")
        return tensor

    def _check_format(self) -> None:
        if not self._size:
            raise self._damaged("it is empty")
        start = self._content.read(64)
        if older := OLDER_FORMATS.get(start[: len(MAGIC)]):
            cause = f"is in the {older} format, which came before GGUF"
            raise UnsupportedFile(self._file, cause, "take a GGUF file of the model")
        if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
            raise DamagedFile(self._file, "is a web page, not a GGUF file", "download the file that the page links to")
        if not MAGIC.startswith(start[: len(MAGIC)]):
            raise DamagedFile(self._file, f"is not a GGUF file: it begins with {start[:8]!r}")
        self._content.seek(0)
        _, version = self.unpack("4sI")
        if int.from_bytes(version.to_bytes(4, "little"), "big") in VERSIONS:
            raise UnsupportedFile(self._file, "is a big-endian GGUF file", "take the little-endian one")
        if version not in VERSIONS:
            cause = f"is in version {version} of GGUF, and only versions 2 and 3 are read"
            raise UnsupportedFile(self._file, cause, "convert the model again with llama.cpp")

    def _locate(self, tensors: list[StoredTensor], alignment: Value) -> list[StoredTensor]:
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise self._damaged(f"its alignment is {quoted(alignment)}, which is no power of two")
        start, end = self._position + -self._position % alignment, 0
        for tensor in sorted(tensors, key=lambda tensor: tensor.offset):
            if tensor.offset != end + -end % alignment:  # llama.cpp asks the same. It shows a wrong type or shape.
                raise self._damaged(f"its tensor {quoted(tensor.name)} does not begin where the one before it ends")
            end = tensor.offset + tensor.bytes
        if tensors and start + end > self._size:
            raise self._damaged(f"it has {self._size:,} bytes, and its header says {start + end:,}")
        return [replace(tensor, offset=start + tensor.offset) for tensor in tensors]

    def header(self) -> Header:
        self._check_format()
        tensor_count, key_count = self.unpack("QQ")
        if max(tensor_count, key_count) > MAX_ENTRIES:
            raise self._damaged(f"it claims {tensor_count:,} tensors and {key_count:,} keys")
        keys: dict[str, Value] = {}
        for _ in range(key_count):
            if (key := self.string()) in keys:
                raise self._damaged(f"it has the key {quoted(key)} twice")
            keys[key] = self._value(key)
        tensors = [self._tensor() for _ in range(tensor_count)]
        return Header(keys, self._locate(tensors, keys.get("general.alignment", DEFAULT_ALIGNMENT)))


def read_header(file: Path) -> Header:
    """Raises DamagedFile unless the file is whole."""
    refuse_lfs_pointer(file)
    with file.open("rb") as content:
        return _Reader(file, content).header()
