"""The one form into which every format of quantized weights is read."""

from dataclasses import dataclass

FLOAT_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4}
CODE_BITS = (4, 5, 6, 8)  # Narrower codes are held in 4 bits.
GROUP_MULTIPLE = 16


@dataclass(frozen=True)
class Scheme:
    """`weight = scale * (code - zero point) + minimum`, with a scale and a minimum for each group of inputs.

    In a super-block, as llama.cpp's K types have, the groups share one float scale and one float minimum. Each group
    then has a small integer multiplier for each of the two.
    """

    bits: int  # one of CODE_BITS
    group: int  # a multiple of GROUP_MULTIPLE, or a whole row. A row's last group may be short.
    zero_point: int | None = 0  # None if each group has its own
    minimums: bool = False
    super_block: int | None = None  # in inputs
    scale_dtype: str = "float16"  # of the scales and the minimums; a key of FLOAT_BYTES
    table: tuple[int, ...] | None = None  # the 16 signed bytes that 4-bit codes stand for; the zero point is then 0

    @property
    def block(self) -> int:
        """The inputs under one float scale."""
        return self.super_block or self.group

    @property
    def bits_per_weight(self) -> float:
        per_block = FLOAT_BYTES[self.scale_dtype] * (1 + self.minimums)
        per_group = (self.zero_point is None) + (1 + self.minimums if self.super_block else 0)
        return self.bits + 8 * (per_block / self.block + per_group / self.group)

    def bytes(self, weights: int) -> int:
        return round(weights * self.bits_per_weight / 8)


# What weights are widened to, if no scheme can hold their codes. It rounds far more finely than they were rounded.
WIDENED = Scheme(8, 32, zero_point=128, scale_dtype="bfloat16")
