"""bitsandbytes' int8, NF4 and FP4. Each stores the largest magnitude of a row or a block, not its scale."""

import json
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...metadata.quantization.layouts import LARGEST_BYTE
from .compressed_tensors import Int8
from .source import StoredSource


class BitsandbytesInt8(Int8):
    def scales(self, start: int, stop: int) -> Tensor:
        return self.parts["largest_values"][start:stop, None].float() / LARGEST_BYTE


class Bitsandbytes4bit(StoredSource):
    """The matrix is flattened, and the upper half of each byte comes first."""

    @cached_property
    def _state(self) -> Any:
        return json.loads(bytes(self.parts["state"].tolist()))

    def codes(self, start: int, stop: int) -> Tensor:
        first, last = start * self.shape[1], stop * self.shape[1]
        pairs = self.parts["codes"].flatten().view(torch.uint8)[first // 2 : -(-last // 2)].to(torch.int16)
        codes = (pairs << 8).bitwise_or_(pairs >> 4).bitwise_and_(0x0F0F).view(torch.uint8)
        return codes.narrow(0, first % 2, last - first).view(stop - start, -1)

    def scales(self, start: int, stop: int) -> Tensor:
        inputs = self.shape[1]
        blocks = torch.arange(start * inputs, stop * inputs, self.scheme.group) // self._state["blocksize"]
        largest = self.parts["largest_values"][blocks]
        if "nested_table" in self.parts:  # Double quantization: these are 8-bit codes themselves.
            nested = self.parts["nested_largest_values"][blocks // self._state["nested_blocksize"]]
            largest = self.parts["nested_table"][largest.int()] * nested + float(self._state["nested_offset"])
        return largest.float().view(stop - start, -1) / LARGEST_BYTE
