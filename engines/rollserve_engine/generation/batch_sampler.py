"""Chooses all of a step's tokens where the logits are, and waits for the device once.

It follows `sampler.py` operation for operation, but masks where that one selects: no shape depends on a score, so
nothing has to be read back until the end.
"""

import math
from array import array
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..protocol.sampling_params import SamplingParams, TokenBias
from .sampler import Draw, forbid, keyed_noise, noise_keys

# Bounds the scratch memory, of which a score needs about 80 bytes.
SCORES_AT_ONCE = 1 << 23


class Choice(NamedTuple):
    token_id: int
    logprob: float
    alternatives: list[tuple[int, float]]


def choose_together(due: Sequence[tuple[Tensor, Draw]]) -> list[Choice | None]:
    """A choice from the last row of each tensor, or None where the logits are NaN or the draw names no token."""
    choices: list[Choice | None] = [None] * len(due)
    # On a GPU, an index out of range ends every request.
    usable = [index for index, (logits, draw) in enumerate(due) if _is_in_range(draw, logits.shape[1])]
    if not usable:
        return choices
    vocabulary = due[0][0].shape[1]
    rivals = min(max(draw.parameters.alternatives or 0 for _, draw in due), vocabulary)
    size, reports = max(1, SCORES_AT_ONCE // vocabulary), []
    for first in range(0, len(usable), size):
        part = [due[index] for index in usable[first : first + size]]
        logits = torch.cat([rows if len(rows) == 1 else rows[-1:] for rows, _ in part]).float()
        reports.append(_report(logits, [draw for _, draw in part], rivals))
    for index, (token_id, logprob, *rest) in zip(usable, torch.cat(reports).tolist(), strict=True):
        if not math.isnan(logprob):
            likeliest = list(zip(map(int, rest[:rivals]), rest[rivals:], strict=True))
            choices[index] = Choice(int(token_id), logprob, likeliest[: due[index][1].parameters.alternatives or 0])
    return choices


def warm_up(logits: Tensor) -> None:
    """CUDA loads each of torch's kernels on first use, which would hold up every stream."""
    filters = SamplingParams(1, temperature=1, top_k=2, top_p=0.5, min_p=0.5, typical_p=0.5, alternatives=1)
    filters.logit_bias = [TokenBias(0, 1.0)]
    everything = bytearray(b"\xff") * -(-logits.shape[1] // 8)
    sampled, greedy = Draw(filters, 0, [0], {0: 1}, [0], everything), Draw(SamplingParams(1), 0, [], {}, [])
    for draws in ([sampled], [sampled, sampled, greedy]):
        choose_together([(logits, draw) for draw in draws])


def _is_in_range(draw: Draw, vocabulary: int) -> bool:
    named = [*draw.banned, *(entry.token_id for entry in draw.parameters.logit_bias)]
    return all(0 <= token_id < vocabulary for token_id in named)


def _report(logits: Tensor, draws: list[Draw], rivals: int) -> Tensor:
    """For each row: its token, that token's log-probability, the likeliest ids, and theirs."""
    logprobs = logits.log_softmax(1)
    _adjust(logits, draws)
    tokens = logits.argmax(1, keepdim=True)
    if sampled := [row for row, draw in enumerate(draws) if draw.parameters.temperature]:
        rows = _integers(sampled, logits)
        tokens[rows] = _sample(logits[rows], [draws[row] for row in sampled])
    columns = [tokens, logprobs.gather(1, tokens)]
    if rivals:
        columns += reversed(logprobs.topk(rivals))
    return torch.cat([column.double() for column in columns], dim=1)


def _upload(host: Tensor, beside: Tensor) -> Tensor:
    """From ordinary memory, a copy may wait for the forward pass to end."""
    return host.pin_memory().to(beside.device, non_blocking=True) if beside.is_cuda else host.to(beside.device)


def _integers(values: Iterable[int], beside: Tensor) -> Tensor:
    return _upload(torch.frombuffer(array("q", values), dtype=torch.long), beside)


def _floats(values: Iterable[float], beside: Tensor) -> Tensor:
    return _upload(torch.frombuffer(array("d", values), dtype=torch.float64).float(), beside)


def _places(ids: Sequence[Collection[int]], beside: Tensor) -> tuple[Tensor, Tensor]:
    """The row and the column of each row's ids."""
    rows, columns = array("q"), array("q")
    for row, own in enumerate(ids):
        rows += array("q", [row]) * len(own)
        columns.extend(own)
    return _integers(rows, beside), _integers(columns, beside)


def _adjust(logits: Tensor, draws: list[Draw]) -> None:
    asked = [draw.parameters for draw in draws]
    if any(biases := [{entry.token_id: entry.bias for entry in one.logit_bias} for one in asked]):
        logits[_places(biases, logits)] += _floats((bias for own in biases for bias in own.values()), logits)
    if any(seen := [draw.seen for draw in draws]):
        places = _places(seen, logits)
        scores, penalty = logits[places], _floats((one.repetition_penalty for one in asked), logits)[places[0]]
        logits[places] = torch.where(scores < 0, scores * penalty, scores / penalty).nan_to_num()
    if any(generated := [draw.generated for draw in draws]):
        places = _places(generated, logits)
        counts = _floats((count for own in generated for count in own.values()), logits)
        frequency = _floats((one.frequency_penalty for one in asked), logits)[places[0]]
        logits[places] -= counts * frequency + _floats((one.presence_penalty for one in asked), logits)[places[0]]
    if any(banned := [draw.banned for draw in draws]):
        logits[_places(banned, logits)] = logits.new_full((), -math.inf)
    if guided := {row: draw.allowed for row, draw in enumerate(draws) if draw.allowed}:
        rows, bits = _integers(guided, logits), torch.frombuffer(bytearray().join(guided.values()), dtype=torch.uint8)
        logits[rows] = forbid(logits[rows], _upload(bits, logits).view(len(guided), -1))


def _sample(logits: Tensor, draws: list[Draw]) -> Tensor:
    asked, vocabulary = [draw.parameters for draw in draws], logits.shape[1]

    def column(values: Iterable[float]) -> Tensor:
        return _floats(values, logits)[:, None]

    def share(wanted: float) -> float:
        """Rounding can carry a running sum past 1, which must not cut a row that asked for no cut."""
        return wanted if wanted < 1 else math.inf

    temperature = column(max(one.temperature, torch.finfo(logits.dtype).tiny) for one in asked)
    scores = (logits - logits.amax(1, keepdim=True)) / temperature
    ranks = torch.arange(vocabulary, device=logits.device)
    top_k = [one.top_k if 0 < one.top_k < vocabulary else vocabulary for one in asked]
    if min(top_k) < vocabulary or any(one.top_p < 1 for one in asked):
        ranked, order = scores.sort(descending=True, stable=True)
        cut = ranks >= _integers(top_k, logits)[:, None]
        probabilities = ranked.masked_fill_(cut, -math.inf).softmax(1)
        cut |= ranks > _count_short_of(probabilities, column(share(one.top_p) for one in asked))
        scores.scatter_(1, order, ranked.masked_fill_(cut, -math.inf))
    if any(one.min_p > 0 for one in asked):
        floor = column(math.log(one.min_p) if one.min_p > 0 else -math.inf for one in asked)
        scores.masked_fill_(scores < floor, -math.inf)
    if any(one.typical_p < 1 for one in asked):
        logprobs = scores.log_softmax(1)
        probabilities = logprobs.exp()
        order = (logprobs - (logprobs * probabilities).nansum(1, keepdim=True)).abs().argsort(stable=True)
        cut = ranks > _count_short_of(probabilities.gather(1, order), column(share(one.typical_p) for one in asked))
        scores.scatter_(1, order, scores.gather(1, order).masked_fill_(cut, -math.inf))
    keys = _integers((key for draw in draws for key in noise_keys(draw.parameters.seed, draw.position)), logits)
    return (scores + keyed_noise(keys[0::2, None], keys[1::2, None], ranks)).argmax(1, keepdim=True)


def _count_short_of(probabilities: Tensor, mass: Tensor) -> Tensor:
    # On a CPU, torch keeps a float32 running sum in float64; on a GPU it has to be told to.
    return (probabilities.cumsum(1, dtype=torch.float64).float() < mass).sum(1, keepdim=True)
