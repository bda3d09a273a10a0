"""The base class of an inference API. `app.DIALECTS` lists the subclasses."""

from abc import ABC, abstractmethod
from typing import ClassVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rollserve_engine.schemas.fields import Fields

from ..errors import GenerationFailed, InvalidInput, RateLimited, ServingError, Unauthorized, Unavailable
from ..http.body import Body, read_bytes
from ..http.context import context_of, status_of
from ..http.error_rates import ErrorRates
from ..http.guards import bearer_token, named_key
from ..models.model import Model
from ..models.profile import Kind
from ..models.registry import Registry
from .inference import InferenceRequest, properties_of
from .selection import ADAPTER_FIELD, choose_model, served_names

RETRY_AFTER_SECONDS = 1


def usual_status(error: ServingError, status: int) -> int:
    """DJL's 424 stands for both a bad input and a failed generation, which most APIs tell apart."""
    return 400 if isinstance(error, InvalidInput) else 500 if isinstance(error, GenerationFailed) else status


class Dialect(ABC):
    """Declares routes and shapes errors. A route hands `inference.generate` a parser, which gives a `Renderer`."""

    # Glob patterns of the paths, known or not, that get its errors and its way of sending a key. The longest wins.
    paths: ClassVar[tuple[str, ...]]
    request_id_headers: ClassVar[tuple[str, ...]] = ()
    read_key = staticmethod(bearer_token)  # finds the API key in the headers
    key_hint: ClassVar[str] = ""  # tells a client without a key what else `read_key` accepts

    def __init__(self, registry: Registry, error_rates: ErrorRates) -> None:
        self._registry, self.error_rates = registry, error_rates
        self.settings = registry.context.config.settings

    @property
    def registry(self) -> Registry:
        """With only the models of the request's key, so that no route can serve or name another."""
        key = named_key.get()
        return self._registry.only(lambda model: key.allows(served_names(model))) if key else self._registry

    @abstractmethod
    def routes(self) -> list[Route]: ...

    @staticmethod
    @abstractmethod
    def render_error(error: ServingError, status: int, message: str) -> Response:
        """`status` is DJL's, which a dialect may translate."""

    def error_response(self, error: ServingError) -> Response:
        message = str(error).encode(errors="replace").decode()
        response = self.render_error(error, status_of(error, self.settings), message)
        if isinstance(error, Unavailable):
            response.headers["retry-after"] = str(RETRY_AFTER_SECONDS)
        if isinstance(error, RateLimited):
            response.headers["retry-after"] = str(error.retry_after)
        if isinstance(error, Unauthorized):
            response.headers["www-authenticate"] = "Bearer"
        return response

    async def read_json(self, request: Request, kind: Kind | None = None) -> tuple[Model, InferenceRequest]:
        """For an API whose body is JSON, with a `model` field that names a model or an adapter."""
        body = Body(await read_bytes(request, self.settings.max_request_size))
        model, adapter = choose_model(self.registry, Fields("the body", await body.document()).text("model"), kind)
        properties = properties_of(request, self.settings)
        query = [pair for pair in request.query_params.multi_items() if pair[0] == ADAPTER_FIELD]
        return model, InferenceRequest(body, context_of(request.scope), properties, query, adapter_as_model=adapter)
