"""Compiles and caches a model's grammars. It runs on side threads, and loads nothing until a request needs it."""

import threading
from collections import OrderedDict
from typing import TYPE_CHECKING

from ..generation.backend import Backend
from ..generation.guide import GrammarError, Guide
from ..generation.tokenizer import Tokenizer
from ..protocol.generate import Generate
from ..protocol.sampling_params import Constraint, SamplingParams
from ..schemas.chat.formats import Thinking, reasoning_format

if TYPE_CHECKING:
    from .dry_run import DryRunner
    from .matcher import LlguidanceMatcher, Vocabulary

MAX_CACHED = 32
TAIL = 16  # tokens of a prompt's end, in which a template opens or closes the thinking


def _thinking(parameters: SamplingParams, prompt_ids: list[int], tokenizer: Tokenizer) -> Thinking:
    style = reasoning_format(parameters)
    return style.state_after(tokenizer.decode(prompt_ids[-TAIL:])) if style else Thinking.CLOSED


def opens_thinking(parameters: SamplingParams, prompt_ids: list[int], tokenizer: Tokenizer) -> bool:
    return _thinking(parameters, prompt_ids, tokenizer) is Thinking.OPEN


class GrammarCompiler:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._lock = threading.Lock()
        self._loaded: tuple[Vocabulary, DryRunner] | None = None
        self._cache: OrderedDict[str, LlguidanceMatcher] = OrderedDict()  # the least recently used first

    def check(self, parameters: SamplingParams, prompt_ids: list[int]) -> None:
        self._compile(parameters, prompt_ids, trusted=False)

    def guide(self, request: Generate) -> Guide:
        """For a request that has passed `check`, though perhaps on another worker."""
        return Guide(self._compile(request.parameters, request.prompt_ids, trusted=True), request.replay)

    def _load(self, constraint: Constraint) -> "tuple[Vocabulary, DryRunner]":
        try:
            from .dry_run import DryRunner
            from .matcher import Vocabulary
        except ImportError as error:
            raise GrammarError(f"`{constraint.source}` needs llguidance in the model's environment: {error}") from None
        with self._lock:
            self._loaded = self._loaded or (Vocabulary(self._backend), DryRunner())
            return self._loaded

    def _compile(self, parameters: SamplingParams, prompt_ids: list[int], *, trusted: bool) -> "LlguidanceMatcher":
        constraint = parameters.constraint
        assert constraint
        vocabulary, dry_runner = self._load(constraint)
        from .lark import write_grammar
        from .matcher import LlguidanceMatcher

        style = reasoning_format(parameters)
        thinking = _thinking(parameters, prompt_ids, self._backend.tokenizer)
        grammar = write_grammar(constraint, style, thinking, vocabulary)
        with self._lock:
            matcher = self._cache.get(grammar)
        if matcher is None:
            if not trusted:
                plain = write_grammar(constraint, style, thinking, None)
                if reason := dry_runner.unsupported_reason(constraint, plain):
                    raise GrammarError(f"`{constraint.source}` cannot be enforced: {reason}")
            matcher = LlguidanceMatcher.compile(grammar, vocabulary, constraint.source)
        with self._lock:
            self._cache[grammar] = matcher
            self._cache.move_to_end(grammar)
            if len(self._cache) > MAX_CACHED:
                self._cache.popitem(last=False)
            return matcher.copy(constraint.source)
