"""Vector functions for kernels, accurate to about one float32 rounding."""

import math

import torch
from llvmlite import ir

from .code import F16, F32, I8, I16, I32, Pointer, Value

FLOAT16_MAX = 65504.0
STORAGE = {torch.float32: F32, torch.float16: F16, torch.bfloat16: I16, torch.int8: I8}

# Adding this pushes a float's fraction out of the mantissa, leaving the nearest integer in its low bits.
ROUNDING_BIAS = 1.5 * 2**23
# ln 2 in two parts; the first has so few bits that multiples of it are exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
_SMALLEST, _LARGEST = -87.0, 88.0
_ERFC_P, _ERFC_SERIES = 0.3275911, (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def magnitude(x: Value) -> Value:
    return x.code.call(f"llvm.fabs.{x.suffix}", x.node.type, x.node)


def exp(x: Value) -> Value:
    """e^x = 2^n * e^r with |r| <= ln(2)/2. Exactly 0 far below zero, which is what masks rely on."""
    bounded = x.at_most(_LARGEST).at_least(_SMALLEST)
    shifted = bounded.fma(1 / math.log(2), ROUNDING_BIAS)
    n = shifted - ROUNDING_BIAS
    r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, bounded))
    series = x.code.floats(1 / math.factorial(7), x.lanes)
    for power in reversed(range(7)):
        series = series.fma(r, 1 / math.factorial(power))
    two_to_n = ((shifted.convert("bitcast", I32) + 127) << 23).convert("bitcast", F32)
    return x.code.floats(0.0, x.lanes).where(x < _SMALLEST, series * two_to_n)


def tanh(x: Value) -> Value:
    return 1.0 - 2.0 / (exp(x * 2.0) + 1.0)


def sigmoid(x: Value) -> Value:
    return 1.0 / (exp(0.0 - x) + 1.0)


def silu(x: Value) -> Value:
    return x / (exp(0.0 - x) + 1.0)


def exact_gelu(x: Value) -> Value:
    """x times the normal distribution, whose tail is from Abramowitz and Stegun's 7.1.26: within 1e-7."""
    t = 1.0 / x.at_least(0.0 - x).fma(_ERFC_P * math.sqrt(0.5), 1.0)
    series = x.code.floats(0.0, x.lanes)
    for coefficient in reversed(_ERFC_SERIES):
        series = (series + coefficient / 2) * t
    tail = series * exp(x * x * -0.5)
    return x * tail.where(x < 0.0, 1.0 - tail)


def tanh_gelu(x: Value) -> Value:
    """Since (1 + tanh(u)) / 2 = 1 / (1 + exp(-2u))."""
    return x / (exp(x * (x * x).fma(0.044715, 1.0) * -math.sqrt(8 / math.pi)) + 1.0)


def load_floats(source: Pointer, lanes: int) -> Value:
    values = source.load(lanes)
    if source.element == I8:
        return values.convert("sext", I32).convert("sitofp", F32)
    return values.convert("fpext", F32) if source.element == F16 else values


def narrow(values: Value, element: ir.Type) -> Value:
    return values.convert("fptrunc", F16) if element == F16 else values


def fits(values: Value, element: ir.Type) -> Value:
    """Whether each value is a finite number in that type."""
    return magnitude(values) <= FLOAT16_MAX if element == F16 else magnitude(values) < math.inf
