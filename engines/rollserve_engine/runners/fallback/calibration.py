"""Finds out what a model's own cache can do, by comparing the fallback runner with transformers' forward."""

import logging

import torch

from ...generation.backend import LoadError, Report
from ...generation.sequence import Chunk
from ...protocol.control import LoadProgress
from ..probe import ENCODED_LENGTHS, Probe, deviation
from .runner import Continuation, FallbackRunner

log = logging.getLogger(__name__)

# Which of the probe's prompts each of three sequences reads, and their chunks' lengths in each step: two prefill and
# decode together, the third joins them, and the first leaves.
PROMPT_OF = (0, 1, 1)
STEPS = ((9, 4, 0), (4, 2, 0), (1, 1, 0), (1, 1, 4), (1, 1, 1), (1, 1, 1), (0, 1, 1), (0, 1, 1))
# A faster mode changes only the order of sums. It may deviate this much, or this many times more than a slower mode.
MIN_TOLERANCE, TOLERANCE_FACTOR = 1e-3, 3

CONTINUATIONS: dict[Continuation, str | None] = {
    "chunks": None,
    "tokens": "Each prompt is computed in one piece, which makes running sequences wait",
    "nothing": "The model's cache is not used, so every token computes its whole sequence again",
}


def _measure(runner: FallbackRunner, probe: Probe, report: Report) -> float:
    done = [0] * len(PROMPT_OF)
    actual: dict[bool, list[torch.Tensor]] = {False: [], True: []}
    expected: dict[bool, list[torch.Tensor]] = {False: [], True: []}
    for id, prompt in enumerate(PROMPT_OF):
        runner.announce(id, ENCODED_LENGTHS[prompt])
    for step, lengths in enumerate(STEPS):
        report(LoadProgress("checking the fallback runner", step, len(STEPS), "steps"))
        chunks = [
            Chunk(id, probe.prompts[PROMPT_OF[id]][done[id] :][:length], done[id], [], 1 if done[id] == 0 else length)
            for id, length in enumerate(lengths)
            if length
        ]
        for chunk, logits in zip(chunks, runner.compute(chunks), strict=True):
            done[chunk.id] += len(chunk.tokens)
            if logits is not None:
                is_decode = len(chunk.tokens) == 1
                actual[is_decode].append(logits.float().cpu())
                expected[is_decode].append(probe.expected[PROMPT_OF[chunk.id], : done[chunk.id]][-chunk.logit_count :])
    # Prefill and decode are judged apart, so that neither dilutes an error in the other.
    return max(deviation(torch.cat(actual[is_decode]), torch.cat(expected[is_decode])) for is_decode in actual)


def _trial(runner: FallbackRunner, probe: Probe, tolerance: float, report: Report) -> float | str:
    """The deviation if it is tolerable, or else what went wrong."""
    try:
        error = _measure(runner, probe, report)
    except Exception as failure:
        log.debug("A trial of the fallback runner failed", exc_info=True)
        return f"{type(failure).__name__}: {failure}"
    finally:
        for id in range(len(PROMPT_OF)):
            runner.release(id)
    if error > tolerance:
        return f"its logits differ from transformers' by {error:.1%} (allowed: {tolerance:.1%})"
    return error


def calibrate(runner: FallbackRunner, probe: Probe, tolerance: float, report: Report) -> float:
    """Leave the runner in the fastest mode that agrees with transformers, and return its deviation."""
    runner.batches, reason = False, ""
    for runner.continuation in CONTINUATIONS:
        unbatched = _trial(runner, probe, tolerance, report)
        if not isinstance(unbatched, str):
            break
        reason = unbatched
    else:
        raise LoadError(reason)
    if runner.continuation == "chunks" and unbatched > MIN_TOLERANCE:
        # Rounding, or a state that is dropped between chunks and happens to matter little in so short a probe?
        runner.continuation = "tokens"
        whole = _trial(runner, probe, unbatched / TOLERANCE_FACTOR, report)
        if isinstance(whole, str):
            runner.continuation = "chunks"
        else:
            reason, unbatched = f"its logits differ from transformers' by {unbatched:.1%}", whole
    if cost := CONTINUATIONS[runner.continuation]:
        log.warning("%s. The faster way failed its check: %s", cost, reason)
    if runner.continuation == "nothing":
        return unbatched
    runner.batches = True
    batched = _trial(runner, probe, min(tolerance, max(unbatched * TOLERANCE_FACTOR, MIN_TOLERANCE)), report)
    if not isinstance(batched, str):
        return batched
    runner.batches = False
    log.warning("Each sequence gets a forward of its own. A padded batch failed its check: %s", batched)
    return unbatched
