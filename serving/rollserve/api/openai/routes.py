"""OpenAI's routes, in its strict form."""

import time
from collections import Counter
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rollserve_engine.schemas import openai
from rollserve_engine.schemas.rendering import Document

from ...errors import BadRequest, InvalidInput
from ...http.body import Body, read_bytes
from ...http.context import context_of
from ...http.replies import server_json
from ...models.model import Model
from ...models.registry import Registry
from .. import adapter_choice
from ..djl.routes import properties_of
from ..submission import Submission, adapter_called, names_of, parse_openai, require_generation, submit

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

    def _choose(self, wanted: str | None) -> tuple[Model, str | None]:
        """The model, and the adapter if it is one that was named."""
        models = self._registry.models
        matches = [model.name for model in models if wanted in names_of(model)]
        holders = [] if matches else [model for model in models if adapter_called(model, wanted)]
        if len({model.name for model in holders}) > 1:
            example = f"{names_of(holders[0])[0]}:{wanted}"
            raise BadRequest(f"several models have an adapter {wanted!r}; say which, as in {example!r}")
        if holders:
            model = self._registry.choose_among(holders)
            return model, adapter_called(model, wanted)
        if wanted in PLACEHOLDER_NAMES and not matches:
            wanted = None
        return self._registry.choose(matches[0] if matches and wanted not in matches else wanted), None

    async def _read(self, request: Request) -> tuple[Model, Submission]:
        body = Body(await read_bytes(request, self._settings.max_request_size))
        model, adapter = self._choose(openai.requested_model(await body.document()))
        properties = properties_of(request, self._settings)
        query = [pair for pair in request.query_params.multi_items() if pair[0] == adapter_choice.FIELD]
        return model, Submission(body, context_of(request.scope), properties, query, adapter_as_model=adapter)

    async def complete(self, request: Request) -> Response:
        model, submission = await self._read(request)
        await require_generation(model)
        return await submit(model, submission, partial(parse_openai, model, is_chat="/chat/" in request.scope["path"]))

    async def embed(self, request: Request) -> Response:
        model, submission = await self._read(request)
        plan = (await model.spec()).plan
        if not plan.has_own_handler:
            if plan.task not in EMBEDDING_TASKS:
                raise InvalidInput(f"model {model.title} serves {plan.task}, not embeddings", "model")
            document = await submission.body.document()
            if not isinstance(document, dict) or "input" not in document or "inputs" in document:
                raise InvalidInput("`input` is required: a string, a list of token ids, or a list of either", "input")
        submission.properties["accept"] = "application/json"
        return await submit(model, submission, partial(parse_openai, model, is_chat=False))

    def _entry(self, name: str, parent: str | None = None) -> Document:
        entry = {"id": name, "object": "model", "created": self._started, "owned_by": "rollserve"}
        return entry | ({"parent": parent} if parent else {})

    def _adapter_entries(self) -> list[Document]:
        """Each under its own name, unless that would mean something else too."""
        models = self._registry.models
        pairs = dict.fromkeys((names_of(m)[0], entry.name) for m in models if m.adapters for entry in m.adapters.listed)
        uses = Counter([*(name for _, name in pairs), *(name for model in models for name in names_of(model))])
        return [self._entry(name if uses[name] == 1 else f"{parent}:{name}", parent) for parent, name in pairs]

    async def list_models(self, request: Request) -> Response:
        names = dict.fromkeys(names_of(model)[0] for model in self._registry.models)
        return server_json({"object": "list", "data": [*map(self._entry, names), *self._adapter_entries()]})

    async def show_model(self, request: Request) -> Response:
        model, adapter = self._choose(name := request.path_params["name"])
        return server_json(self._entry(name, adapter and names_of(model)[0]))
