"""One request inside the worker: from its chosen tokens to its events."""

import logging

from ..protocol.base import Message
from ..protocol.generate import Advanced, Failed, FinishReason, Generate, GeneratedToken, PromptScored, ScoredToken
from .backend import Backend, Result
from .bad_sequences import BadSequences
from .detokenizer import Detokenizer
from .guide import GrammarError, Guide
from .logprobs import PromptScorer, describe_choice
from .sampler import LOWEST_LOGPROB, Choice, InvalidLogits, Sampler
from .sequence import Sequence, SequenceImage
from .stop_strings import StopStrings

log = logging.getLogger(__name__)


class RequestState:
    def __init__(self, request: Generate, backend: Backend, guide: Guide | None = None) -> None:
        """`guide` must already have consumed `request.replay`."""
        self.parameters = parameters = backend.generation_defaults.apply(request.parameters)
        self._min_before_stop = request.parameters.min_tokens  # A model's own minimum holds back no stop string.
        self.sequence = Sequence(request.id, list(request.prompt_ids), cache_salt=parameters.cache_salt)
        self.sequence.client, self.sequence.priority = request.client, request.priority
        self.sequence.needs_all_logits = parameters.score_prompt and not request.replay
        self.sequence.adapter = parameters.adapter.id if parameters.adapter else 0
        self.sequence.cached_tokens = request.replay_cached_tokens if request.replay else None
        bidirectional = bool(backend.capacity.bidirectional_tokens)
        self.sequence.images = [SequenceImage(image, bidirectional) for image in request.images]
        self.guide, self._backend = guide, backend
        self.finished = False
        self.prompt_length = len(request.prompt_ids)
        capacity = backend.capacity
        # An encoder-decoder's output is a text of its own, which follows nothing but the decoder's start token.
        room = capacity.max_length - (0 if capacity.encodes_prompt else self.prompt_length)
        context = request.prompt_ids if capacity.decoder_start_id is None else [capacity.decoder_start_id]
        self.max_length = self.prompt_length + min(parameters.max_new_tokens, room)
        self._special_ids = backend.tokenizer.special_ids
        self._eos_ids = frozenset() if parameters.ignore_eos and not guide else backend.eos_token_ids
        ending_ids = {*self._eos_ids, *parameters.stop_token_ids}
        bad = (
            BadSequences(parameters, backend.tokenizer, capacity.vocabulary_size) if parameters.bad_sequences else None
        )
        self.sampler = Sampler(parameters, context, ending_ids, backend.draw_tokens, bad)
        preceding = [] if capacity.encodes_prompt else context
        self._text = Detokenizer(backend.tokenizer, preceding, parameters.skip_special_tokens, parameters.markers)
        self._stops = StopStrings(parameters.stop, parameters.include_stop)
        self._scorer = PromptScorer(request.prompt_ids, backend.tokenizer, parameters.alternatives)
        # Replayed like new tokens, so that penalties and held-back text are as the earlier worker had them.
        self.replayed = [self._append(token_id, 0.0) for token_id in request.replay]
        if guide:
            self.sampler.follow(guide, self._eos_ids)

    def advance(self, result: Result, choice: Choice | Exception | None) -> list[Message]:
        """The events that a computed chunk gives rise to. An error ends this request, and no other."""
        if result.error is not None:
            return self._fail(result.error, passing=bool(result.error and self._backend.trouble))
        try:
            events = self._score_prompt(result) if self.sequence.needs_all_logits else []
            if isinstance(choice, Exception):
                raise choice
            if not choice:
                return [*events, Advanced(result.id)]
            if not self.parameters.max_new_tokens:
                self.finished = True
                cached = self.sequence.cached_tokens or 0
                return [*events, PromptScored(result.id, [], self._scorer.scored, last=True, cached_tokens=cached)]
            scored = None
            if self.parameters.alternatives is not None:
                scored = describe_choice(choice, self._backend.tokenizer, self._text)
            events.append(self._append(choice.token_id, choice.logprob, scored))
            return events
        except (GrammarError, InvalidLogits) as error:
            return self._fail(str(error), bad_request=isinstance(error, GrammarError))
        except Exception as error:
            log.exception("Generation failed")
            return self._fail(f"{type(error).__name__}: {error}")

    def _fail(self, message: str, *, bad_request: bool = False, passing: bool = False) -> list[Message]:
        self.finished = True
        return [Failed(self.sequence.id, message, bad_request, passing)]

    def _score_prompt(self, result: Result) -> list[Message]:
        """An event for each chunk: one for a whole long prompt would stall both ends of the socket."""
        if result.logits is None:
            return []
        start, tokens = self._scorer.scored, self._scorer.score(result.logits, self.sequence.computed)
        self.sequence.needs_all_logits = bool(self.sequence.pending)
        return [PromptScored(result.id, tokens, start)] if tokens else []

    def _append(self, token_id: int, logprob: float, scored: ScoredToken | None = None) -> GeneratedToken:
        self.sequence.tokens.append(token_id)
        self.sampler.accept(token_id)
        length = len(self.sequence.tokens)
        reason: FinishReason | None = None
        if token_id in self._eos_ids:
            reason, show_token = "eos_token", not self.parameters.skip_special_tokens
        elif token_id in self.parameters.stop_token_ids:
            reason, show_token = "stop_sequence", self.parameters.include_stop
        shown = reason is None or show_token
        piece = self._text.push(token_id) if shown else ""
        skipped = "" if piece else self._text.skipped_text(token_id)
        if reason is None and length >= self.max_length:
            reason = "length"
        if reason:
            piece += self._text.flush()
        if scored and not self._backend.tokenizer.token_bytes.known:
            scored.data = piece.encode()
        elif scored and (skipped or not shown):
            scored.data = b""
        may_stop = length - self.prompt_length > self._min_before_stop
        text = self._stops.push(piece, may_stop=may_stop, skipped=skipped)
        if self._stops.matched and not (skipped and reason == "eos_token"):
            reason = "stop_sequence"
        if reason:
            text += self._stops.flush()
            self.finished = True
        logprob = LOWEST_LOGPROB if logprob < LOWEST_LOGPROB else logprob
        token = GeneratedToken(self.sequence.id, token_id, text, logprob, token_id in self._special_ids, reason, scored)
        if length == self.prompt_length + 1:
            token.cached_tokens = self.sequence.cached_tokens or 0
        if reason == "stop_sequence":
            token.stop = self._stops.matched
        return token
