"""A quantized matrix as a safetensors file holds it: in several tensors, which must agree."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from .config import QuantizationError
from .scheme import GROUP_MULTIPLE, WIDENED, Scheme

FLOATS = {"F16": "float16", "BF16": "bfloat16", "F32": "float32"}
FLOAT8S = ("F8_E4M3", "F8_E5M2")
SMALL_BYTES = 4096  # Only tensors up to this size are read to describe a matrix.


class StoredTensor(NamedTuple):
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    size: int  # in bytes
    read: Callable[[], bytes]

    @property
    def values(self) -> int:
        return math.prod(self.shape)


class Layout(Enum):
    AWQ = auto()
    GPTQ = auto()
    PACKED = auto()  # compressed-tensors' integers in 32-bit words
    INT8 = auto()
    FLOAT8 = auto()
    FLOAT4 = auto()  # MXFP4 and NVFP4
    BITSANDBYTES_INT8 = auto()
    BITSANDBYTES_4BIT = auto()


@dataclass(frozen=True)
class StoredMatrix:
    name: str  # of the dense tensor that it stands for
    layout: Layout
    parts: Mapping[str, str]  # the name of each of its tensors, by role: "codes", "scales" and so on
    shape: tuple[int, int]  # the outputs of the whole stack, and the inputs
    bits: int  # as stored
    scheme: Scheme  # what the codes mean, though no kernel may take it
    rows_per_scale: int = 1
    stack: tuple[int, ...] = ()
    transposed: bool = False  # The dense tensor is [inputs, outputs].

    @property
    def is_widened(self) -> bool:
        has_odd_groups = self.scheme.group % GROUP_MULTIPLE and self.scheme.group != self.shape[1]
        return bool(has_odd_groups) or self.layout is Layout.FLOAT8 or "input_divisors" in self.parts

    @property
    def bytes(self) -> int:
        """In memory."""
        return (WIDENED if self.is_widened else self.scheme).bytes(math.prod(self.shape))


class Parts:
    """Collects the tensors whose names begin with `prefix`, and checks each."""

    def __init__(self, tensors: Mapping[str, StoredTensor], prefix: str) -> None:
        self._tensors, self.prefix = tensors, prefix
        self.names: dict[str, str] = {}

    def has(self, suffix: str) -> bool:
        return self.prefix + suffix in self._tensors

    def take(self, role: str, suffix: str, dtypes: Iterable[str], *shape: int | None) -> StoredTensor:
        """If a shape is given the tensor must have it. None stands for any size."""
        name = self.names[role] = self.prefix + suffix
        if (tensor := self._tensors.get(name)) is None:
            raise QuantizationError(f"the checkpoint lacks {name}", "copy all of the checkpoint's files")
        if tensor.dtype not in dtypes:
            raise self.error(role, f"is {tensor.dtype}, not {' or '.join(dtypes)}")
        fits = len(shape) == len(tensor.shape) and all(
            size in (None, found) for size, found in zip(shape, tensor.shape, strict=True)
        )
        if not tensor.values or (shape and not fits):
            wanted = f", not [{', '.join(str(size or 'n') for size in shape)}]" if shape and not fits else ""
            raise self.error(role, f"has the shape {list(tensor.shape)}{wanted}")
        return tensor

    def error(self, role: str, problem: str) -> QuantizationError:
        fix = "check that the quantization config belongs to these weights, or export them again"
        return QuantizationError(f"the quantized tensor {self.names[role]} {problem}", fix)

    def span(self, length: int, count: int, sizes: Iterable[int]) -> int:
        """How many of `length` rows or inputs share each of `count` scales. The last scale may have fewer."""
        for size in (length, *sizes):
            if -(-length // size) == count:
                return size
        raise self.error("scales", f"has {count} scales for {length} weights, which fits no size in the config")
