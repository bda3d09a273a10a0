"""The stateful session that a request names, on any route."""

from collections.abc import Mapping

from rollserve_engine.storage.sessions import checked_id

from ..errors import InvalidInput
from ..http.context import RequestContext
from ..models.model import Model

SESSION_HEADER = "x-amzn-sagemaker-session-id"
NEW_SESSION = "NEW_SESSION"  # as a body's `requestType`, and in the header of that request


def named_session(properties: Mapping[str, str]) -> str | None:
    if (header := properties.get(SESSION_HEADER)) in (None, "", NEW_SESSION):
        return None
    try:
        return checked_id(header)
    except ValueError as error:
        raise InvalidInput(f"X-Amzn-SageMaker-Session-Id is not valid: {error}") from None


async def session_of(model: Model, properties: Mapping[str, str], context: RequestContext) -> str | None:
    """Its id. Raises unless it is open, and the caller's own."""
    if not (model.sessions and (session_id := named_session(properties))):
        return None
    await model.sessions.check(session_id, context.key_name)
    return session_id
