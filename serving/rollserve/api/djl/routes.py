"""DJL's inference routes, and its errors, which are also those of every path that no other dialect claims."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...config.settings.server import ServerSettings
from ...errors import GenerationFailed, InvalidInput, ServingError
from ...http.error_rates import ErrorRates
from ...http.responses import ModelResponse, compact_json_response, json_response
from ...models.model import Model
from ...models.registry import Registry
from ..dialect import Dialect
from ..inference import InferenceRequest
from ..sessions import named_session
from .batch_transform import TransformResponse, is_transform
from .deferred import DeferredResults
from .parsing import read_request, submit_any
from .sessions import TrackedResponse, open_or_close

ANY_METHOD = ["GET", "POST", "PUT", "PATCH", "DELETE"]


async def invoke_model(model: Model, inference: InferenceRequest, settings: ServerSettings) -> ModelResponse:
    plan = (await model.spec()).plan
    if answered := await open_or_close(model, inference):
        return answered
    if is_transform(inference.body, settings.sagemaker_batch, plan.has_own_handler):
        return TransformResponse(model, inference)
    response = await submit_any(model, inference)
    if model.sessions and plan.has_own_handler:
        return TrackedResponse(response, model.sessions, named_session(inference.properties))
    return response


class DjlApi(Dialect):
    paths = ("*",)

    def __init__(self, registry: Registry, error_rates: ErrorRates) -> None:
        super().__init__(registry, error_rates)
        self._deferred = DeferredResults(self.settings, error_rates, self.error_response)

    def routes(self) -> list[Route]:
        paths = ("/invocations", "/predictions/{model}", "/predictions/{model}/{version}", "/models/{model}/invoke")
        return [Route(path, self.invoke, methods=["POST"] if path.endswith("invoke") else ANY_METHOD) for path in paths]

    @staticmethod
    def render_error(error: ServingError, status: int, message: str) -> Response:
        if isinstance(error, InvalidInput | GenerationFailed):
            return compact_json_response({"code": status, "error": message}, status)
        return json_response({"code": status, "type": error.type, "message": message}, status)

    async def invoke(self, request: Request) -> Response:
        path, query = request.path_params, request.query_params
        if "model" in path:  # Report an unknown model before any fault in the body.
            self.registry.versions(path["model"], path.get("version"))
        inference = await read_request(request, self.settings)
        properties = inference.properties
        if token := properties.get("x-starting-token"):
            return self._deferred.poll(token, properties.get("x-max-items"), inference.context.key_name)
        name, version = (
            path.get(part) or query.get(key) or properties.get(key) or inference.body.form_value(key)
            for part, key in (("model", "model_name"), ("version", "model_version"))
        )
        response = await invoke_model(self.registry.choose(name, version), inference, self.settings)
        return self._deferred.start(response) if properties.get("x-synchronous", "").lower() == "false" else response
