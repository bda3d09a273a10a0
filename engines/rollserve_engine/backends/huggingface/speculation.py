"""Sets up speculation for a loaded model."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING

from ...generation.backend import LoadError, Report
from ...generation.speculation.draft_model import DraftModel
from ...generation.speculation.speculator import Drafter, PromptLookup
from ...protocol.base import Message
from ...protocol.config import EngineConfig
from ...protocol.control import LoadProgress
from ...runners.base import PagedRunner, Runner
from ...runners.tensor_parallel import TensorParallelGroup

if TYPE_CHECKING:
    from .backend import HuggingFaceBackend

log = logging.getLogger(__name__)

DEFAULT_LENGTH = 7
DRAFTED_SEQUENCES = 2  # Beside more, a draft model costs more than it gains.
CALL_COST = 0.03  # beside reading its weights, as a share of the main model's step


def draft_length(request: EngineConfig, runner: Runner) -> int:
    if not isinstance(runner, PagedRunner):
        if request.speculative_length or request.draft_path:
            log.warning("Speculation is off: the fallback runner cannot take a wrong guess out of its cache")
        return 0
    if request.speculative_length is not None:
        return request.speculative_length
    return DEFAULT_LENGTH if request.device == "cpu" or request.draft_path else 0


def load_drafters(request: EngineConfig, main: "HuggingFaceBackend", report: Report) -> list[Drafter]:
    if request.draft_path is None or request.rank:
        return [PromptLookup()]
    from .backend import HuggingFaceBackend  # It imports this module.

    def report_draft(message: Message) -> None:
        report(
            replace(message, phase=f"draft model: {message.phase}") if isinstance(message, LoadProgress) else message
        )

    capacity = main.capacity
    own = replace(request, model_path=request.draft_path, adapter_path=None, draft_path=None, speculative_length=0)
    own = replace(own, ranks=1, split_over=[], runner="auto", max_length=capacity.max_length, cache_tokens=None)
    try:
        draft = HuggingFaceBackend(
            replace(own, max_batch_size=DRAFTED_SEQUENCES, lora=False), report_draft, TensorParallelGroup()
        )
        if not isinstance(draft.runner, PagedRunner):
            raise LoadError("it needs the fallback runner, which cannot take a wrong guess out of its cache")
        if draft.tokenizer.original.get_vocab() != main.tokenizer.original.get_vocab():
            raise LoadError("its tokenizer is not the main model's")
    except LoadError as error:
        raise LoadError(f"option.speculative_draft_model: {error}") from error
    cost = draft.parameters / main.parameters + CALL_COST
    log.info("The draft model is %s; one of its tokens costs about %.2f steps", draft.description, cost)
    return [PromptLookup(), DraftModel(draft, cost, capacity.vocabulary_size)]
