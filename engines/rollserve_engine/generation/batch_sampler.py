"""Samples all of a step's tokens on the device that holds the logits, and waits for it once.

It follows `sampler.py` operation for operation, but masks where that one selects: no shape depends on a score, so
nothing has to be read back until the end.
"""

import math
from array import array
from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor

from ..protocol.sampling_params import SamplingParams, TokenBias
from .sampler import Choice, SamplerState, apply_bitmask, keyed_noise, noise_keys

# Bounds the scratch memory, of which a score needs about 80 bytes.
SCORES_AT_ONCE = 1 << 23


def sample_batch(batch: Sequence[tuple[Tensor, SamplerState]]) -> list[Choice | None]:
    """A choice from the last row of each tensor, or None where the logits are NaN or a token id is out of range."""
    choices: list[Choice | None] = [None] * len(batch)
    # On a GPU, an index out of range ends every request.
    usable = [index for index, (logits, state) in enumerate(batch) if _is_in_range(state, logits.shape[1])]
    if not usable:
        return choices
    vocabulary = batch[0][0].shape[1]
    top_n = min(max(state.parameters.alternatives or 0 for _, state in batch), vocabulary)
    size, tables = max(1, SCORES_AT_ONCE // vocabulary), []
    for first in range(0, len(usable), size):
        part = [batch[index] for index in usable[first : first + size]]
        logits = torch.cat([rows if len(rows) == 1 else rows[-1:] for rows, _ in part]).float()
        tables.append(_sample_rows(logits, [state for _, state in part], top_n))
    for index, (token_id, logprob, *rest) in zip(usable, torch.cat(tables).tolist(), strict=True):
        if not math.isnan(logprob):
            top = list(zip(map(int, rest[:top_n]), rest[top_n:], strict=True))
            choices[index] = Choice(int(token_id), logprob, top[: batch[index][1].parameters.alternatives or 0])
    return choices


def warm_up(logits: Tensor) -> None:
    """CUDA loads each of torch's kernels on first use, which would hold up every stream."""
    filters = SamplingParams(1, temperature=1, top_k=2, top_p=0.5, min_p=0.5, typical_p=0.5, alternatives=1)
    filters.logit_bias = [TokenBias(0, 1.0)]
    everything = bytearray(b"\xff") * -(-logits.shape[1] // 8)
    sampled = SamplerState(filters, 0, [0], {0: 1}, [0], everything)
    greedy = SamplerState(SamplingParams(1), 0, [], {}, [])
    for states in ([sampled], [sampled, sampled, greedy]):
        sample_batch([(logits, state) for state in states])


def _is_in_range(state: SamplerState, vocabulary: int) -> bool:
    named = [*state.banned, *(entry.token_id for entry in state.parameters.logit_bias)]
    return all(0 <= token_id < vocabulary for token_id in named)


def _sample_rows(logits: Tensor, states: list[SamplerState], top_n: int) -> Tensor:
    """For each row: its token, that token's log-probability, the likeliest ids, and theirs."""
    logprobs = logits.log_softmax(1)
    _adjust(logits, states)
    tokens = logits.argmax(1, keepdim=True)
    if sampled := [row for row, state in enumerate(states) if state.parameters.temperature]:
        rows = _integers(sampled, logits)
        tokens[rows] = _sample(logits[rows], [states[row] for row in sampled])
    columns = [tokens, logprobs.gather(1, tokens)]
    if top_n:
        columns += reversed(logprobs.topk(top_n))
    return torch.cat([column.double() for column in columns], dim=1)


def _upload(host: Tensor, like: Tensor) -> Tensor:
    """From memory that is not pinned, a copy may wait for the forward pass to end."""
    return host.pin_memory().to(like.device, non_blocking=True) if like.is_cuda else host.to(like.device)


def _integers(values: Iterable[int], like: Tensor) -> Tensor:
    return _upload(torch.frombuffer(array("q", values), dtype=torch.long), like)


def _floats(values: Iterable[float], like: Tensor) -> Tensor:
    return _upload(torch.frombuffer(array("d", values), dtype=torch.float64).float(), like)


def _indices(ids: Sequence[Collection[int]], like: Tensor) -> tuple[Tensor, Tensor]:
    """The row and the column of each row's ids."""
    rows, columns = array("q"), array("q")
    for row, own in enumerate(ids):
        rows += array("q", [row]) * len(own)
        columns.extend(own)
    return _integers(rows, like), _integers(columns, like)


def _adjust(logits: Tensor, states: list[SamplerState]) -> None:
    params = [state.parameters for state in states]
    if any(biases := [{entry.token_id: entry.bias for entry in one.logit_bias} for one in params]):
        logits[_indices(biases, logits)] += _floats((bias for own in biases for bias in own.values()), logits)
    if any(seen := [state.seen for state in states]):
        indices = _indices(seen, logits)
        scores, penalty = logits[indices], _floats((one.repetition_penalty for one in params), logits)[indices[0]]
        logits[indices] = torch.where(scores < 0, scores * penalty, scores / penalty).nan_to_num()
    if any(generated := [state.generated for state in states]):
        indices = _indices(generated, logits)
        counts = _floats((count for own in generated for count in own.values()), logits)
        frequency = _floats((one.frequency_penalty for one in params), logits)[indices[0]]
        logits[indices] -= counts * frequency + _floats((one.presence_penalty for one in params), logits)[indices[0]]
    if any(banned := [state.banned for state in states]):
        logits[_indices(banned, logits)] = logits.new_full((), -math.inf)
    if guided := {row: state.allowed for row, state in enumerate(states) if state.allowed}:
        rows, bits = _integers(guided, logits), torch.frombuffer(bytearray().join(guided.values()), dtype=torch.uint8)
        logits[rows] = apply_bitmask(logits[rows], _upload(bits, logits).view(len(guided), -1))


def _sample(logits: Tensor, states: list[SamplerState]) -> Tensor:
    params, vocabulary = [state.parameters for state in states], logits.shape[1]

    def column(values: Iterable[float]) -> Tensor:
        return _floats(values, logits)[:, None]

    def mass(wanted: float) -> float:
        """Rounding can carry a running sum past 1, which must not cut a row that asked for no cut."""
        return wanted if wanted < 1 else math.inf

    temperature = column(max(one.temperature, torch.finfo(logits.dtype).tiny) for one in params)
    scores = (logits - logits.amax(1, keepdim=True)) / temperature
    ranks = torch.arange(vocabulary, device=logits.device)
    top_k = [one.top_k if 0 < one.top_k < vocabulary else vocabulary for one in params]
    if min(top_k) < vocabulary or any(one.top_p < 1 for one in params):
        ranked, order = scores.sort(descending=True, stable=True)
        cut = ranks >= _integers(top_k, logits)[:, None]
        probabilities = ranked.masked_fill_(cut, -math.inf).softmax(1)
        cut |= ranks > _count_below(probabilities, column(mass(one.top_p) for one in params))
        scores.scatter_(1, order, ranked.masked_fill_(cut, -math.inf))
    if any(one.min_p > 0 for one in params):
        floor = column(math.log(one.min_p) if one.min_p > 0 else -math.inf for one in params)
        scores.masked_fill_(scores < floor, -math.inf)
    if any(one.typical_p < 1 for one in params):
        logprobs = scores.log_softmax(1)
        probabilities = logprobs.exp()
        order = (logprobs - (logprobs * probabilities).nansum(1, keepdim=True)).abs().argsort(stable=True)
        cut = ranks > _count_below(probabilities.gather(1, order), column(mass(one.typical_p) for one in params))
        scores.scatter_(1, order, scores.gather(1, order).masked_fill_(cut, -math.inf))
    keys = _integers((key for state in states for key in noise_keys(state.parameters.seed, state.position)), logits)
    return (scores + keyed_noise(keys[0::2, None], keys[1::2, None], ranks)).argmax(1, keepdim=True)


def _count_below(probabilities: Tensor, mass: Tensor) -> Tensor:
    # On a CPU, torch keeps a float32 running sum in float64; on a GPU it has to be told to.
    return (probabilities.cumsum(1, dtype=torch.float64).float() < mass).sum(1, keepdim=True)
