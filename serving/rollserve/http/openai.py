"""OpenAI's routes, in its strict form."""

import secrets
import time

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rollserve_engine.schemas import openai

from ..models.model import Model
from ..models.registry import Registry
from .body import parse_json, read_bytes
from .envelope import exchange_of
from .inference import SEED_BITS
from .replies import server_json
from .streaming import Generation


def _names(model: Model) -> list[str]:
    """Benchmark tools name a model by its hub id."""
    return [name for name in (model.settings.served_model_name, model.name, model.settings.model_id) if name]


class OpenAiApi:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._settings = registry.context.config.settings
        self._started = int(time.time())

    def routes(self) -> list[Route]:
        return [Route("/v1/completions", self.complete, methods=["POST"]), Route("/v1/models", self.list_models)]

    def _choose(self, wanted: str | None) -> Model:
        matches = [model.name for model in self._registry.models if wanted in _names(model)]
        return self._registry.choose(matches[0] if matches and wanted not in matches else wanted)

    async def complete(self, request: Request) -> Response:
        document = await parse_json(await read_bytes(request, self._settings.max_request_size))
        wanted = openai.requested_model(document)
        model = self._choose(wanted)
        identity = openai.Identity(f"cmpl-{secrets.token_hex(12)}", int(time.time()), wanted or _names(model)[0])
        renderer = openai.parse_completion(document, identity, secrets.randbits(SEED_BITS))
        return Generation(model, renderer, exchange_of(request.scope))

    async def list_models(self, request: Request) -> Response:
        names = dict.fromkeys(_names(model)[0] for model in self._registry.models)
        entries = [{"id": name, "object": "model", "created": self._started, "owned_by": "rollserve"} for name in names]
        return server_json({"object": "list", "data": entries})
