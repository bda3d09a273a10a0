"""ggml's types of tensor, and how each is held in memory. A test holds these tables against the gguf package's."""

from dataclasses import dataclass, replace

from ..quantization.scheme import WIDENED, Scheme


@dataclass(frozen=True)
class TensorType:
    name: str
    block: int  # weights
    block_bytes: int
    scheme: Scheme | None = WIDENED  # None if it is dense

    @property
    def is_widened(self) -> bool:
        return self.scheme is WIDENED

    def stored_bytes(self, weights: int) -> int:
        return weights // self.block * self.block_bytes

    def memory_bytes(self, weights: int) -> int:
        return self.scheme.bytes(weights) if self.scheme else self.stored_bytes(weights)


_NON_LINEAR = Scheme(4, 32, table=(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
_DOUBLED_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

# By the number that a file gives.
TENSOR_TYPES = {
    0: TensorType("F32", 1, 4, None),
    1: TensorType("F16", 1, 2, None),
    2: TensorType("Q4_0", 32, 18, Scheme(4, 32, zero_point=8)),
    3: TensorType("Q4_1", 32, 20, Scheme(4, 32, minimums=True)),
    6: TensorType("Q5_0", 32, 22, Scheme(5, 32, zero_point=16)),
    7: TensorType("Q5_1", 32, 24, Scheme(5, 32, minimums=True)),
    8: TensorType("Q8_0", 32, 34, Scheme(8, 32, zero_point=128)),
    10: TensorType("Q2_K", 256, 84, Scheme(4, 16, minimums=True, super_block=256)),
    11: TensorType("Q3_K", 256, 110, Scheme(4, 16, zero_point=4, super_block=256)),
    12: TensorType("Q4_K", 256, 144, Scheme(4, 32, minimums=True, super_block=256)),
    13: TensorType("Q5_K", 256, 176, Scheme(5, 32, minimums=True, super_block=256)),
    14: TensorType("Q6_K", 256, 210, Scheme(6, 16, zero_point=32, super_block=256)),
    16: TensorType("IQ2_XXS", 256, 66),
    17: TensorType("IQ2_XS", 256, 74),
    18: TensorType("IQ3_XXS", 256, 98),
    19: TensorType("IQ1_S", 256, 50),
    20: TensorType("IQ4_NL", 32, 18, _NON_LINEAR),
    21: TensorType("IQ3_S", 256, 110),
    22: TensorType("IQ2_S", 256, 82),
    23: TensorType("IQ4_XS", 256, 136, replace(_NON_LINEAR, super_block=256)),
    29: TensorType("IQ1_M", 256, 56),
    30: TensorType("BF16", 1, 2, None),
    34: TensorType("TQ1_0", 256, 54),
    35: TensorType("TQ2_0", 256, 66),
    39: TensorType("MXFP4", 32, 17, Scheme(4, 32, scale_dtype="bfloat16", table=_DOUBLED_FP4)),
    40: TensorType("NVFP4", 64, 36),
}
# Those that cannot be read, for the error.
OTHER_TENSOR_TYPES = {
    9: "Q8_1", 15: "Q8_K", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 41: "Q1_0",
    31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8",  # llama.cpp has dropped these too.
}  # fmt: skip
# `general.file_type`: the mix of types that the quantizer was asked for.
FILE_TYPES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 7: "Q8_0", 8: "Q5_0", 9: "Q5_1", 10: "Q2_K", 11: "Q3_K_S",
    12: "Q3_K_M", 13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S", 17: "Q5_K_M", 18: "Q6_K",
    19: "IQ2_XXS", 20: "IQ2_XS", 21: "Q2_K_S", 22: "IQ3_XS", 23: "IQ3_XXS", 24: "IQ1_S", 25: "IQ4_NL",
    26: "IQ3_S", 27: "IQ3_M", 28: "IQ2_S", 29: "IQ2_M", 30: "IQ4_XS", 31: "IQ1_M", 32: "BF16", 36: "TQ1_0",
    37: "TQ2_0", 38: "MXFP4_MOE", 39: "NVFP4",
}  # fmt: skip
