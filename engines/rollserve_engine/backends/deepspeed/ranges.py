"""Ids of rows or of CPUs, as the ranges that they form."""

from collections.abc import Iterable
from itertools import groupby


def consecutive(ids: Iterable[int]) -> list[slice]:
    runs = [[id for _, id in run] for _, run in groupby(enumerate(ids), lambda pair: pair[1] - pair[0])]
    return [slice(run[0], run[-1] + 1) for run in runs]
