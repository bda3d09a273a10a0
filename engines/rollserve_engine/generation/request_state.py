"""One request inside the worker: from its logits to its events."""

import math

from torch import Tensor

from ..protocol.base import Message
from ..protocol.generate import FinishReason, Generate, GeneratedToken, PromptScored, ScoredToken
from .backend import Backend, Result
from .batch_sampler import Choice
from .detokenizer import Detokenizer, StopStrings
from .guide import Guide
from .sampler import Draw, Sampler
from .sequence import Sequence

LOWEST_LOGPROB = -9999.0  # JSON has no -inf


class GenerationError(Exception):
    pass


class RequestState:
    def __init__(self, request: Generate, backend: Backend, guide: Guide | None = None) -> None:
        """`guide` has seen the tokens to replay already."""
        self.parameters = parameters = request.parameters
        self.sequence = Sequence(request.id, list(request.prompt_ids))
        self.sequence.needs_all_logits = parameters.score_prompt and not request.replay
        self.sequence.adapter = parameters.adapter.id if parameters.adapter else 0
        self.finished = False
        self.prompt_length = len(request.prompt_ids)
        capacity = backend.capacity
        # An encoder-decoder's output is a text of its own, which follows nothing but the decoder's start token.
        room = capacity.max_length - (0 if capacity.encodes_prompt else self.prompt_length)
        context = request.prompt_ids if capacity.decoder_start_id is None else [capacity.decoder_start_id]
        self.max_length = self.prompt_length + min(parameters.max_new_tokens, room)
        self._special_ids = backend.tokenizer.special_ids
        self._eos_ids = frozenset() if parameters.ignore_eos and not guide else backend.eos_token_ids
        self.sampler = Sampler(parameters, context, {*self._eos_ids, *parameters.stop_token_ids}, backend.draw_tokens)
        self._text = Detokenizer(
            backend.tokenizer,
            [] if capacity.encodes_prompt else context,
            parameters.skip_special_tokens,
            parameters.markers,
        )
        self._stops = StopStrings(parameters.stop, parameters.include_stop)
        self._prompt_text = Detokenizer(backend.tokenizer, [], skip_special_tokens=False)
        self._scored_prompt: list[ScoredToken] = []
        # Through the ordinary path, so that penalties and held-back text are as the earlier worker had them.
        self.replayed = [self._emit(token_id, 0.0) for token_id in request.replay]
        if guide:
            self.sampler.follow(guide, self._eos_ids)

    @property
    def due_draw(self) -> Draw | None:
        """How to choose a token from the chunk in flight, unless more of the prompt is to come."""
        return self.sampler.next_draw if self.sequence.in_flight == self.sequence.pending else None

    def leaves_to_kernel(self, best_logprob: float) -> bool:
        """Whether a token is due, and a kernel can draw it together with the batch's others."""
        sequence = self.sequence
        return (
            self.sampler.is_all_in_kernel
            and sequence.in_flight == sequence.pending
            and not sequence.needs_all_logits
            and self.parameters.alternatives is None
            and not math.isnan(best_logprob)
        )

    def advance(self, result: Result, choice: Choice | None = None) -> list[Message]:
        """The events that a computed chunk gives rise to. `choice` answers `due_draw`."""
        events: list[Message] = []
        if result.logits is None:
            return events
        if self.sequence.needs_all_logits:
            self._score_prompt(result.logits)
        if self.sequence.pending:
            return events
        if self.sequence.needs_all_logits:
            self.sequence.needs_all_logits = False
            events.append(PromptScored(self.sequence.id, self._scored_prompt))
        return [*events, self._take(choice) if choice else self._next_token(result.logits, result.best)]

    def _score_prompt(self, logits: Tensor) -> None:
        tokens, scored = self.sequence.tokens, self._scored_prompt
        first_row = self.sequence.computed - len(logits)
        # After a preemption the prompt is computed again, and what is already scored is passed over.
        for position in range(len(scored), min(self.sequence.computed + 1, self.prompt_length)):
            logprobs = _log_probabilities(logits[position - 1 - first_row]) if position else None
            entry = self._describe(tokens[position], logprobs, self._prompt_text)
            entry.text = self._prompt_text.push(tokens[position])
            scored.append(entry)

    def _describe(self, token_id: int, logprobs: Tensor | None, text: Detokenizer) -> ScoredToken:
        def describe(id: int) -> ScoredToken:
            logprob = None if logprobs is None else float(logprobs[id])
            return ScoredToken(id, text.spell(id), logprob, id in self._special_ids)

        entry = describe(token_id)
        if logprobs is not None and self.parameters.alternatives:
            likeliest = logprobs.topk(min(self.parameters.alternatives, len(logprobs)))
            entry.alternatives = [describe(id) for id in likeliest.indices.tolist()]
        return entry

    def _next_token(self, logits: Tensor, best: tuple[int, float] | None) -> GeneratedToken:
        reports_rivals = self.parameters.alternatives is not None
        if best and not reports_rivals and not math.isnan(best[1]):
            if self.sampler.takes_the_best:
                return self._emit(*best)
            token_id = self.sampler.choose(row := logits[-1])
            return self._emit(token_id, max(best[1] + float(row[token_id]) - float(row[best[0]]), LOWEST_LOGPROB))
        logprobs = _log_probabilities(logits[-1])
        token_id = self.sampler.choose(logits[-1])
        scored = self._describe(token_id, logprobs, self._text) if reports_rivals else None
        return self._emit(token_id, float(logprobs[token_id]), scored)

    def _take(self, choice: Choice) -> GeneratedToken:
        def describe(id: int, logprob: float) -> ScoredToken:
            return ScoredToken(id, self._text.spell(id), max(logprob, LOWEST_LOGPROB), id in self._special_ids)

        scored = None
        if self.parameters.alternatives is not None:
            scored = describe(choice.token_id, choice.logprob)
            if choice.alternatives:
                scored.alternatives = [describe(*rival) for rival in choice.alternatives]
        return self._emit(choice.token_id, max(choice.logprob, LOWEST_LOGPROB), scored)

    def _emit(self, token_id: int, logprob: float, scored: ScoredToken | None = None) -> GeneratedToken:
        self.sequence.tokens.append(token_id)
        self.sampler.accept(token_id)
        length = len(self.sequence.tokens)
        reason: FinishReason | None = None
        if token_id in self._eos_ids:
            reason, marker_shown = "eos_token", not self.parameters.skip_special_tokens
        elif token_id in self.parameters.stop_token_ids:
            reason, marker_shown = "stop_sequence", self.parameters.include_stop
        piece = self._text.push(token_id) if reason is None or marker_shown else ""
        if reason is None and length >= self.max_length:
            reason = "length"
        if reason:
            piece += self._text.flush()
        text = self._stops.push(piece, may_stop=length - self.prompt_length > self.parameters.min_tokens)
        if self._stops.matched:
            reason = "stop_sequence"
        if reason:
            text += self._stops.flush()
            self.finished = True
        return GeneratedToken(self.sequence.id, token_id, text, logprob, token_id in self._special_ids, reason, scored)


def _log_probabilities(logits: Tensor) -> Tensor:
    logprobs = logits.float().log_softmax(0)
    if logprobs[0].isnan():
        raise GenerationError("the model produced NaN or infinite logits; option.dtype=fp32 may help")
    return logprobs.clamp_(min=LOWEST_LOGPROB)
