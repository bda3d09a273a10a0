"""Samples the token that `generation/sampler.py` would, by rejection instead of sorting.

The argmax of score plus Gumbel noise is taken if top-p keeps it. If not, top-p keeps no less likely token either, and
the argmax is taken again among the likelier ones.
"""

import math
import struct
from array import array
from collections.abc import Sequence

import torch
from llvmlite import ir

from ..interface import Rows, SampleRequest
from .jit.code import F32, F64, I32, I64, Pointer, Value, Variable
from .jit.compiler import Grid, KernelBody, kernel
from .jit.maths import exp
from .jit.target import Target
from .jit.threads import ThreadTeam

SMALLEST, LARGEST = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max
INFINITY_BITS = 0x7F800000
VECTORS_AT_ONCE = 4  # so that a sum does not wait for its own last addition
# A task is one `SampleRequest`, packed as a 64-bit word for each of these.
INTEGERS = ("logits", "seen", "seen_count", "first_key", "second_key", "top_k")
REALS = ("penalty", "temperature", "top_p", "below_min_p")
_FIELDS = struct.Struct("=" + "q" * len(INTEGERS) + "f4x" * len(REALS))


def _word(task: KernelBody, name: str) -> Pointer:
    names = INTEGERS + REALS
    return task.pointer("requests", I64) + (task.start * len(names) + names.index(name))


def _field(task: KernelBody, name: str) -> Value:
    return _word(task, name).to(F32 if name in REALS else I64).load()


def _address(task: KernelBody, name: str, element: ir.Type) -> Pointer:
    return _word(task, name).follow(element)


def _hash(task: KernelBody, ids: Value) -> Value:
    for key in ("first_key", "second_key"):
        ids = ids ^ _field(task, key).convert("trunc", I32)
        for _ in range(2):
            ids = (ids ^ (ids >> 16)) * 0x45D9F3B
        ids = ids ^ (ids >> 16)
    return ids


def _write_scores(task: KernelBody, scores: Pointer, weights: Pointer, width: int, padded: int) -> Value:
    """Writes the penalised scores over the temperature, and their exponentials (weights). Gives the highest logit."""
    lanes, penalty = task.target.lanes * VECTORS_AT_ONCE, _field(task, "penalty")
    logits, max_logit = _address(task, "logits", F32), Variable(task.floats(-math.inf, lanes))
    for offset, count in task.each_vector(width, lanes):
        (scores + offset).store(values := (logits + offset).load(count).pad(lanes, -math.inf))
        max_logit.set(max_logit.at_least(values))
    with task.loop(0, _field(task, "seen_count")) as index:
        token = _address(task, "seen", I64)[index]
        penalised = (scores[token] * penalty).where(scores[token] < 0.0, scores[token] / penalty)
        scores[token] = penalised.at_most(LARGEST).at_least(-LARGEST).where(penalised.equals(penalised), 0.0)
    highest = Variable(task.floats(-math.inf, lanes))
    with task.loop(0, padded, lanes) as offset:
        highest.set(highest.at_least((scores + offset).load(lanes)))
    best, temperature = highest.reduce(Value.at_least), _field(task, "temperature")
    with task.loop(0, padded, lanes) as offset:
        (scores + offset).store(scaled := ((scores + offset).load(lanes) - best) / temperature)
        (weights + offset).store(exp(scaled))
    return max_logit.reduce(Value.at_least)


def _sum_where(task: KernelBody, scores: Pointer, values: Pointer | None, padded: int, above: Value) -> Value:
    """The sum of the values whose score is above `above`. Without values, their count."""
    lanes = task.target.lanes * VECTORS_AT_ONCE
    total = Variable(task.floats(0.0, lanes))
    with task.loop(0, padded, lanes) as offset:
        added = (values + offset).load(lanes) if values else task.floats(1.0, lanes)
        total.set(total + added.where((scores + offset).load(lanes) > above, 0.0))
    return total.reduce(Value.__add__)


def _below_top_k(task: KernelBody, scores: Pointer, padded: int) -> Value:
    """The highest bound that has `top_k` scores above it. Scores are not positive, so their bits sort by size."""
    top_k = _field(task, "top_k")
    low, high = Variable(task.value(0, I32).where(top_k > 0, INFINITY_BITS)), Variable(task.value(INFINITY_BITS, I32))
    with task.repeat_while(lambda: low < high):
        middle = (low + high) >> 1
        enough = _sum_where(task, scores, None, padded, 0.0 - middle.convert("bitcast", F32)) >= top_k.convert(
            "sitofp", F32
        )
        high.set(middle.where(enough, high))
        low.set(low.where(enough, middle + 1))
    return 0.0 - high.convert("bitcast", F32)


def _gumbel_argmax(task: KernelBody, scores: Pointer, weights: Pointer, padded: int, above: Value) -> Value:
    """The argmax of weight / -log(u), for uniform noise u. As 1 - u < -log(u), few tokens need the logarithm."""
    lanes = task.target.lanes
    token, best, ratio = Variable(task.value(0)), Variable(task.value(-math.inf, F64)), Variable(task.floats(0.0, None))
    with task.loop(0, padded, lanes) as offset:
        hashes = _hash(task, task.iota(lanes) + offset.convert("trunc", I32))
        needed = (hashes ^ -1).convert("uitofp", F32) * (ratio * (0.999 / 2**32))
        may_win = ((weights + offset).load(lanes) > needed) & ((scores + offset).load(lanes) > above)
        with task.when(may_win.any()), task.loop(0, lanes) as lane, task.when(may_win.lane(lane)):
            uniform = (hashes.lane(lane).convert("uitofp", F64) + 0.5) / float(2**32)
            exponential = 0.0 - task.call("log", F64, uniform.node)
            noisy = scores[offset + lane].convert("fpext", F64) - task.call("log", F64, exponential.node)
            with task.when(noisy > best):
                token.set(offset + lane)
                best.set(noisy)
                ratio.set(weights[offset + lane] / exponential.convert("fptrunc", F32))
    return token


def _padded(width: int, target: Target) -> int:
    return width + -width % (target.lanes * VECTORS_AT_ONCE)


def _sample(task: KernelBody, width: int) -> None:
    padded = _padded(width, task.target)
    scores = task.pointer("scratch") + task.thread * (2 * padded)
    weights = scores + padded
    max_logit = _write_scores(task, scores, weights, width, padded)
    top_k_bound = _below_top_k(task, scores, padded)
    total = _sum_where(task, scores, weights, padded, top_k_bound)
    nucleus = total * _field(task, "top_p")
    # All tokens below this score together weigh less than what top-p cuts off. Without top-p it is NaN: no bound.
    negligible = task.call("logf", F32, ((total - nucleus) / (2.0 * width)).node)
    above = Variable(top_k_bound.at_least(_field(task, "below_min_p")).at_least(negligible))
    chosen = task.pointer("tokens", I64) + task.start
    chosen[0] = -1
    with task.repeat_while(lambda: chosen[0] < 0):
        token = _gumbel_argmax(task, scores, weights, padded, above)
        above.set(scores[token])
        before = _sum_where(task, scores, weights, padded, above)
        chosen[0] = task.value(-1).where((before >= nucleus) & (before > 0.0), token)
    task.pointer("gaps")[task.start] = _address(task, "logits", F32)[chosen[0]] - max_logit


def _pack(request: SampleRequest, width: int) -> bytes:
    return _FIELDS.pack(
        request.logits.data_ptr(),
        *request.seen.buffer_info(),
        *request.keys,
        request.top_k if request.top_k < width else 0,
        request.penalty,
        max(request.temperature, SMALLEST),
        request.top_p if request.top_p < 1 else math.inf,
        math.log(request.min_p) * (1 + 2**-23) - 1e-30 if request.min_p else -math.inf,
    )


class NativeSampler:
    def __init__(self, width: int, target: Target, team: ThreadTeam) -> None:
        self._width, self._rows = width, Rows(0)
        scratch = torch.empty(team.max_size, 2, _padded(width, target))
        op = kernel(_sample, target, width).bind(Grid(self._rows, 1), scratch=scratch, requests=0, tokens=0, gaps=0)
        self._run = team.reusable(op, "requests", "tokens", "gaps")

    def __call__(self, requests: Sequence[SampleRequest]) -> list[tuple[int, float]]:
        self._rows.value = count = len(requests)
        described = array("q", b"".join([_pack(request, self._width) for request in requests]))
        tokens, gaps = array("q", [0]) * count, array("f", [0]) * count
        self._run(*(each.buffer_info()[0] for each in (described, tokens, gaps)))
        return list(zip(tokens, gaps, strict=True))
