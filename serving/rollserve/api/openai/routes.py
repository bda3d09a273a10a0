"""OpenAI's routes and errors."""

import time
from collections import Counter
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rollserve_engine.schemas.openai.renderers import error_document
from rollserve_engine.schemas.rendering import Document

from ...errors import ContextLengthExceeded, InvalidInput, ModelNotFound, RateLimited, ServingError
from ...http.responses import compact_json_response, json_response
from ...logs import Sanitizer, secrets_of
from ...models.model import Model
from ...models.profile import Kind
from ..dialect import Dialect, usual_status
from ..inference import generate, submit
from ..selection import choose_model, served_names, versioned_name
from .parsing import parse_openai

EMBEDDING_TASKS = ("text-embedding", "feature-extraction")
ERROR_CODES = {
    ModelNotFound: "model_not_found",
    ContextLengthExceeded: "context_length_exceeded",
    RateLimited: "rate_limit_exceeded",
}
STARTED = int(time.time())


class OpenAiApi(Dialect):
    paths = ("/v1/*",)

    def routes(self) -> list[Route]:
        return [
            Route("/v1/completions", self.complete, methods=["POST"]),
            Route("/v1/chat/completions", self.complete, methods=["POST"]),
            Route("/v1/embeddings", self.embed, methods=["POST"]),
            Route("/v1/models", self.list_models),
            Route("/v1/models/{name:path}", self.show_model),
        ]

    @staticmethod
    def render_error(error: ServingError, status: int, message: str) -> Response:
        status = usual_status(error, status)
        code = next((code for kind, code in ERROR_CODES.items() if isinstance(error, kind)), None)
        return compact_json_response(error_document(status, message, code, getattr(error, "parameter", None)), status)

    async def complete(self, request: Request) -> Response:
        model, inference = await self.read_json(request)
        return await generate(model, inference, partial(parse_openai, model, is_chat="/chat/" in request.scope["path"]))

    async def embed(self, request: Request) -> Response:
        model, inference = await self.read_json(request, Kind.EMBEDDING)
        plan = (await model.spec()).plan
        if not plan.has_own_handler:
            if plan.task not in EMBEDDING_TASKS:
                raise InvalidInput(f"model {model.title} serves {plan.task}, not embeddings", "model")
            document = await inference.body.document()
            if isinstance(document, dict) and document.get("messages"):
                raise InvalidInput("`messages` is not supported for embeddings; send the text as `input`", "messages")
            if not isinstance(document, dict) or "input" not in document or "inputs" in document:
                raise InvalidInput("`input` is required: a string, a list of token ids, or a list of either", "input")
        inference.properties["accept"] = "application/json"
        return await submit(model, inference, partial(parse_openai, model, is_chat=False))

    def _facts(self, model: Model) -> Document:
        kind, task, context = model.profile
        source = Sanitizer(secrets_of(self.settings)).mask(model.settings.model_id or model.source.url)
        return {"model_name": model.name, "source": source, "kind": kind, "task": task, "max_model_len": context}

    def _entry(self, name: str, model: Model, parent: str | None = None) -> Document:
        entry = {"id": name, "object": "model", "created": STARTED, "owned_by": "rollserve", **self._facts(model)}
        versions = [one for one in self._registry.versions(model.name) if one.version and not parent]
        if versions:
            entry["versions"] = [{"id": versioned_name(v), "version": v.version, **self._facts(v)} for v in versions]
        return entry | ({"parent": parent} if parent else {})

    def _adapter_entries(self) -> list[Document]:
        """An adapter is listed as MODEL:ADAPTER where its own name is ambiguous."""
        models = self.registry.models
        pairs = {(served_names(m)[0], entry.name): m for m in models if m.adapters for entry in m.adapters.listed}
        uses = Counter([*(name for _, name in pairs), *(name for model in models for name in served_names(model))])
        return [
            self._entry(name if uses[name] == 1 else f"{parent}:{name}", model, parent)
            for (parent, name), model in pairs.items()
        ]

    async def list_models(self, request: Request) -> Response:
        named: dict[str, Model] = {}
        for model in self.registry.models:
            named.setdefault(served_names(model)[0], model)
        return json_response(
            {"object": "list", "data": [*map(self._entry, named, named.values()), *self._adapter_entries()]}
        )

    async def show_model(self, request: Request) -> Response:
        model, adapter = choose_model(self.registry, name := request.path_params["name"])
        return json_response(self._entry(name, model, adapter and served_names(model)[0]))
