"""OpenAI's routes, in its strict form."""

import time
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rollserve_engine.schemas import openai
from rollserve_engine.schemas.rendering import Document

from ..errors import InvalidInput
from ..models.model import Model
from ..models.registry import Registry
from .body import Body, read_bytes
from .envelope import exchange_of
from .inference import properties_of
from .replies import server_json
from .submission import Submission, names_of, parse_openai, require_generation, submit

# What clients of DJL and TGI send when they have no name to give.
PLACEHOLDER_NAMES = ("lmi", "tgi", "dummy")
EMBEDDING_TASKS = ("text-embedding", "feature-extraction")


class OpenAiApi:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._settings = registry.context.config.settings
        self._started = int(time.time())

    def routes(self) -> list[Route]:
        return [
            Route("/v1/completions", self.complete, methods=["POST"]),
            Route("/v1/chat/completions", self.complete, methods=["POST"]),
            Route("/v1/embeddings", self.embed, methods=["POST"]),
            Route("/v1/models", self.list_models),
            Route("/v1/models/{name:path}", self.show_model),
        ]

    def _choose(self, wanted: str | None) -> Model:
        matches = [model.name for model in self._registry.models if wanted in names_of(model)]
        if wanted in PLACEHOLDER_NAMES and not matches:
            wanted = None
        return self._registry.choose(matches[0] if matches and wanted not in matches else wanted)

    async def _read(self, request: Request) -> tuple[Model, Submission]:
        body = Body(await read_bytes(request, self._settings.max_request_size))
        model = self._choose(openai.requested_model(await body.document()))
        return model, Submission(body, exchange_of(request.scope), properties_of(request, self._settings))

    async def complete(self, request: Request) -> Response:
        model, submission = await self._read(request)
        await require_generation(model)
        return await submit(model, submission, partial(parse_openai, model, is_chat="/chat/" in request.scope["path"]))

    async def embed(self, request: Request) -> Response:
        model, submission = await self._read(request)
        plan = (await model.blueprint()).plan
        if not plan.has_own_handler:
            if plan.task not in EMBEDDING_TASKS:
                raise InvalidInput(f"model {model.title} serves {plan.task}, not embeddings", "model")
            document = await submission.body.document()
            if not isinstance(document, dict) or "input" not in document or "inputs" in document:
                raise InvalidInput("`input` is required: a string, a list of token ids, or a list of either", "input")
        submission.properties["accept"] = "application/json"
        return await submit(model, submission, partial(parse_openai, model, is_chat=False))

    def _entry(self, name: str) -> Document:
        return {"id": name, "object": "model", "created": self._started, "owned_by": "rollserve"}

    async def list_models(self, request: Request) -> Response:
        names = dict.fromkeys(names_of(model)[0] for model in self._registry.models)
        return server_json({"object": "list", "data": [self._entry(name) for name in names]})

    async def show_model(self, request: Request) -> Response:
        self._choose(name := request.path_params["name"])
        return server_json(self._entry(name))
