"""The kernel that writes a step's keys and values into the cache."""

import math

import torch

from ...interface import BLOCK_SIZE, CacheShape
from ..jit.code import I8, I32, Pointer, Value, Variable
from ..jit.compiler import KernelBody
from ..jit.maths import ROUNDING_BIAS, fits, magnitude, narrow
from ..matmul.quantize import LARGEST_INT8, SMALLEST_SCALE
from .layout import Head


def _usable(numbers: Value, cache: Pointer, lost: Variable) -> Value:
    """Zero where the cache cannot hold a number. Such lanes are marked in `lost`."""
    assert lost.lanes
    lost.set(lost.where(fits(numbers.pad(lost.lanes, 0.0), cache.element), 1.0))
    return numbers.where(fits(numbers, cache.element), 0.0)


def _store_vector(
    task: KernelBody, x: Pointer, width: int, cache: Pointer, stride: int, scale: Pointer | None, lost: Variable
) -> None:
    lanes = task.target.lanes
    if scale:
        highest = Variable(task.floats(0.0, lanes))
        for offset, count in task.each_vector(width, lanes):
            highest.set(highest.at_least(magnitude(_usable((x + offset).load(count), cache, lost)).pad(lanes, 0.0)))
        scale[0] = (highest.reduce(Value.at_least) / LARGEST_INT8).at_least(SMALLEST_SCALE)
        inverse = 1.0 / scale[0]
    for offset, count in task.each_vector(width, lanes):
        numbers = _usable((x + offset).load(count), cache, lost)
        if scale:
            stored = numbers.fma(inverse, ROUNDING_BIAS).convert("bitcast", I32).convert("trunc", I8)
        else:
            stored = narrow(numbers, cache.element)
        if stride == 1:
            (cache + offset).store(stored)
        for lane in range(count * (stride > 1)):
            cache[(offset + lane) * stride] = stored.lane(lane)


def store(task: KernelBody, shape: CacheShape, dtype: torch.dtype) -> None:
    """A token with a number that the cache cannot hold gets a NaN key, so that whatever attends to it fails.

    Its values stay finite, since earlier tokens multiply them by zero, and other requests may share those tokens.
    """
    head, lanes = Head(task, task.start, shape, dtype), task.target.lanes
    with task.loop(0, head.length) as token:
        block, slot = (head.position + token) // BLOCK_SIZE, (head.position + token) % BLOCK_SIZE
        k = task.pointer("k") + ((head.row + token) * task.integer("k_stride") + task.column * shape.key_width)
        v = task.pointer("v") + ((head.row + token) * task.integer("v_stride") + task.column * shape.value_width)
        keys, values = head.keys(block) + slot, head.values(block) + slot * shape.value_width
        key_scale = head.key_scales(block) + slot if head.has_scales else None
        value_scale = head.value_scales(block) + slot if head.has_scales else None
        lost = Variable(task.floats(0.0, lanes))
        _store_vector(task, k, shape.key_width, keys, BLOCK_SIZE, key_scale, lost)
        _store_vector(task, v, shape.value_width, values, 1, value_scale, lost)
        with task.when((lost > 0.0).any()):
            marker = key_scale or keys
            marker[0] = narrow(task.floats(math.nan, None), marker.element)
