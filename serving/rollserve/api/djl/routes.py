"""DJL's inference routes."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...config.settings.server import ServerSettings
from ...errors import BadRequest
from ...http.body import read_body
from ...http.context import context_of
from ...http.error_rates import ErrorRates
from ...http.streaming import ModelResponse
from ...models.model import Model
from ...models.registry import Registry
from ..batch_transform import TransformResponse, is_transform
from ..submission import Submission, custom_attributes, submit
from .deferred import DeferredResults

ANY_METHOD = ["GET", "POST", "PUT", "PATCH", "DELETE"]


def properties_of(request: Request, settings: ServerSettings) -> dict[str, str]:
    properties = dict(request.headers)
    properties |= {name.lower(): value for name, value in custom_attributes(properties).items()}
    if settings.api_key:  # It is ours, and a handler might log it.
        properties.pop("authorization", None)
    if "handler" in properties and not settings.allow_request_handler_override:
        raise BadRequest("the `handler` header is not allowed (ALLOW_REQUEST_HANDLER_OVERRIDE)")
    return properties


async def read_submission(request: Request, settings: ServerSettings) -> Submission:
    properties = properties_of(request, settings)
    body = await read_body(request, settings.max_request_size)
    return Submission(body, context_of(request.scope), properties, request.query_params.multi_items())


async def answer_invocation(model: Model, submission: Submission, settings: ServerSettings) -> ModelResponse:
    plan = (await model.spec()).plan
    if is_transform(submission.body, settings.sagemaker_batch, plan.has_own_handler):
        return TransformResponse(model, submission)
    return await submit(model, submission)


class InferenceApi:
    def __init__(self, registry: Registry, error_rates: ErrorRates) -> None:
        self._registry = registry
        self._settings = registry.context.config.settings
        self._deferred = DeferredResults(self._settings, error_rates)

    def routes(self) -> list[Route]:
        paths = ("/invocations", "/predictions/{model}", "/predictions/{model}/{version}", "/models/{model}/invoke")
        return [Route(path, self.invoke, methods=["POST"] if path.endswith("invoke") else ANY_METHOD) for path in paths]

    async def invoke(self, request: Request) -> Response:
        path, query = request.path_params, request.query_params
        if "model" in path:  # An unknown model is told before its body is judged.
            self._registry.versions(path["model"], path.get("version"))
        submission = await read_submission(request, self._settings)
        properties = submission.properties
        if token := properties.get("x-starting-token"):
            return self._deferred.poll(token, properties.get("x-max-items"))
        name, version = (
            path.get(part) or query.get(key) or properties.get(key) or submission.body.form_value(key)
            for part, key in (("model", "model_name"), ("version", "model_version"))
        )
        answer = await answer_invocation(self._registry.choose(name, version), submission, self._settings)
        return self._deferred.start(answer) if properties.get("x-synchronous", "").lower() == "false" else answer
