"""How `option.quantize=int4` spends its bits."""

from ..roles import Role
from .scheme import Scheme

BITS_PER_WEIGHT = 4.91  # for estimates: the average over SmolLM2-1.7B. Larger models take about as much.
GROUP = 32
SUPER_BLOCKS = (256, 128, 64)
# The bits of those whose groups have no minimum. Errors do the most harm in the first three, and little in the others.
SYMMETRIC = {Role.HEAD: 6, Role.VALUE: 5, Role.MLP_DOWN: 5, Role.QUERY: 4, Role.EMBEDDING: 4}


def int4_scheme(role: Role, inputs: int) -> Scheme | None:
    """None for a matrix that stays as it is: an error in a router sends a token to another expert."""
    if role is Role.ROUTER:
        return None
    super_block = next((size for size in SUPER_BLOCKS if inputs % size == 0), SUPER_BLOCKS[-1])
    if bits := SYMMETRIC.get(role):
        return Scheme(bits, GROUP, zero_point=1 << (bits - 1), super_block=super_block, scale_dtype="bfloat16")
    return Scheme(4, GROUP, minimums=True, super_block=super_block, scale_dtype="bfloat16")
