"""AWQ's `gemm` packing: [inputs, outputs], with eight outputs interleaved in each word."""

import torch
from torch import Tensor

from .source import StoredSource

NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of a word's outputs lies


def _unpack_rows(packed: Tensor, start: int, stop: int) -> Tensor:
    """Words are transposed, since they are fewer than codes, and only once they lie together in the cache."""
    words = packed[:, start // 8 : -(-stop // 8)].contiguous().T.contiguous()
    codes = torch.empty(len(words), 8, len(packed), dtype=torch.uint8)
    for output, nibble in enumerate(NIBBLES):
        codes[:, output] = words >> 4 * nibble
    return codes.bitwise_and_(15).flatten(0, 1).narrow(0, start % 8, stop - start)


class Awq(StoredSource):
    has_whole_rows = False

    def codes(self, start: int, stop: int) -> Tensor:
        return _unpack_rows(self.parts["codes"], start, stop)

    def scales(self, start: int, stop: int) -> Tensor:
        return self.parts["scales"][:, start:stop].T.contiguous()

    def zero_points(self, start: int, stop: int) -> Tensor:
        return _unpack_rows(self.parts["zero_points"], start, stop)
