"""Finds out what a model's own cache can do, by holding the fallback runner against the stock forward."""

import logging

import torch

from ...generation.backend import LoadError, Report
from ...generation.sequence import Chunk
from ...protocol.control import LoadProgress
from ..probe import ENCODED_LENGTHS, Probe, deviation
from .runner import Continuation, FallbackRunner

log = logging.getLogger(__name__)

# Which of the probe's prompts each of three sequences reads, and the lengths of their chunks in each step: they start
# apart, run together, are joined by the third, and lose the longest.
READS = (0, 1, 1)
STEPS = ((9, 4, 0), (4, 2, 0), (1, 1, 0), (1, 1, 4), (1, 1, 1), (1, 1, 1), (0, 1, 1), (0, 1, 1))
# A faster way changes only the order of sums. It may deviate this much, or this many times more than a slower way.
FLOOR, FACTOR = 1e-3, 3

CONTINUATIONS: dict[Continuation, str | None] = {
    "chunks": None,
    "tokens": "Each prompt is computed in one piece, which makes running streams wait",
    "nothing": "The model's cache is not used, so every token computes its whole sequence again",
}


def _measure(runner: FallbackRunner, probe: Probe, report: Report) -> float:
    done = [0] * len(READS)
    ours: dict[bool, list[torch.Tensor]] = {False: [], True: []}
    theirs: dict[bool, list[torch.Tensor]] = {False: [], True: []}
    for id, read in enumerate(READS):
        runner.announce(id, ENCODED_LENGTHS[read])
    for step, lengths in enumerate(STEPS):
        report(LoadProgress("checking the fallback runner", step, len(STEPS), "steps"))
        chunks = [
            Chunk(id, probe.prompts[READS[id]][done[id] :][:length], done[id], [], 1 if done[id] == 0 else length)
            for id, length in enumerate(lengths)
            if length
        ]
        for chunk, logits in zip(chunks, runner.compute(chunks), strict=True):
            done[chunk.id] += len(chunk.tokens)
            if logits is not None:
                single = len(chunk.tokens) == 1
                ours[single].append(logits.float().cpu())
                theirs[single].append(probe.expected[READS[chunk.id], : done[chunk.id]][-chunk.logit_count :])
    # Apart, so that the prompts' rows cannot dilute a fault of the batch, or the other way round.
    return max(deviation(torch.cat(ours[single]), torch.cat(theirs[single])) for single in ours)


def _trial(runner: FallbackRunner, probe: Probe, tolerance: float, report: Report) -> float | str:
    """The deviation if it is tolerable, or else what went wrong."""
    try:
        error = _measure(runner, probe, report)
    except Exception as failure:
        log.debug("A trial of the fallback runner failed", exc_info=True)
        return f"{type(failure).__name__}: {failure}"
    finally:
        for id in range(len(READS)):
            runner.release(id)
    if error > tolerance:
        return f"its logits differ from the stock forward's by {error:.1%} (allowed: {tolerance:.1%})"
    return error


def calibrate(runner: FallbackRunner, probe: Probe, tolerance: float, report: Report) -> float:
    """Leave the runner in the fastest state that is right, and return its deviation."""
    runner.batches, obstacle = False, ""
    for runner.continuation in CONTINUATIONS:
        alone = _trial(runner, probe, tolerance, report)
        if not isinstance(alone, str):
            break
        obstacle = alone
    else:
        raise LoadError(obstacle)
    if runner.continuation == "chunks" and alone > FLOOR:
        # Rounding, or a state that is dropped between chunks and happens to matter little in so short a probe?
        runner.continuation = "tokens"
        whole = _trial(runner, probe, alone / FACTOR, report)
        if isinstance(whole, str):
            runner.continuation = "chunks"
        else:
            obstacle, alone = f"its logits differ from the stock forward's by {alone:.1%}", whole
    if cost := CONTINUATIONS[runner.continuation]:
        log.warning("%s. The faster way failed its check: %s", cost, obstacle)
    if runner.continuation == "nothing":
        return alone
    runner.batches = True
    batched = _trial(runner, probe, min(tolerance, max(alone * FACTOR, FLOOR)), report)
    if not isinstance(batched, str):
        return batched
    runner.batches = False
    log.warning("Each sequence gets a forward of its own. A padded batch failed its check: %s", batched)
    return alone
