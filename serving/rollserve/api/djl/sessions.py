"""The requests that open and close SageMaker's stateful sessions."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from datetime import UTC, datetime

from rollserve_engine.schemas.rendering import json_line
from rollserve_engine.schemas.request import InvalidRequest
from rollserve_engine.storage.sessions import checked_id

from ...errors import GenerationFailed, InvalidInput, ServingError
from ...http.body import Body
from ...http.bounded_json import INLINE_BYTES
from ...http.context import RequestContext
from ...http.responses import ModelResponse
from ...models.model import Model
from ...models.sessions import Sessions
from ..inference import InferenceRequest
from ..sessions import NEW_SESSION, SESSION_HEADER, session_of

CLOSED_HEADER = "x-amzn-sagemaker-closed-session-id"
CLOSE = "CLOSE"
TIME_FORMAT = "%Y-%m-%dT%H:%M:%SZ"


class SessionResponse(ModelResponse):
    def __init__(self, context: RequestContext, result: str, header: str, value: str) -> None:
        super().__init__(context)
        self.raw_headers = [(b"content-type", b"application/json"), (header.encode(), value.encode())]
        self._result = result

    def cancel(self, error: ServingError) -> None:
        """The work is done already."""

    async def chunks(self) -> AsyncGenerator[bytes]:
        yield json_line({"result": self._result}).encode()


class TrackedResponse(ModelResponse):
    """A handler's reply. A session that its headers open or close is recorded before the client hears of it."""

    def __init__(self, inner: ModelResponse, sessions: Sessions, current: str | None) -> None:
        super().__init__(inner.context)
        self._inner, self._sessions, self._current = inner, sessions, current

    def cancel(self, error: ServingError) -> None:
        self._inner.cancel(error)

    async def chunks(self) -> AsyncGenerator[bytes]:
        inner = self._inner
        async with aclosing(inner.chunks()) as chunks:
            first = await anext(chunks)
            self.status_code, self.raw_headers, self.streams = inner.status_code, inner.raw_headers, inner.streams
            await self._record({name.decode().lower(): value.decode() for name, value in self.raw_headers})
            yield first
            async for chunk in chunks:
                yield chunk

    async def _record(self, headers: dict[str, str]) -> None:
        if CLOSED_HEADER in headers:
            if self._current:
                await self._sessions.close(self._current)
        elif (header := headers.get(SESSION_HEADER, "")) not in ("", NEW_SESSION):
            try:
                session_id = checked_id(header)
            except ValueError as error:
                raise GenerationFailed(f"the handler's X-Amzn-SageMaker-Session-Id is not valid: {error}") from None
            if session_id != self._current:
                await self._sessions.open(self.context.key_name, session_id, _expiry_in(header))


def _expiry_in(header: str) -> float | None:
    try:
        expires = datetime.fromisoformat(header.partition("Expires=")[2].strip())
    except ValueError:
        return None
    return expires.replace(tzinfo=expires.tzinfo or UTC).timestamp()


async def _request_type(body: Body) -> object:
    if len(body.data) <= INLINE_BYTES and b'"requestType"' in body.data:
        with suppress(ServingError, InvalidRequest):  # The model is the judge of any other body.
            if isinstance(document := await body.document(), dict):
                return document.get("requestType")
    return None


async def open_or_close(model: Model, inference: InferenceRequest) -> ModelResponse | None:
    """None if the request is the model's to answer."""
    plan, context = (await model.spec()).plan, inference.context
    if plan.has_own_handler and plan.code and (plan.code.opens_sessions or not model.sessions):
        return None
    asked = await _request_type(inference.body)
    if asked not in (NEW_SESSION, CLOSE):
        if model.sessions and inference.properties.get(SESSION_HEADER) == NEW_SESSION:
            raise InvalidInput('to open a session, the body must be {"requestType": "NEW_SESSION"}', "requestType")
        return None
    context.model = model.title
    if not model.sessions:
        raise InvalidInput(f"model {model.title} keeps no sessions (option.enable_stateful_sessions)", "requestType")
    if asked == NEW_SESSION:
        if context.account:
            context.account.check()
        opened, expires = await model.sessions.open(context.key_name)
        header = f"{opened}; Expires={time.strftime(TIME_FORMAT, time.gmtime(expires))}"
        return SessionResponse(context, f"Session {opened} created", SESSION_HEADER, header)
    if not (session_id := await session_of(model, inference.properties, context)):
        if plan.has_own_handler:  # To it the word may mean something else.
            return None
        raise InvalidInput("to close a session, name it in X-Amzn-SageMaker-Session-Id", "requestType")
    await model.sessions.close(session_id)
    return SessionResponse(context, f"Session {session_id} closed", CLOSED_HEADER, session_id)
