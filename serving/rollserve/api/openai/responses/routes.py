"""The routes under /v1/responses."""

import secrets
import time
from functools import cached_property, partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rollserve_engine.schemas.fields import Fields
from rollserve_engine.schemas.openai.renderers import ResponseMetadata, error_document
from rollserve_engine.schemas.rendering import Document, to_json

from ....errors import InvalidInput, ServingError
from ....http.bounded_json import run_parser
from ....http.context import context_of
from ....http.responses import compact_json_response
from ...dialect import Dialect
from ...selection import served_names
from ..routes import OpenAiApi
from ..translation import answer, count_tokens
from .parsing import ResponseRequest, parse
from .renderer import ResponseRenderer
from .store import NotStored, Owner, ResponseStore, StoredResponse

PATH = "/v1/responses"
COUNT_PATH = f"{PATH}/input_tokens"


class ResponsesApi(Dialect):
    paths = (PATH, f"{PATH}/*")

    @cached_property
    def _store(self) -> ResponseStore:
        return ResponseStore(self.settings.response_store_memory_mb << 20)

    def routes(self) -> list[Route]:
        return [
            Route(PATH, self.create, methods=["POST"]),
            Route(COUNT_PATH, self.create, methods=["POST"]),
            Route(PATH + "/{id}", self.stored, methods=["GET", "DELETE"]),
        ]

    @staticmethod
    def render_error(error: ServingError, status: int, message: str) -> Response:
        if isinstance(error, NotStored) and error.parameter == "previous_response_id":
            document = error_document(400, message, "previous_response_not_found", error.parameter)
            return compact_json_response(document, 400)
        return OpenAiApi.render_error(error, status, message)

    async def create(self, request: Request) -> Response:
        model, inference = await self.read_json(request)
        owner, document = inference.context.key_name, await inference.body.document()
        body = Fields("the body", document)
        history = self._store.history(owner, body.text("previous_response_id"))
        size = len(inference.body.data) + sum(turn.size for turn in history)
        asked = await run_parser(size, partial(parse, document, history, partial(self._store.item, owner)))
        if request.scope["path"] == COUNT_PATH:
            return await answer(model, inference, asked.translation, count_tokens(object="response.input_tokens"), size)
        name = body.text("model") or served_names(model)[0]
        render = partial(
            ResponseRenderer,
            metadata=ResponseMetadata(f"resp_{secrets.token_hex(16)}", int(time.time()), name),
            echoed=asked.echoed | {"store": asked.store and bool(self._store.max_bytes)},
            on_done=partial(self._keep, owner, asked),
            streams=asked.stream,
        )
        return await answer(model, inference, asked.translation, render, size)

    def _keep(self, owner: Owner, asked: ResponseRequest, response: Document) -> None:
        if response["store"]:
            rest = to_json({name: value for name, value in response.items() if name != "output"}).encode()
            output = [to_json(item).encode() for item in response["output"]]
            stored = StoredResponse(response["previous_response_id"], rest, asked.input, output)
            self._store.put(owner, response["id"], stored)

    async def stored(self, request: Request) -> Response:
        owner, id = context_of(request.scope).key_name, request.path_params["id"]
        if request.method == "DELETE":
            self._store.delete(owner, id)
            return compact_json_response({"id": id, "object": "response.deleted", "deleted": True}, 200)
        if request.query_params.get("stream", "").lower() == "true":
            raise InvalidInput("`stream` is not supported for a stored response", "stream")
        found = self._store.get(owner, id)
        data = b'%s, "output": [%s]}' % (found.document[:-1], b", ".join(found.output))
        return Response(data, media_type="application/json")
