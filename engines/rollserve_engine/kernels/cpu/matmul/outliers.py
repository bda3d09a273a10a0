"""Finds what would not survive a shared scale, so that the fixed-point product can take it in float32.

Large models have a few activations of thousands of times the median, mostly on the first token and on delimiters. They
harm an integer product in two ways, and each has its remedy:

- An **outlier** coarsens the activations that share its scale. It is taken out of its row before that is quantized.
- It magnifies the rounding of the weights that it meets. If those are of the usual size, the outputs grow as much as
  their errors. If they are far smaller, they round to nothing; and if far larger, they do that to the rest of their
  rows. So such **float columns** are not quantized at all.

Neither choice looks at any other row of the batch, nor at the form in which the weights are held.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..jit.code import I32, I64, Pointer, Value, Variable
from ..jit.compiler import KernelBody
from ..jit.maths import magnitude

OUTLIER_RATIO = 32  # to the row's mean magnitude. In real models, one row in five or so has such a value.
COLUMN_RATIO = 8  # to the median column, either way. Real matrices have about one such column.
# Columns are judged in a few bands of outputs, since one matrix may hold the queries, the keys and the values.
BANDS, SAMPLED_PER_BAND = 4, 16
SAMPLED_INPUTS = 32  # These give a row's usual size.
SMALLEST_NORMAL = 2.0**-126  # A limit below this is too coarse to bound the number of outliers.


def max_float_columns(inputs: int) -> int:
    return max(8, inputs // 32)


def _unevenness(weight: Tensor) -> Tensor:
    """For each column, the logarithm of how many times larger or smaller than the median one it is."""
    bands = min(BANDS, max(1, len(weight) // SAMPLED_PER_BAND))
    sample = weight[torch.linspace(0, len(weight) - 1, bands * SAMPLED_PER_BAND).long()].float().abs_()
    first = sample[:, :SAMPLED_INPUTS]
    upper_quartile = first.kthvalue(math.ceil(first.shape[1] * 0.75), keepdim=True).values
    upper_quartile.masked_fill_(upper_quartile == 0, math.inf)  # A row of zeros must not hide its band.
    sizes = sample.div_(upper_quartile).view(bands, SAMPLED_PER_BAND, -1).mean(1)
    logarithms = sizes.div_(sizes.median(1, keepdim=True).values).log_()
    # Zeros lose nothing to rounding, and what is not finite spoils its output in any form.
    return logarithms.nan_to_num_(0, 0, 0).abs_().amax(0)


def find_float_columns(parts: Sequence[Tensor]) -> Tensor:
    """The inputs whose weights are to stay float32. Only a sample of each [outputs, inputs] matrix is read."""
    unevenness = torch.stack([_unevenness(part) for part in parts if len(part)]).amax(0)
    count = int((unevenness > math.log(COLUMN_RATIO)).sum())
    return unevenness.topk(min(count, max_float_columns(len(unevenness)))).indices


def _outlier_ratio(inputs: int) -> float:
    """Lower in a short row, where an outlier lifts the mean more."""
    return min(OUTLIER_RATIO, inputs / 4)


class FloatInputs:
    """A row's activations that stay float32: those of the float columns in their order, and then its outliers.

    They are stored as a count, followed by pairs of an input's index and its value.
    """

    def __init__(self, task: KernelBody, row: Value) -> None:
        self._words = task.pointer("float_inputs") + row * task.integer("float_inputs_stride")

    @staticmethod
    def words(inputs: int) -> int:
        """No more than one value in `n` can exceed `n` times the mean."""
        return 1 + 2 * (max_float_columns(inputs) + math.ceil(inputs / _outlier_ratio(inputs)))

    @property
    def count(self) -> Value:
        return self._words.to(I32)[0].convert("sext", I64)

    def index(self, entry: Value) -> Value:
        return self._words.to(I32)[entry * 2 + 1].convert("sext", I64)

    def value(self, entry: Value) -> Value:
        return self._words[entry * 2 + 2]

    def clear(self) -> None:
        self._words.to(I32)[0] = 0

    def take(self, x: Pointer, index: Value) -> None:
        """Move `x[index]` here, leaving zero."""
        entry = self.count
        self._words.to(I32)[entry * 2 + 1], self._words[entry * 2 + 2] = index.convert("trunc", I32), x[index]
        self._words.to(I32)[0], x[index] = (entry + 1).convert("trunc", I32), 0.0


def split_row(task: KernelBody, x: Pointer, row: Value, inputs: int) -> Pointer:
    """Fill the row's `FloatInputs`, and give a copy of `x` that has zeros in their places."""
    lanes, rest, floats = task.target.lanes, task.stack(inputs), FloatInputs(task, row)
    for offset, count in task.each_vector(inputs, lanes):
        (rest + offset).store((x + offset).load(count))
    floats.clear()
    with task.loop(0, task.integer("float_column_count")) as column:
        floats.take(rest, task.pointer("float_columns", I64)[column])

    total, highest = (Variable(task.floats(0.0, lanes)) for _ in range(2))
    for offset, count in task.each_vector(inputs, lanes):
        sizes = magnitude((rest + offset).load(count)).pad(lanes, 0.0)
        total.set(total + sizes)
        highest.set(highest.at_least(sizes))
    # Nothing exceeds a limit that is infinite or NaN, so such a value stays, and spoils every output as it should.
    limit = (total.reduce(Value.__add__) * (_outlier_ratio(inputs) / inputs)).at_least(SMALLEST_NORMAL)
    with task.when((highest > limit).any()):
        for offset, count in task.each_vector(inputs, lanes):
            found = (magnitude((rest + offset).load(count)).pad(lanes, 0.0) > limit).any()
            with task.when(found), task.loop(offset, offset + count) as at, task.when(magnitude(rest[at]) > limit):
                floats.take(rest, at)
    return rest
