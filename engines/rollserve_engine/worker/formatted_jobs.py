"""Passes the engine's tokens through a user's output formatter. A formatter that raises fails its own job alone."""

import logging
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from ..handlers.context import DelegatedOutput, context
from ..handlers.djl.inputs import input_of
from ..handlers.errors import describe
from ..handlers.output_formatting import FormatterSession, session_factory
from ..protocol.base import Message
from ..protocol.generate import Failed, Formatted, Generate, GeneratedToken, PromptScored
from ..protocol.invoke import Call, ReplyFormat

if TYPE_CHECKING:
    from ..generation.engine import Engine

log = logging.getLogger(__name__)

# A request that was refused, or went to another worker, is never recalled. One dropped too early is parsed anew.
MAX_REMEMBERED, MAX_REMEMBERED_BYTES = 1024, 64 << 20
MAX_FORMATTERS = 16  # A request may bring its own.


class FormattedJobs:
    def __init__(self, async_style: bool) -> None:
        self.convention_of = lru_cache(MAX_FORMATTERS)(partial(session_factory, async_style=async_style))
        self._remembered: dict[int, DelegatedOutput] = {}
        self._latest: tuple[int, DelegatedOutput] | None = None  # A request's texts come one after another.
        self._sessions: dict[int, FormatterSession] = {}
        self._failures: list[Message] = []

    def remember(self, call_id: int, delegated: DelegatedOutput) -> None:
        """On the handler's thread."""
        self._remembered[call_id], size = delegated, 0
        for age, (old_id, old) in enumerate(reversed(list(self._remembered.items()))):
            if age and (age >= MAX_REMEMBERED or size > MAX_REMEMBERED_BYTES):
                self._remembered.pop(old_id, None)
            size += len(old.body)

    def _recall(self, origin: Call) -> DelegatedOutput:
        if not self._latest or self._latest[0] != origin.id:
            delegated = self._remembered.pop(origin.id, None) or context.service.delegate(input_of([origin]))
            delegated.request.request_id = origin.id
            self._latest = origin.id, delegated
        return self._latest[1]

    def add(self, request: Generate, engine: "Engine") -> None:
        """After a crash the formatter sees the earlier tokens again, and what it makes of them is dropped."""
        if request.origin is None:
            return
        try:
            delegated, reply = self._recall(request.origin), request.origin.reply_format or ReplyFormat()
            if reply.thinks:
                from ..grammars.compiler import opens_thinking

                opened = opens_thinking(request.parameters, request.prompt_ids, engine.backend.tokenizer)
                reply = replace(reply, thinking=opened)
            session = self.convention_of(delegated.formatter)(delegated.request, reply, request.prompt_ids)
            for token, logprob in zip(engine.jobs[request.id].replayed, request.replay_logprobs, strict=True):
                session.push(replace(token, logprob=logprob))
        except Exception as error:
            self._failures.append(self._fail(request.id, error, engine))
        else:
            self._sessions[request.id] = session

    def apply(self, events: list[Message], engine: "Engine") -> list[Message]:
        formatted, self._failures = self._failures, []
        for event in events:
            if isinstance(event, PromptScored) and event.id in self._sessions:
                self._sessions[event.id].score_prompt(event.tokens)
            elif isinstance(event, GeneratedToken) and event.id in self._sessions:
                try:
                    formatted.append(Formatted(event.id, self._sessions[event.id].push(event)))
                except Exception as error:
                    formatted.append(self._fail(event.id, error, engine))
            formatted.append(event)
        for job_id in self._sessions.keys() - engine.jobs.keys():
            del self._sessions[job_id]
        return formatted

    def _fail(self, job_id: int, error: Exception, engine: "Engine") -> Failed:
        log.error("The output formatter raised", exc_info=error)
        self._sessions.pop(job_id, None)
        engine.cancel(job_id)
        return Failed(job_id, f"the output formatter raised: {describe(error)}")
