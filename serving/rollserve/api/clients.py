"""Who a request's client is: its key's name, else the body's `user`, else its address. And how urgent it is."""

import hashlib
import re
from contextlib import suppress
from typing import Any

from rollserve_engine.schemas.fields import Fields
from rollserve_engine.schemas.request import InvalidRequest

from ..errors import InvalidInput, ServingError
from ..http.body import Body
from ..http.context import RequestContext
from ..planning.mode import HandlerPlan
from ..routing.client import Client

CLIENT_FIELDS = ("user", "priority")
NAMES_A_FIELD = re.compile(rb'"(?:user|user_id|safety_identifier|priority)"\s*:')
MAX_SEARCHED_BYTES = 1 << 20  # of a body that only a handler would parse otherwise


async def client_of(body: Body, context: RequestContext, plan: HandlerPlan) -> Client:
    document = await _document(body, plan)
    key = context.account and context.account.key
    least = key.min_priority if key else None
    try:
        priority = _read_priority(document, least)
    except (InvalidRequest, InvalidInput):
        if not plan.has_own_handler:  # To a user's handler the field may mean something else.
            raise
        priority = None
    name = ("key", key.name) if key else _user(document) or ("address", context.address)
    return Client(
        hashlib.blake2b(ascii(name).encode(), digest_size=16).digest(),
        max(0, least or 0) if priority is None else priority,
        key.prefix_group if key else None,
        context.count,
    )


async def _document(body: Body, plan: HandlerPlan) -> dict[str, Any]:
    document: object = None
    if not plan.calls_handler or body.is_parsed:
        document = await body.document()
    elif len(body.data) <= MAX_SEARCHED_BYTES and NAMES_A_FIELD.search(body.data):
        with suppress(ServingError, InvalidRequest):  # The handler is the judge of its body.
            document = await body.document()
    return document if isinstance(document, dict) else {}


def _inner(document: dict[str, Any], name: str) -> dict[str, Any]:
    return inner if isinstance(inner := document.get(name), dict) else {}


def _user(document: dict[str, Any]) -> tuple[str, str] | None:
    """Also under OpenAI's newer name for it, and Anthropic's."""
    given = (
        *(document.get(name) for name in ("user", "safety_identifier")),
        _inner(document, "metadata").get("user_id"),
        _inner(document, "parameters").get("user"),
    )
    return next((("user", str(user)[:1024]) for user in given if isinstance(user, str | int) and user != ""), None)


def _read_priority(document: dict[str, Any], least: int | None) -> int | None:
    holder = _inner(document, "parameters") if document.get("priority") is None else document
    priority = Fields("the body", holder).integer("priority")
    if priority is not None and least is not None and priority < least:
        raise InvalidInput(
            f"`priority` is {priority}, but this key allows none below {least} (min_priority)", "priority"
        )
    return priority
