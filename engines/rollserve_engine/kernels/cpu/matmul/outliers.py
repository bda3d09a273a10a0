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

from ..jit.code import F32, I32, I64, Pointer, Value, Variable
from ..jit.compiler import KernelBody
from ..jit.maths import magnitude

OUTLIER_RATIO = 64  # to the row's mean magnitude. In real models, about one row in twenty has such a value.
COLUMN_RATIO = 16  # to the median column, either way. Most real matrices have no such column.
# Columns are judged in a few bands of outputs, since one matrix may hold the queries, the keys and the values.
BANDS, SAMPLED_PER_BAND = 4, 16
SAMPLED_INPUTS = 32  # These give a row's usual size.
VECTORS_AT_ONCE = 4  # One sum alone would wait on itself.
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

    Its words are a count, and then pairs of an input's index and its value. They are laid out [word][row], so that
    rows that have none cost the product one cache line between them.
    """

    def __init__(self, task: KernelBody, row: Value) -> None:
        self._first, self._stride = task.pointer("float_inputs", I32) + row, task.integer("float_inputs_stride")

    @staticmethod
    def words(inputs: int) -> int:
        """No more than one value in `n` can exceed `n` times the mean."""
        return 1 + 2 * (max_float_columns(inputs) + math.ceil(inputs / _outlier_ratio(inputs)))

    def _word(self, entry: Value, offset: int) -> Pointer:
        return self._first + (entry * 2 + offset) * self._stride

    @property
    def count(self) -> Value:
        return self._first[0].convert("sext", I64)

    def index(self, entry: Value) -> Value:
        return self._word(entry, 1)[0].convert("sext", I64)

    def value(self, entry: Value) -> Value:
        return self._word(entry, 2).to(F32)[0]

    def clear(self) -> None:
        self._first[0] = 0

    def take(self, x: Pointer, index: Value) -> None:
        """Move `x[index]` here, leaving zero."""
        entry = self.count
        self._word(entry, 1)[0], self._word(entry, 2).to(F32)[0] = index.convert("trunc", I32), x[index]
        self._first[0], x[index] = (entry + 1).convert("trunc", I32), 0.0


def _outlier_limit(task: KernelBody, x: Pointer, inputs: int) -> tuple[Value, Value]:
    """The magnitude above which a value is an outlier, and whether there is one."""
    lanes = task.target.lanes * VECTORS_AT_ONCE
    total, highest = (Variable(task.floats(0.0, lanes)) for _ in range(2))
    for offset, count in task.each_vector(inputs, lanes):
        sizes = magnitude((x + offset).load(count)).pad(lanes, 0.0)
        total.set(total + sizes)
        highest.set(highest.at_least(sizes))
    # Nothing exceeds a limit that is infinite or NaN, so such a value stays, and spoils every output as it should.
    limit = (total.reduce(Value.__add__) * (_outlier_ratio(inputs) / inputs)).at_least(SMALLEST_NORMAL)
    return limit, highest.reduce(Value.at_least) > limit


def split_row(task: KernelBody, x: Pointer, row: Value, inputs: int) -> Pointer:
    """Fill the row's `FloatInputs`, and give the row with zeros in their places: `x` itself, if it has none."""
    lanes, rest, floats = task.target.lanes, task.stack(inputs), FloatInputs(task, row)
    columns = task.integer("float_column_count")
    floats.clear()
    with task.when((columns > 0) | _outlier_limit(task, x, inputs)[1]):
        for offset, count in task.each_vector(inputs, lanes):
            (rest + offset).store((x + offset).load(count))
        with task.loop(0, columns) as column:
            floats.take(rest, task.pointer("float_columns", I64)[column])
        limit, has_outliers = _outlier_limit(task, rest, inputs)
        with task.when(has_outliers):
            for offset, count in task.each_vector(inputs, lanes):
                found = (magnitude((rest + offset).load(count)).pad(lanes, 0.0) > limit).any()
                with task.when(found), task.loop(offset, offset + count) as at, task.when(magnitude(rest[at]) > limit):
                    floats.take(rest, at)
    return rest.where(floats.count > 0, x)
