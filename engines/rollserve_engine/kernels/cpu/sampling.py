"""Draws the token that `generation/sampler.py` would, without sorting.

The best token under its noise is taken if the filters keep it. If they do not, they keep nothing less likely either,
and the draw is repeated among the likelier ones.
"""

import math
from array import array

import torch
from torch import Tensor

from ..interface import Rows
from .code import F32, F64, I32, I64, Pointer, Value, Variable
from .compiler import Grid, Task, kernel
from .maths import exp
from .target import Target
from .threads import ThreadTeam

LARGEST = torch.finfo(torch.float32).max
INFINITY_BITS = 0x7F800000


def _hash(task: Task, ids: Value) -> Value:
    for key in ("first_key", "second_key"):
        ids = ids ^ task.integer(key).convert("trunc", I32)
        for _ in range(2):
            ids = (ids ^ (ids >> 16)) * 0x45D9F3B
        ids = ids ^ (ids >> 16)
    return ids


def _write_scores(task: Task, scores: Pointer, width: int, padded: int) -> None:
    lanes, penalty = task.target.lanes, task.real("penalty")
    for offset, count in task.each_vector(width, lanes):
        (scores + offset).store((task.pointer("logits") + offset).load(count).pad(lanes, -math.inf))
    with task.loop(0, task.integer("seen_count")) as index:
        token = task.pointer("seen", I64)[index]
        penalised = (scores[token] * penalty).where(scores[token] < 0.0, scores[token] / penalty)
        scores[token] = penalised.at_most(LARGEST).at_least(-LARGEST).where(penalised.equals(penalised), 0.0)
    highest = Variable(task.floats(-math.inf, lanes))
    with task.loop(0, padded, lanes) as offset:
        highest.set(highest.at_least((scores + offset).load(lanes)))
    best = highest.fold(Value.at_least)
    with task.loop(0, padded, lanes) as offset:
        (scores + offset).store(((scores + offset).load(lanes) - best) / task.real("temperature"))


def _sum_where(task: Task, scores: Pointer, values: Pointer | None, padded: int, above: Value) -> Value:
    """Of the values, or of ones, whose score is above that."""
    lanes = task.target.lanes
    total = Variable(task.floats(0.0, lanes))
    with task.loop(0, padded, lanes) as offset:
        added = (values + offset).load(lanes) if values else task.floats(1.0, lanes)
        total.set(total + added.where((scores + offset).load(lanes) > above, 0.0))
    return total.fold(Value.__add__)


def _below_top_k(task: Task, scores: Pointer, padded: int) -> Value:
    """The highest bound that has `top_k` scores above it. Scores are not positive, so their bits sort by size."""
    top_k = task.integer("top_k")
    low, high = Variable(task.value(0, I32).where(top_k > 0, INFINITY_BITS)), Variable(task.value(INFINITY_BITS, I32))
    with task.repeat_while(lambda: low < high):
        middle = (low + high) >> 1
        enough = _sum_where(task, scores, None, padded, 0.0 - middle.convert("bitcast", F32)) >= top_k.convert(
            "sitofp", F32
        )
        high.set(middle.where(enough, high))
        low.set(low.where(enough, middle + 1))
    return 0.0 - high.convert("bitcast", F32)


def _noisiest(task: Task, scores: Pointer, weights: Pointer, padded: int, above: Value) -> Value:
    """The greatest weight / -log(u). Since 1 - u is less than -log(u), few tokens need their logarithm."""
    lanes = task.target.lanes
    token, best, ratio = Variable(task.value(0)), Variable(task.value(-math.inf, F64)), Variable(task.floats(0.0, None))
    with task.loop(0, padded, lanes) as offset:
        hashes = _hash(task, task.iota(lanes) + offset.convert("trunc", I32))
        needed = (hashes ^ -1).convert("uitofp", F32) * (ratio * (0.999 / 2**32))
        hopeful = ((weights + offset).load(lanes) > needed) & ((scores + offset).load(lanes) > above)
        with task.when(hopeful.any()), task.loop(0, lanes) as lane, task.when(hopeful.lane(lane)):
            uniform = (hashes.lane(lane).convert("uitofp", F64) + 0.5) / float(2**32)
            waiting = 0.0 - task.call("log", F64, uniform.node)
            noisy = scores[offset + lane].convert("fpext", F64) - task.call("log", F64, waiting.node)
            with task.when(noisy > best):
                token.set(offset + lane)
                best.set(noisy)
                ratio.set(weights[offset + lane] / waiting.convert("fptrunc", F32))
    return token


def _draw(task: Task, width: int) -> None:
    lanes = task.target.lanes
    padded = width + -width % lanes
    scores, weights = task.pointer("scratch"), task.pointer("scratch") + padded
    _write_scores(task, scores, width, padded)
    with task.loop(0, padded, lanes) as offset:
        (weights + offset).store(exp((scores + offset).load(lanes)))
    top_k_bound = _below_top_k(task, scores, padded)
    nucleus = _sum_where(task, scores, weights, padded, top_k_bound) * task.real("top_p")
    above, chosen = Variable(top_k_bound.at_least(task.real("below_min_p"))), task.pointer("token", I64)
    chosen[0] = -1
    with task.repeat_while(lambda: chosen[0] < 0):
        token = _noisiest(task, scores, weights, padded, above)
        above.set(scores[token])
        before = _sum_where(task, scores, weights, padded, above)
        chosen[0] = task.value(-1).where((before >= nucleus) & (before > 0.0), token)


class NativeSampler:
    def __init__(self, width: int, target: Target) -> None:
        self._kernel, self._width = kernel(_draw, target, width), width
        self._scratch, self._token = torch.empty(2 * (width + target.lanes)), torch.empty(1, dtype=torch.int64)
        self._team, self._grid = ThreadTeam(1), Grid(Rows(1), 1)

    def __call__(
        self,
        logits: Tensor,
        seen: "array[int]",
        keys: tuple[int, int],
        *,
        penalty: float,
        temperature: float,
        top_k: int,
        top_p: float,
        min_p: float,
    ) -> int:
        """`logits` is one dense float32 row with no NaN, and `seen` names each token in it at most once."""
        op = self._kernel.bind(
            self._grid,
            logits=logits,
            scratch=self._scratch,
            token=self._token,
            seen=seen.buffer_info()[0],
            seen_count=len(seen),
            first_key=keys[0],
            second_key=keys[1],
            penalty=penalty,
            temperature=max(temperature, torch.finfo(torch.float32).tiny),
            top_k=top_k if top_k < self._width else 0,
            top_p=top_p if top_p < 1 else math.inf,
            below_min_p=math.log(min_p) * (1 + 2**-23) - 1e-30 if min_p else -math.inf,
        )
        self._team.program([op])()
        return int(self._token)
