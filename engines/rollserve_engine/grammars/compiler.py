"""Compiles and keeps a model's grammars. It runs on side threads, and loads nothing until a request needs it."""

import threading
from collections import OrderedDict
from typing import TYPE_CHECKING

from ..generation.backend import Backend
from ..generation.guide import GrammarError, Guide
from ..generation.tokenizer import Tokenizer
from ..protocol.generate import Generate
from ..protocol.sampling_params import Constraint, SamplingParams
from ..schemas.conventions import END_THINK, THINK

if TYPE_CHECKING:
    from .matcher import LlguidanceMatcher
    from .trial import Trials
    from .vocabulary import Vocabulary

MAX_KEPT = 32
TAIL = 16  # tokens of a prompt's end, in which a template opens or closes the thinking


def _ending(prompt_ids: list[int], tokenizer: Tokenizer) -> str:
    return tokenizer.decode(prompt_ids[-TAIL:]).rstrip()


def opens_thinking(prompt_ids: list[int], tokenizer: Tokenizer) -> bool:
    return _ending(prompt_ids, tokenizer).endswith(THINK)


class Compiler:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._lock = threading.Lock()
        self._tools: tuple[Vocabulary, Trials] | None = None
        self._kept: OrderedDict[str, LlguidanceMatcher] = OrderedDict()  # the longest unused first

    def check(self, parameters: SamplingParams, prompt_ids: list[int]) -> None:
        self._compile(parameters, prompt_ids, trusted=False)

    def guide(self, request: Generate) -> Guide:
        """For a request that has passed `check`, though perhaps on another worker."""
        return Guide(self._compile(request.parameters, request.prompt_ids, trusted=True), request.replay)

    def _load(self, constraint: Constraint) -> "tuple[Vocabulary, Trials]":
        try:
            from .trial import Trials
            from .vocabulary import Vocabulary
        except ImportError as error:
            raise GrammarError(f"`{constraint.source}` needs llguidance in the model's environment: {error}") from None
        with self._lock:
            self._tools = self._tools or (Vocabulary(self._backend), Trials())
            return self._tools

    def _compile(self, parameters: SamplingParams, prompt_ids: list[int], *, trusted: bool) -> "LlguidanceMatcher":
        constraint = parameters.constraint
        assert constraint
        vocabulary, trials = self._load(constraint)
        from .lark import Thinking, write_grammar
        from .matcher import LlguidanceMatcher

        thinking = Thinking.NONE
        if parameters.thinks and not (ending := _ending(prompt_ids, self._backend.tokenizer)).endswith(END_THINK):
            thinking = Thinking.OPEN if ending.endswith(THINK) else Thinking.POSSIBLE
        grammar = write_grammar(constraint, thinking, vocabulary)
        with self._lock:
            matcher = self._kept.get(grammar)
        if matcher is None:
            if not trusted and (why := trials.objection(constraint, write_grammar(constraint, Thinking.NONE, None))):
                raise GrammarError(f"`{constraint.source}` cannot be enforced: {why}")
            matcher = LlguidanceMatcher.compile(grammar, vocabulary, constraint.source)
        with self._lock:
            self._kept[grammar] = matcher
            self._kept.move_to_end(grammar)
            if len(self._kept) > MAX_KEPT:
                self._kept.popitem(last=False)
            return matcher.copy(constraint.source)
