"""Reads the client's part of a checkpoint, or a server's blocks. Shards that hold no such part need not be there."""

import json
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from ....generation.backend import LoadError
from ....kernels.interface import Kernels, Linear
from ....kernels.lazy_tensor import LazyTensor, is_quantized
from ....metadata.files import INDEX, WEIGHT_FILES, DamagedFile, shards_in, weights_entry
from ....metadata.gguf.model import read_model
from ....metadata.petals import block_of
from ....metadata.quantization.config import QuantizationError, find_quantization
from ....metadata.quantization.int4 import int4_scheme
from ....metadata.roles import Role, role_of
from ....modeling.packing import NamedMatrix, Packer
from ....weights.decoding import decode
from ....weights.dense import read_tensors
from ....weights.gguf.reader import read_weights
from ....weights.views import by_rows

ENDS = (None,)  # in place of blocks: the embedding, the last norm and the head


def read_part(path: Path, blocks: Container[int | None]) -> dict[str, Tensor]:
    """By their names in the files. Nothing is read of a matrix until it is used."""

    def wanted(name: str) -> bool:
        return block_of(name) in blocks

    try:
        if path.is_file():
            return {name: weight for name, weight in read_weights(read_model(path)).items() if wanted(name)}
        config = json.loads((path / "config.json").read_bytes())
        if (entry := weights_entry(config, lambda name: (path / name).is_file())) is None:
            raise LoadError(f"{path} has none of {', '.join(WEIGHT_FILES)}")
        names = shards_in(path / entry, wanted) if entry.endswith(INDEX) else [entry]
        stored = {name: weight for name, weight in read_tensors(path / one for one in names).items() if wanted(name)}
        quantization = find_quantization(config, path)
        return decode(stored, quantization) if quantization else stored
    except (DamagedFile, QuantizationError) as error:
        raise LoadError(f"{error}; {error.fix}") from error
    except OSError as error:
        raise LoadError(f"cannot read {error.filename}: {error.strerror}") from error


def in_four_bits(matrix: Tensor, role: Role, threads: int) -> Tensor:
    """`option.quantize=int4`, for a lazy matrix. One that is quantized already stays as it is."""
    from ....weights.int4 import RoundedMatrix

    assert isinstance(matrix, LazyTensor)
    scheme = None if is_quantized(matrix) else int4_scheme(role, matrix.shape[1])
    return LazyTensor.of(RoundedMatrix(by_rows(matrix), scheme, threads), matrix.dtype) if scheme else matrix


class FourBitPacker(Packer):
    def __init__(self, kernels: Kernels[Any], threads: int) -> None:
        super().__init__(kernels)
        self._threads = threads

    def pack(
        self, parts: Sequence[NamedMatrix], role: Role, bias: Tensor | None = None, *, gated: bool = False
    ) -> Linear[Any]:
        rounded = [one._replace(weight=in_four_bits(one.weight, role_of(one.names[0]), self._threads)) for one in parts]
        return super().pack(rounded, role, bias, gated=gated)
