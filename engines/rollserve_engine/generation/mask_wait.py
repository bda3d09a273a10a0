"""Sets aside the logits of a job whose grammar mask is late. The job stays in flight, and the steps go on."""

from concurrent.futures import FIRST_COMPLETED, Future, wait

from .backend import Result
from .guide import Guide

MAX_WAIT = 0.02  # seconds: an idle step loop also has messages to take


class MaskWait:
    def __init__(self) -> None:
        self.guides: dict[int, Guide] = {}  # by job
        self._waiting: list[Result] = []

    def take_ready(self, results: list[Result], *, idle: bool) -> list[Result]:
        """Of these results and the earlier ones, those that can be sampled now."""
        if not self.guides:
            return results
        earlier, self._waiting = self._waiting, []
        if idle and earlier and not results:
            masks = [self.guides[result.id].next_mask for result in earlier]
            wait([mask for mask in masks if isinstance(mask, Future)], MAX_WAIT, FIRST_COMPLETED)
        ready = []
        for result in earlier + results:
            if result.logits is not None and result.id in self.guides and not self.guides[result.id].ready:
                self._waiting.append(result._replace(logits=result.logits.clone()))
            else:
                ready.append(result)
        return ready
