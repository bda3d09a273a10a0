"""The keys and tensors of all of a model's parts, handed out with their types checked."""

import math
import struct
from itertools import dropwhile
from pathlib import Path
from typing import Any

from ..files import DamagedFile
from .header import Array, Header, StoredTensor, UnsupportedFile, quoted, read_header
from .names import part_names

_REQUIRED: Any = object()
MAX_SIZE = 1 << 32


def _read_parts(file: Path) -> dict[Path, Header]:
    """`file` may be any part."""
    header = read_header(file)
    count = header.keys.get("split.count", 0)
    if count in (0, 1):
        return {file: header}
    files = [file.with_name(name) for name in part_names(file.name)]
    if len(files) != count or file not in files:
        cause = f"is one of {quoted(count)} parts, but its name does not say which"
        raise DamagedFile(file, cause, "give the parts their names back, which end like -00001-of-00003.gguf")
    parts = {}
    for number, part in enumerate(files):
        if not part.is_file():
            raise DamagedFile(file, f"is one of {count} parts, and {part.name} is missing", "put all in one folder")
        parts[part] = header if part == file else read_header(part)
        if (parts[part].keys.get("split.no"), parts[part].keys.get("split.count")) != (number, count):
            raise DamagedFile(part, f"is not part {number + 1} of {count}, though its name says so")
    if sum(len(part.tensors) for part in parts.values()) != parts[files[0]].keys.get("split.tensors.count"):
        raise DamagedFile(files[0], "and its other parts are not of one model: their tensors do not add up")
    return parts


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """llama.cpp's quantizer leaves out leading axes of 1."""
    return tuple(dropwhile(lambda size: size == 1, shape))


class Contents:
    """It notes what was asked for, so that nothing that bears on the model can be left out in silence.

    A key that begins with a dot is one of the architecture's: `.block_count` may stand for `llama.block_count`.
    """

    def __init__(self, file: Path) -> None:
        parts = _read_parts(file)
        self.files = list(parts)
        self.file = self.files[0]
        self.keys = parts[self.file].keys
        self.tensors: dict[str, StoredTensor] = {}
        for tensor in (tensor for part in parts.values() for tensor in part.tensors):
            if self.tensors.setdefault(tensor.name, tensor) is not tensor:
                raise self.damaged(f"it has the tensor {quoted(tensor.name)} twice")
        self._used_keys: set[str] = set()
        self._used_tensors: set[str] = set()
        self.architecture = self.text("general.architecture", "")

    def damaged(self, cause: str) -> DamagedFile:
        return DamagedFile(self.file, f"is damaged or incomplete: {cause}", "download or convert it again")

    def unsupported(self, what: str) -> UnsupportedFile:
        return UnsupportedFile(self.file, f"has {what}, which is not supported in a GGUF file")

    def _value(self, key: str, kinds: tuple[type, ...], expected: str, default: Any) -> Any:
        key = self.architecture + key if key.startswith(".") else key
        self._used_keys.add(key)
        if key not in self.keys:
            if default is _REQUIRED:
                raise self.damaged(f"it lacks the key {key}")
            return default
        value: Any = self.keys[key]
        is_out_of_range = type(value) in (int, float) and not 0 <= value < MAX_SIZE
        if type(value) not in kinds or is_out_of_range:
            raise self.damaged(f"its key {quoted(key)} is {quoted(value)}, and must be {expected}")
        return value

    def text(self, key: str, default: str = _REQUIRED) -> str:
        return str(self._value(key, (str,), "a text", default))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._value(key, (bool,), "true or false", default))

    def integer(self, key: str, default: int = _REQUIRED) -> int:
        return int(self._value(key, (int,), "one whole number", default))

    def size(self, key: str, default: int = _REQUIRED) -> int:
        if not (size := self.integer(key, default)):
            raise self.damaged(f"its key {self.architecture}{key} is 0")
        return size

    def number(self, key: str, default: float = _REQUIRED) -> float:
        return float(self._value(key, (int, float), "a number of 0 or more", default))

    def array(self, key: str, kinds: tuple[int, ...], default: Array = _REQUIRED) -> Array:
        array: Array = self._value(key, (Array,), "a list", default)
        if array.kind not in kinds:
            raise self.damaged(f"its key {key} is a list of the wrong type")
        return array

    def is_list(self, key: str) -> bool:
        return isinstance(self.keys.get(self.architecture + key), Array)

    def for_each_layer(self, key: str, kinds: tuple[int, ...], layers: int) -> list[Any]:
        if (listed := self.array(key, kinds)).count != layers:
            raise self.damaged(f"it has {layers:,} layers, and {listed.count:,} items in {self.architecture}{key}")
        return listed.read()

    def allow(self, key: str, *values: float) -> None:
        """A key that changes nothing: whatever its value, or with one of these."""
        key = self.architecture + key
        if not values or self.keys.get(key) in values:
            self._used_keys.add(key)

    def tensor(self, name: str, shape: tuple[int, ...] | None = None) -> StoredTensor:
        if name not in self.tensors:
            raise self.damaged(f"it lacks the tensor {name}")
        tensor = self.tensors[name]
        if shape and _squeezed(tensor.shape) != _squeezed(shape):
            raise self.damaged(f"its tensor {name} has the shape {tensor.shape}, and its keys say {shape}")
        self._used_tensors.add(name)
        return tensor

    def skip(self, prefix: str) -> None:
        """The tensors whose names begin so take no part in the model's forward, in llama.cpp either."""
        self._used_tensors.update(name for name in self.tensors if name.startswith(prefix))

    def factors(self, name: str, count: int) -> list[float]:
        """The values of a short tensor that is part of the configuration."""
        tensor = self.tensor(name, (count,))
        if tensor.type.name != "F32":
            raise self.unsupported(f"{name} in {tensor.type.name}")
        with tensor.file.open("rb") as content:
            content.seek(tensor.offset)
            values = [value for (value,) in struct.iter_unpack("<f", content.read(tensor.bytes))]
        if not all(0 < value < math.inf for value in values):
            raise self.damaged(f"its tensor {name} holds more than positive numbers")
        return values

    def refuse_unused(self) -> None:
        for key, value in self.keys.items():
            if key.startswith(f"{self.architecture}.") and key not in self._used_keys:
                raise self.unsupported(f"the key {quoted(key)} set to {quoted(value)}")
        if unused := sorted(self.tensors.keys() - self._used_tensors):
            raise self.unsupported(f"the tensor {quoted(unused[0])}")
