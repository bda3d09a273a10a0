"""Makes steps smaller after one has run out of memory, and lets them grow again."""

import logging

from ..sequence import Chunk
from .scheduler import Scheduler

log = logging.getLogger(__name__)

CALM_STEPS = 64  # that pass before the limits are raised


class StepOutOfMemory(Exception):
    """A back end that answers all of a step at once raises this from `collect`, and has answered none of it."""


class BackOff:
    def __init__(self, scheduler: Scheduler, loses_sequences: bool) -> None:
        """`loses_sequences`: a failed step may leave what its sequences have cached half updated."""
        self._scheduler, self._loses_sequences = scheduler, loses_sequences
        self._full = scheduler.max_running, scheduler.prefill_tokens
        self.calm_steps = 0

    def shrink(self, chunks: list[Chunk]) -> list[int] | None:
        """Takes the step back, and returns whom that has preempted. None if no step could be smaller."""
        scheduler, lengths = self._scheduler, {chunk.id: len(chunk.tokens) for chunk in chunks}
        prompt_tokens = min(scheduler.prefill_tokens, sum(length for length in lengths.values() if length > 1))
        if len(chunks) == 1 and prompt_tokens <= 1:
            self._restore()  # Its request fails, and the others are not to blame.
            return None
        stepped = [sequence for sequence in scheduler.running if sequence.id in lengths]
        if prompt_tokens > 1:
            scheduler.prefill_tokens = prompt_tokens // 2
        if len(stepped) > 1:
            scheduler.max_running = len(stepped) - 1
        for sequence in stepped:
            scheduler.complete(sequence, succeeded=False)
        preempted = stepped if self._loses_sequences else stepped[1:][-1:]
        for sequence in preempted:
            scheduler.requeue(sequence)
        self.calm_steps, limits = 0, (scheduler.max_running, scheduler.prefill_tokens)
        log.warning("A step ran out of memory; for now one has at most %d sequence(s) and %d prompt tokens", *limits)
        return [sequence.id for sequence in preempted]

    def sequence_ended(self) -> None:
        """Limits rise only now, so that a sequence cannot be computed and lost again without end."""
        scheduler = self._scheduler
        if not (scheduler.running or scheduler.waiting):
            self._restore()
        elif self.calm_steps >= CALM_STEPS:
            self.calm_steps = 0
            scheduler.max_running = min(self._full[0], 2 * scheduler.max_running)
            scheduler.prefill_tokens = min(self._full[1], 2 * scheduler.prefill_tokens)

    def _restore(self) -> None:
        self._scheduler.max_running, self._scheduler.prefill_tokens = self._full
