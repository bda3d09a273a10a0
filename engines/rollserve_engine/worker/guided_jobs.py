"""A job with a constraint waits here while its grammar is made ready, and the steps go on."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from ..generation.guide import GrammarError, Guide
from ..grammars.compiler import Compiler
from ..protocol.base import Message
from ..protocol.generate import Cancel, Failed, Generate

log = logging.getLogger(__name__)

THREADS = 4  # Most jobs find their grammar compiled, and must not wait for one that has come from a dead worker.


@dataclass
class GuideMade(Message):
    """From a side thread to the step loop."""

    request: Generate


class GuidedJobs:
    """Only the step loop calls it. `post` reaches that loop from another thread; `apply` is what it does next."""

    def __init__(
        self,
        compiler: Compiler,
        post: Callable[[Message], None],
        apply: Callable[[Message], None],
        send: Callable[[Sequence[Message]], None],
    ) -> None:
        self._compiler, self._post, self._apply, self._send = compiler, post, apply, send
        self._guides: dict[int, Future[Guide]] = {}
        self._threads = ThreadPoolExecutor(THREADS, "guides")

    def take(self, message: Message) -> bool:
        """False if the message is to be passed on."""
        match message:
            case Generate() if message.parameters.constraint and message.id not in self._guides:
                making = self._guides[message.id] = self._threads.submit(self._compiler.guide, message)
                making.add_done_callback(lambda _: self._post(GuideMade(message)))
                return True
            case GuideMade():
                self._release(message.request)
                return True
            case Cancel() if message.id in self._guides:
                self._guides.pop(message.id).cancel()
        return False

    def claim(self, job_id: int) -> Guide | None:
        return self._guides.pop(job_id).result() if job_id in self._guides else None

    def _release(self, request: Generate) -> None:
        if request.id not in self._guides:  # It was cancelled meanwhile.
            return
        if error := self._guides[request.id].exception():
            del self._guides[request.id]
            if not isinstance(error, GrammarError):
                log.error("Preparing a grammar failed", exc_info=error)
            self._send([Failed(request.id, str(error), bad_request=isinstance(error, GrammarError))])
        else:
            self._apply(request)
