"""Anthropic's routes, and its way of sending a key."""

import secrets
import time
from functools import partial

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rollserve_engine.schemas.fields import Fields
from rollserve_engine.schemas.openai.renderers import ResponseMetadata
from rollserve_engine.schemas.rendering import Renderer
from rollserve_engine.schemas.request import GenerationRequest

from ...errors import ContextLengthExceeded, InvalidInput, QueueFull, ServingError
from ...http.bounded_json import run_parser
from ...http.guards import bearer_token
from ...http.responses import compact_json_response
from ..dialect import Dialect, usual_status
from ..openai.translation import answer, count_tokens
from ..selection import served_names
from .parsing import parse
from .renderer import OVERLOADED, MessageRenderer, error_document

PATH = "/v1/messages"
COUNT_PATH = f"{PATH}/count_tokens"


class AnthropicApi(Dialect):
    paths = (PATH, f"{PATH}/*")
    key_hint = ", or the key in `x-api-key`"

    def routes(self) -> list[Route]:
        return [Route(path, self.create, methods=["POST"]) for path in (PATH, COUNT_PATH)]

    @staticmethod
    def read_key(headers: Headers) -> str:
        return headers.get("x-api-key", "").strip() or bearer_token(headers)

    @staticmethod
    def render_error(error: ServingError, status: int, message: str) -> Response:
        status = usual_status(error, status)
        if isinstance(error, QueueFull) and status == QueueFull.status:
            status = OVERLOADED
        if isinstance(error, ContextLengthExceeded):  # It has no code of its own, so clients know it by these words.
            message = f"prompt is too long: {message}"
        document = error_document(status, message)
        if getattr(error, "parameter", None) == "thread":  # On this, the SDK's tool runner sends whole conversations.
            document["error"]["details"] = {"error_code": "thread_unsupported_request", "unsupported": []}
        return compact_json_response(document, status)

    async def create(self, request: Request) -> Response:
        model, inference = await self.read_json(request)
        document, size = await inference.body.document(), len(inference.body.data)
        await model.spec()  # The parsers are known only after that.
        asked = await run_parser(size, partial(parse, document, model.parsers))
        if request.scope["path"] == COUNT_PATH:
            return await answer(model, inference, asked.translation, count_tokens(), size)
        if asked.max_tokens is None:
            raise InvalidInput("`max_tokens` is required", "max_tokens")
        max_tokens, body = asked.max_tokens, Fields("the body", document)
        name, stops = body.text("model") or served_names(model)[0], body.find("stop_sequences", "stop")[1]
        metadata = ResponseMetadata(f"msg_{secrets.token_hex(12)}", int(time.time()), name)

        def render(generation: GenerationRequest) -> Renderer:
            parameters = generation.parameters
            parameters.must_fit = False  # Clients must send a length, and choose it for a far longer context.
            parameters.max_new_tokens = min(parameters.max_new_tokens, max_tokens)
            limit = min(parameters.max_new_tokens, model.settings.max_output_len or max_tokens)
            return MessageRenderer(generation, metadata, limit, stops, streams=asked.stream)

        return await answer(model, inference, asked.translation, render, size)
