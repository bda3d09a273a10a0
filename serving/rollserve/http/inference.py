"""DJL's inference routes."""

import secrets

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rollserve_engine.schemas import lmi

from ..errors import BadRequest, InvalidInput
from ..models.registry import Registry
from .body import read_body
from .deferred import DeferredResults
from .envelope import exchange_of
from .streaming import Generation

ANY_METHOD = ["GET", "POST", "PUT", "PATCH", "DELETE"]
SEED_BITS = 48  # exact in every client's JSON numbers


def properties_of(request: Request) -> dict[str, str]:
    """Headers, and SageMaker's custom attributes, the only way to pass one through its gateway."""
    pairs = (pair.partition("=") for pair in request.headers.get("x-amzn-sagemaker-custom-attributes", "").split(";"))
    return {**request.headers, **{name.strip().lower(): value.strip() for name, separator, value in pairs if separator}}


class InferenceApi:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._settings = registry.context.config.settings
        self._deferred = DeferredResults(self._settings)

    def routes(self) -> list[Route]:
        paths = ("/invocations", "/predictions/{model}", "/predictions/{model}/{version}", "/models/{model}/invoke")
        return [Route(path, self.invoke, methods=["POST"] if path.endswith("invoke") else ANY_METHOD) for path in paths]

    async def invoke(self, request: Request) -> Response:
        properties, path, query = properties_of(request), request.path_params, request.query_params
        if token := properties.get("x-starting-token"):
            return self._deferred.poll(token, properties.get("x-max-items"))
        if "handler" in properties:
            raise BadRequest("the `handler` header is not allowed")
        if "adapter" in query or properties.keys() & {"adapter", "x-amzn-sagemaker-adapter-identifier"}:
            raise InvalidInput("adapters are not supported")
        if "model" in path:  # An unknown model is told before its body is judged.
            self._registry.versions(path["model"], path.get("version"))

        body = await read_body(request, self._settings.max_request_size)
        name, version = (
            path.get(part) or query.get(key) or properties.get(key) or body.fields.get(key)
            for part, key in (("model", "model_name"), ("version", "model_version"))
        )
        model = self._registry.choose(name, version)
        settings = model.settings
        defaults = lmi.ReplyDefaults(settings.output_formatter, settings.enable_streaming, settings.tgi_compat)
        renderer = lmi.parse(body.document, properties.get("accept", ""), defaults, secrets.randbits(SEED_BITS))
        generation = Generation(model, renderer, exchange_of(request.scope))
        return (
            self._deferred.start(generation) if properties.get("x-synchronous", "").lower() == "false" else generation
        )
