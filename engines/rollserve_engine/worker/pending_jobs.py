"""Jobs that wait while a side thread prepares what they need, so that the steps go on."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ..generation.guide import GrammarError, Guide
from ..grammars.compiler import GrammarCompiler
from ..protocol.base import Message
from ..protocol.generate import Cancel, Failed, Generate

log = logging.getLogger(__name__)

Deliver = Callable[[Message], None]
Send = Callable[[Sequence[Message]], None]
Jobs = dict[int, Generate]
Finish = Callable[[Future[Any], Jobs], None]

GUIDE_THREADS = 4  # Most jobs find their grammar compiled, and must not wait behind a resumed one that does not.


@dataclass
class Prepared(Message):
    """From a side thread to the step loop, which calls `finish`."""

    finish: Callable[[], None]


class PendingJobs:
    """Only the step loop calls it.

    `post` reaches that loop from another thread, `apply` starts a job that is ready, and `send` reaches the front end.
    """

    def __init__(self, threads: ThreadPoolExecutor, post: Deliver, apply: Deliver, send: Send) -> None:
        self._threads, self._post, self._apply, self._send = threads, post, apply, send
        self._waiting: dict[int, Jobs] = {}  # by the id of what is being prepared

    def take(self, message: Message) -> bool:
        """False if the message is to be passed on."""
        if isinstance(message, Prepared):
            message.finish()
            return True
        return isinstance(message, Cancel) and any(jobs.pop(message.id, None) for jobs in self._waiting.values())

    def _prepare(self, id: int, jobs: Jobs, work: Callable[[], Any], finish: Finish) -> None:
        """`work` starts unless it is under way for this id. `finish` gets its outcome, and the jobs not cancelled."""
        if id in self._waiting:
            self._waiting[id] |= jobs
            return
        self._waiting[id] = jobs
        outcome = self._threads.submit(work)
        outcome.add_done_callback(lambda _: self._post(Prepared(lambda: finish(outcome, self._waiting.pop(id)))))


@dataclass
class GuidedGenerate(Generate):
    guide: Guide = field(kw_only=True)


class GuidedJobs(PendingJobs):
    """A job with a constraint waits for its guide, and goes on as a `GuidedGenerate`."""

    def __init__(self, compiler: GrammarCompiler, post: Deliver, apply: Deliver, send: Send) -> None:
        super().__init__(ThreadPoolExecutor(GUIDE_THREADS, "guides"), post, apply, send)
        self._compiler = compiler

    def take(self, message: Message) -> bool:
        if type(message) is Generate and message.parameters.constraint:
            self._prepare(message.id, {message.id: message}, partial(self._make_guide, message), self._finish)
            return True
        return super().take(message)

    def _make_guide(self, job: Generate) -> Guide:
        if not self._waiting[job.id]:
            raise CancelledError
        return self._compiler.guide(job)

    def _finish(self, outcome: Future[Guide], jobs: Jobs) -> None:
        for job in jobs.values():
            if error := outcome.exception():
                if not isinstance(error, GrammarError):
                    log.error("Preparing a grammar failed", exc_info=error)
                self._send([Failed(job.id, str(error), bad_request=isinstance(error, GrammarError))])
            else:
                self._apply(GuidedGenerate(**vars(job), guide=outcome.result()))
