"""The reply to a change, which waits until the change is saved."""

import logging
from collections.abc import Sequence

from starlette.responses import Response

from ...http.responses import json_response
from ...models.model import Model
from ...models.registry import Registry

log = logging.getLogger("rollserve.state")


async def reply_when_saved(
    registry: Registry, done: str, changed: Sequence[Model] = (), *, unsaved: str | None = None, status: int = 200
) -> Response:
    """`unsaved` says what of the change will not survive a restart, and why."""
    document = {"status": done}
    if state := registry.state:
        for model in changed:
            if registry.is_listed(model) and not model.saved:
                unsaved = (
                    f"the model {model.title} and all changes to it will not survive a restart: "
                    "its URL has credentials, a query or a fragment, and no secret is saved"
                )
        if unsaved:
            log.warning("%s", unsaved)
            document["warning"] = unsaved
        await state.save(done)
    return json_response(document, status)
