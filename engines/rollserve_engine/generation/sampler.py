"""Samples one request's next token.

Sampling adds Gumbel noise to the scores and takes the argmax. The noise is a hash of (seed, position, token id), so
there is no generator whose state a neighbour, a preemption or a restart could disturb.
"""

import hashlib
import math
import struct
from array import array
from collections import Counter, deque
from collections.abc import Collection, Mapping, Sequence
from copy import copy
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.interface import SampleKernel, SampleRequest
from ..protocol.sampling_params import SamplingParams
from .bad_sequences import BadSequences
from .guide import GrammarError, Guide

LOW_32_BITS = (1 << 32) - 1
FIRST_TOP_P_SIZE = 64  # the tokens that top-p sorts at first
LOWEST_LOGPROB = -9999.0  # JSON has no -inf


def _scramble(x: Tensor) -> Tensor:
    """A bijection of 32-bit values. The multiplier is small enough that an int64 cannot overflow."""
    for _ in range(2):
        x = ((x ^ (x >> 16)) * 0x45D9F3B) & LOW_32_BITS
    return x ^ (x >> 16)


def noise_keys(seed: int, position: int) -> tuple[int, int]:
    first, second = struct.unpack("<II", hashlib.blake2b(f"{seed} {position}".encode(), digest_size=8).digest())
    return first, second


def gumbel_noise(seed: int, position: int, token_ids: Tensor) -> Tensor:
    return keyed_noise(*noise_keys(seed, position), token_ids)


def keyed_noise(first: int | Tensor, second: int | Tensor, token_ids: Tensor) -> Tensor:
    uniform = (_scramble(_scramble(token_ids ^ first) ^ second).double() + 0.5) / (1 << 32)
    return uniform.log_().neg_().log_().neg_()


def _nucleus(scores: Tensor, top_p: float) -> Tensor:
    """Indices of the fewest tokens whose probabilities reach `top_p`, without sorting a whole vocabulary for them."""
    probabilities, size = scores.softmax(0), FIRST_TOP_P_SIZE
    while True:
        top = probabilities.topk(min(size, len(scores)))
        mass = top.values.cumsum(0)
        if mass[-1] >= top_p or size >= len(scores):
            return top.indices[: int((mass < top_p).sum()) + 1]
        size *= 16


def _typical(scores: Tensor, typical_p: float) -> Tensor:
    logprobs = scores.log_softmax(0)
    probabilities = logprobs.exp()
    order = (logprobs - (logprobs * probabilities).nansum()).abs().argsort(stable=True)
    return order[: int((probabilities[order].cumsum(0) < typical_p).sum()) + 1]


def candidates(logits: Tensor, parameters: SamplingParams) -> tuple[Tensor, Tensor]:
    """The ids that may be sampled and their scores, filtered in the order that transformers uses."""
    # Shifted first, so that the smallest temperature gives 0 and -inf, never NaN.
    scores = (logits - logits.max()) / max(parameters.temperature, torch.finfo(logits.dtype).tiny)
    ids = torch.arange(len(scores), device=scores.device)
    if 0 < parameters.top_k < len(scores):
        scores, ids = scores.topk(parameters.top_k)
    if parameters.top_p < 1:
        kept = _nucleus(scores, parameters.top_p)
        scores, ids = scores[kept], ids[kept]
    if parameters.min_p > 0:
        kept = scores >= math.log(parameters.min_p)
        scores, ids = scores[kept], ids[kept]
    if parameters.typical_p < 1:
        kept = _typical(scores, parameters.typical_p)
        scores, ids = scores[kept], ids[kept]
    return ids, scores


def apply_bitmask(logits: Tensor, allowed: Tensor) -> Tensor:
    """`allowed` has a bit for each token. One that is allowed can be sampled however it was scored or banned."""
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=logits.device)
    forbidden = (allowed[..., None] & bits).flatten(-2)[..., : logits.shape[-1]] == 0
    return logits.clamp_(min=torch.finfo(logits.dtype).min).masked_fill_(forbidden, -math.inf)


class InvalidLogits(Exception):
    pass


def log_probabilities(logits: Tensor) -> Tensor:
    """Of one row, or of several."""
    logprobs = logits.float().log_softmax(-1)
    if logprobs[..., 0].isnan().any():
        raise InvalidLogits("the model produced NaN or infinite logits; option.dtype=fp32 may help")
    return logprobs.clamp_(min=LOWEST_LOGPROB)


class Choice(NamedTuple):
    """A token, with log-probabilities that are the model's own: from before any penalty or filter."""

    token_id: int
    logprob: float
    alternatives: Sequence[tuple[int, float]] = ()  # the likeliest tokens

    @classmethod
    def of(cls, token_id: int, logprobs: Tensor, alternatives: int | None) -> "Choice":
        top = logprobs.topk(min(alternatives, len(logprobs))).indices.tolist() if alternatives else []
        return cls(token_id, float(logprobs[token_id]), [(id, float(logprobs[id])) for id in top])


class SamplerState(NamedTuple):
    """All that the next token depends on, apart from the logits."""

    parameters: SamplingParams
    position: int
    seen: Collection[int]  # what the repetition penalty applies to
    generated: Mapping[int, int]  # counts, for the presence and frequency penalties
    banned: Collection[int]
    allowed: bytearray | None = None  # the bitmask of the grammar and `bad_sequences`


class SeenNGrams:
    """For `no_repeat_ngram_size`: which tokens would complete an n-gram that the text already has."""

    def __init__(self, size: int, token_ids: Sequence[int]) -> None:
        self._prefix: deque[int] = deque(maxlen=size - 1)
        self._followers: dict[tuple[int, ...], set[int]] = {}
        for token_id in token_ids:
            self.add(token_id)

    def add(self, token_id: int) -> None:
        self._followers.setdefault(tuple(self._prefix), set()).add(token_id)
        self._prefix.append(token_id)

    @property
    def banned(self) -> Collection[int]:
        return self._followers.get(tuple(self._prefix), ())


class Sampler:
    """`choose` gives a token and changes nothing; `accept` moves on by one. `ending_ids` wait for `min_tokens`."""

    def __init__(
        self,
        parameters: SamplingParams,
        prompt_ids: list[int],
        ending_ids: Collection[int],
        kernel: SampleKernel | None = None,
        bad_sequences: BadSequences | None = None,
    ) -> None:
        self._kernel = kernel if parameters.temperature and parameters.typical_p >= 1 else None
        self._parameters = parameters
        self._ending_ids = list(ending_ids)
        self._prompt_length = self._position = len(prompt_ids)
        self._seen = set(prompt_ids) if parameters.repetition_penalty != 1 else set()
        self._seen_in_order = array("q", self._seen)
        self._generated: Counter[int] = Counter()
        self._needs_counts = bool(parameters.presence_penalty or parameters.frequency_penalty)
        size = parameters.no_repeat_ngram_size
        self._ngrams = SeenNGrams(size, prompt_ids) if size else None
        self._bad_sequences = bad_sequences
        self._needs_torch = bool(self._needs_counts or parameters.logit_bias or size or bad_sequences)
        self._adjusts = bool(self._seen or self._needs_torch)
        self._guide: Guide | None = None

    def follow(self, guide: Guide, eos_ids: Collection[int]) -> None:
        """Choose only what the guide allows, from the next token on."""
        self._guide, self._eos_ids = guide, eos_ids
        self._adjusts = self._needs_torch = True

    @property
    def _below_min_tokens(self) -> bool:
        return self._position - self._prompt_length < self._parameters.min_tokens

    @property
    def _banned(self) -> list[int]:
        return [*(self._ending_ids if self._below_min_tokens else ()), *(self._ngrams.banned if self._ngrams else ())]

    @property
    def takes_the_best(self) -> bool:
        """Whether the next token is the argmax of the logits as they are."""
        return not (self._parameters.temperature or self._adjusts or self._below_min_tokens)

    @property
    def kernel_suffices(self) -> bool:
        """The kernel applies the repetition penalty itself. Any other change to the logits needs torch first."""
        return bool(self._kernel) and not (self._needs_torch or self._below_min_tokens)

    @property
    def state(self) -> SamplerState | None:
        """For the batch sampler. None if the grammar has failed, which `choose` raises."""
        try:
            allowed = self._allowed()
        except GrammarError:
            return None
        return SamplerState(self._parameters, self._position, self._seen, self._generated, self._banned, allowed)

    def _allowed(self) -> bytearray | None:
        by_grammar = self._allowed_by(self._guide) if self._guide else None
        if not self._bad_sequences:
            return by_grammar
        allowed = self._bad_sequences.allowed & (int.from_bytes(by_grammar, "little") if by_grammar else -1)
        if not allowed:
            constraint = self._parameters.constraint
            source = f"`{constraint.source}`" if constraint else "the model"
            raise GrammarError(f"`bad_sequences` forbids every token that {source} allows next")
        return bytearray(allowed.to_bytes(self._bad_sequences.mask_bytes, "little"))

    def _allowed_by(self, guide: Guide) -> bytearray:
        """Once the grammar can go no further the text ends, whatever `ignore_eos` and `min_tokens` ask."""
        mask = guide.mask.checked()
        allowed = bytearray(mask.bits)
        if mask.may_end:
            ignores_eos = self._parameters.ignore_eos and mask.bits.count(0) < len(mask.bits)
            for token_id in [*self._parameters.stop_token_ids, *(() if ignores_eos else self._eos_ids)]:
                allowed[token_id // 8] |= 1 << token_id % 8
        return allowed

    def choose(self, logits: Tensor) -> int:
        if self._kernel:
            return self._kernel([self.kernel_request(logits)])[0][0]
        logits = self._adjust(logits.to(torch.float32, copy=True))
        if not self._parameters.temperature:
            return int(logits.argmax())
        ids, scores = candidates(logits, self._parameters)
        return int(ids[(scores + gumbel_noise(self._parameters.seed, self._position, ids)).argmax()])

    def kernel_request(self, logits: Tensor) -> SampleRequest:
        parameters, seen = self._parameters, self._seen_in_order
        if not self.kernel_suffices:
            logits, seen = self._adjust(logits.to(torch.float32, copy=True)), array("q")
        keys = noise_keys(parameters.seed, self._position)
        filters = parameters.temperature, parameters.top_k, parameters.top_p, parameters.min_p
        return SampleRequest(logits.float().contiguous(), seen, keys, parameters.repetition_penalty, *filters)

    def fork(self) -> "Sampler":
        """A copy that a draft model can run ahead on its own logits. It ignores the grammar and banned sequences."""
        forked = copy(self)
        forked._kernel, forked._seen, forked._generated = None, set(self._seen), Counter(self._generated)
        forked._seen_in_order, forked._guide, forked._ngrams, forked._bad_sequences = array("q"), None, None, None
        return forked

    def accept(self, token_id: int) -> None:
        self._position += 1
        if self._seen and token_id not in self._seen:
            self._seen.add(token_id)
            self._seen_in_order.append(token_id)
        if self._ngrams:
            self._ngrams.add(token_id)
        if self._bad_sequences:
            self._bad_sequences.add(token_id)
        if self._needs_counts:
            self._generated[token_id] += 1
        if self._guide and token_id not in self._ending_ids:
            self._guide.accept(token_id)

    def _adjust(self, logits: Tensor) -> Tensor:
        parameters = self._parameters
        if parameters.logit_bias:
            ids = logits.new_tensor([entry.token_id for entry in parameters.logit_bias], dtype=torch.long)
            logits[ids] += logits.new_tensor([entry.bias for entry in parameters.logit_bias])
        if self._seen:
            ids = logits.new_tensor(list(self._seen), dtype=torch.long)
            seen, penalty = logits[ids], parameters.repetition_penalty
            logits[ids] = torch.where(seen < 0, seen * penalty, seen / penalty).nan_to_num()
        if self._generated:
            ids = logits.new_tensor(list(self._generated), dtype=torch.long)
            counts = logits.new_tensor(list(self._generated.values()))
            logits[ids] -= counts * parameters.frequency_penalty + parameters.presence_penalty
        if banned := self._banned:
            logits[banned] = -math.inf
        if allowed := self._allowed():
            return apply_bitmask(logits, torch.frombuffer(allowed, dtype=torch.uint8).to(logits.device))
        return logits
