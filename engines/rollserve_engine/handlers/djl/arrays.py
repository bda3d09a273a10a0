"""numpy arrays as bytes: DJL's NDList format, and npz."""

import io
import struct
from typing import Any

NDLIST_VERSION = 3


def _text(value: str) -> bytes:
    return struct.pack(">h", len(value)) + value.encode()


def _as_list(arrays: Any) -> list[Any]:
    import numpy

    return [numpy.asarray(array) for array in (arrays if isinstance(arrays, list | tuple) else [arrays])]


def to_nd_list(np_list: Any) -> bytearray:
    arrays = _as_list(np_list)
    encoded = bytearray(struct.pack(">i", len(arrays)))
    for array in arrays:
        if array.dtype.kind not in "biuf":
            raise ValueError(f"an NDList holds numbers, not {array.dtype}")
        encoded += _text("NDAR") + struct.pack(">ib", NDLIST_VERSION, 0) + _text("default")
        encoded += _text(array.dtype.name.upper()) + struct.pack(f">i{array.ndim}q", array.ndim, *array.shape)
        encoded += struct.pack(">i", array.ndim) + b"\0?" * array.ndim
        encoded += b"<" + struct.pack(">i", array.nbytes) + array.astype(array.dtype.newbyteorder("<")).tobytes()
    return encoded


class _Reader(io.BytesIO):
    def take(self, size: int) -> bytes:
        data = self.read(max(size, 0))
        if len(data) != size:
            raise ValueError("the data is not a whole NDList")
        return data

    def number(self, code: str) -> int:
        return int(struct.unpack(f">{code}", self.take(struct.calcsize(f">{code}")))[0])

    def text(self) -> str:
        return self.take(self.number("h")).decode()

    def array(self) -> Any:
        import numpy

        if self.text() != "NDAR":
            raise ValueError("the data is neither an NDList nor an npz file")
        version = self.number("i")
        if version > 1 and self.number("b"):
            self.text()  # its name
        self.text()  # dense or sparse
        name = self.text().lower()
        shape = [self.number("q") for _ in range(self.number("i"))]
        self.take(2 * self.number("i"))  # its layout
        order: Any = self.take(1).decode() if version > 2 else ">"
        dtype = numpy.dtype("bool" if name == "boolean" else name)  # Java's name for it
        return numpy.frombuffer(self.take(self.number("i")), dtype.newbyteorder(order)).astype(dtype).reshape(shape)


def from_nd_list(encoded: bytes | bytearray) -> list[Any]:
    if encoded.startswith(b"PK"):
        return from_npz(encoded)
    reader = _Reader(encoded)
    return [reader.array() for _ in range(reader.number("i"))]


def to_npz(arrays: Any) -> bytes:
    import numpy

    numpy.savez(file := io.BytesIO(), *_as_list(arrays))
    return file.getvalue()


def from_npz(encoded: bytes | bytearray) -> list[Any]:
    import numpy

    with numpy.load(io.BytesIO(encoded), allow_pickle=False) as archive:
        return [archive[name] for name in archive.files]
