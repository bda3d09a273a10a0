"""Encodes the running sequences' images, one at a time, in turns with the steps so that their streams go on."""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future
from functools import partial
from itertools import chain

from torch import Tensor

from .backend import ImageEncoder, Result
from .scheduling.scheduler import Scheduler
from .sequence import Sequence, SequenceImage

log = logging.getLogger(__name__)

MIN_TURN, IDLE_TURN = 0.02, 0.1  # seconds. Beside streams, a turn is as long as their last step.
CACHE_BYTES = 256 << 20  # of features, for an image that comes back after other text


class InTurns:
    """Runs `work` on a thread. From its first call of `pause` on, it runs only while the caller waits in `run_for`."""

    def __init__(self, work: Callable[[Callable[[], None]], Tensor]) -> None:
        self.outcome: Future[Tensor] = Future()
        self._paused, self._turns, self._deadline = threading.Event(), threading.Semaphore(0), 0.0
        self._cancelled = False
        threading.Thread(target=self._run, args=[work], name="images", daemon=True).start()

    def _run(self, work: Callable[[Callable[[], None]], Tensor]) -> None:
        try:
            self.outcome.set_result(work(self._pause))
        except Exception as error:
            self.outcome.set_exception(error)
        finally:
            self._paused.set()

    def _pause(self) -> None:
        if not self._cancelled and time.monotonic() >= self._deadline:
            self._paused.set()
            self._turns.acquire()
        if self._cancelled:
            raise CancelledError

    def run_for(self, seconds: float, *, idle: bool) -> None:
        if self._paused.wait(MIN_TURN if idle else 0) and not self.outcome.done():
            self._paused.clear()
            self._deadline = time.monotonic() + seconds
            self._turns.release()
            self._paused.wait()

    def cancel(self) -> None:
        self._cancelled = True
        self._turns.release()


def _missing(sequences: Iterable[Sequence]) -> list[tuple[Sequence, SequenceImage]]:
    """An image that the prefix cache covers is never encoded."""
    pairs = ((sequence, image) for sequence in sequences if not sequence.reads for image in sequence.images)
    return [(sequence, image) for sequence, image in pairs if image.features is None and image.end > sequence.computed]


class ImageQueue:
    def __init__(self, encoder: ImageEncoder, scheduler: Scheduler) -> None:
        self._encoder, self._scheduler = encoder, scheduler
        self._features: OrderedDict[tuple[str, bytes], Tensor] = OrderedDict()
        self._current: tuple[tuple[str, bytes], InTurns] | None = None

    def drop_unwanted(self) -> None:
        sequences = chain(self._scheduler.running, self._scheduler.waiting)
        if self._current and all(_key(*pair) != self._current[0] for pair in _missing(sequences)):
            self._current[1].cancel()
            self._current = None

    def take_turn(self, step_seconds: float | None) -> list[Result]:
        """`step_seconds` is None if the last step had nothing to compute. Returns the sequences that failed."""
        for sequence, image in _missing(self._scheduler.running):
            if (key := _key(sequence, image)) in self._features:
                image.features = self._features[key]
                self._features.move_to_end(key)
        if not (missing := _missing(self._scheduler.running)):
            return []
        if self._current is None:
            self._current = _key(*missing[0]), InTurns(partial(self._encoder.encode, missing[0][1].source))
        key, work = self._current
        work.run_for(IDLE_TURN if step_seconds is None else max(MIN_TURN, step_seconds), idle=step_seconds is None)
        if not work.outcome.done():
            return []
        self._current, served = None, [pair for pair in missing if _key(*pair) == key]
        if error := work.outcome.exception():
            log.error("The vision tower failed", exc_info=error)
            reason = f"the vision tower failed: {type(error).__name__}: {error}"
            return [Result(id, error=reason) for id in {sequence.id for sequence, _ in served}]
        for _, image in served:
            image.features = work.outcome.result()
        self._features[key] = work.outcome.result()
        while sum(features.nbytes for features in self._features.values()) > CACHE_BYTES:
            self._features.popitem(last=False)
        return []


def _key(sequence: Sequence, image: SequenceImage) -> tuple[str, bytes]:
    """With the salt, since a quick answer would tell that somebody else has sent the image."""
    return sequence.cache_salt, image.source.digest
