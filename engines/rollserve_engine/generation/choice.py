"""From a step's logits to each job's next token. Every generated token is chosen by `choose_tokens`."""

import logging
import math
from collections.abc import Mapping, Sequence

from .backend import Backend, Result
from .batch_sampler import sample_batch
from .request_state import RequestState
from .sampler import Choice, log_probabilities

log = logging.getLogger(__name__)

RowsToSample = Sequence[tuple[RequestState, Result]]


def choose_tokens(
    backend: Backend, jobs: Mapping[int, RequestState], results: Sequence[Result]
) -> dict[int, Choice | Exception]:
    """By job id: its choice, or the error that fails that job alone. A job with more of its prompt to come has none.

    The token is the same whether the device, the CPU kernel or torch finds it.
    """
    choices: dict[int, Choice | Exception] = {}
    to_sample = []
    for result in results:
        job = jobs[result.id]
        if result.logits is None or result.error is not None or job.sequence.in_flight != job.sequence.pending:
            continue
        if (best := _usable_best(job, result)) and job.sampler.takes_the_best:
            choices[result.id] = Choice(*best)
        else:
            to_sample.append((job, result))
    if not to_sample:
        return choices
    try:
        choices |= _on_device(to_sample) if backend.samples_on_device else _with_kernel(to_sample, backend)
    except Exception:
        log.exception("Sampling the batch failed")
    for job, result in to_sample:
        if result.id not in choices:
            try:
                choices[result.id] = _sample_one(job, result)
            except Exception as error:
                choices[result.id] = error
    return choices


def _usable_best(job: RequestState, result: Result) -> tuple[int, float] | None:
    """The back end's argmax and its log-probability, which save a log-softmax over the vocabulary."""
    best = result.best
    return best if best and job.parameters.alternatives is None and not math.isnan(best[1]) else None


def _on_device(to_sample: RowsToSample) -> dict[int, Choice]:
    rows = {
        result.id: (result.logits, state)
        for job, result in to_sample
        if result.logits is not None and (state := job.sampler.state)
    }
    return {id: choice for id, choice in zip(rows, sample_batch(list(rows.values())), strict=True) if choice}


def _with_kernel(to_sample: RowsToSample, backend: Backend) -> dict[int, Choice]:
    """One call for all the rows that the kernel can sample unaided, which its threads share."""
    rows = [
        (result.id, best[1], job.sampler.kernel_request(result.logits))
        for job, result in to_sample
        if result.logits is not None
        and job.sampler.kernel_suffices
        and not job.sequence.needs_all_logits
        and (best := _usable_best(job, result))
    ]
    if not (rows and backend.draw_tokens):
        return {}
    sampled = backend.draw_tokens([request for _, _, request in rows])
    return {id: Choice(token, best + gap) for (id, best, _), (token, gap) in zip(rows, sampled, strict=True)}


def _sample_one(job: RequestState, result: Result) -> Choice:
    assert result.logits is not None
    row = result.logits[-1]
    if best := _usable_best(job, result):
        token_id = job.sampler.choose(row)
        return Choice(token_id, best[1] + float(row[token_id]) - float(row[best[0]]))
    logprobs = log_probabilities(row)  # First, since it refuses NaN, which no sampler takes.
    return Choice.of(job.sampler.choose(row), logprobs, job.parameters.alternatives)
