"""Builds the ASGI app: the list of APIs, and the guards before each route."""

from fnmatch import fnmatchcase
from typing import Literal

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from .api.anthropic.routes import AnthropicApi
from .api.audio.routes import AudioApi
from .api.dialect import Dialect
from .api.djl.routes import DjlApi
from .api.management.models import ManagementApi
from .api.monitoring import Monitoring, openapi
from .api.openai.responses.routes import ResponsesApi
from .api.openai.routes import OpenAiApi
from .api.retrieval.routes import RetrievalApi
from .api.sagemaker.routes import SageMakerApi
from .api.tgi.routes import TgiApi
from .console import routes as console
from .console.overview import Overview
from .errors import MethodNotAllowed, RouteNotFound, ServingError
from .http.context import RequestContextMiddleware, RouteGroup, Trace
from .http.error_rates import ErrorRates
from .http.guards import RequireKey, RequireSameOrigin
from .http.keyring import Keyring
from .http.paths import NormalizePath
from .http.responses import json_response
from .models.registry import Registry

DIALECTS: list[type[Dialect]] = [
    DjlApi,
    OpenAiApi,
    ResponsesApi,
    AnthropicApi,
    TgiApi,
    SageMakerApi,
    RetrievalApi,
    AudioApi,
]
HEALTH_PATHS, METRICS_PATHS = ("/ping", "/health"), ("/metrics", "/server/metrics")


def dialect_of(path: str) -> type[Dialect]:
    claims = {glob: dialect for dialect in DIALECTS for glob in dialect.paths if fnmatchcase(path, glob)}
    return claims[max(claims, key=lambda glob: len(glob.rstrip("*")))]


def _group_of(path: str) -> RouteGroup:
    if path in HEALTH_PATHS or path in METRICS_PATHS:
        return "health"
    if f"{path}/".startswith(f"{console.PATH}/"):
        return "console"
    return (
        "management"
        if path.startswith(("/models", "/adapters", "/server")) and not path.endswith("/invoke")
        else "inference"
    )


async def _preflight(request: Request) -> Response:
    """A CORS preflight, which a browser sends without the key."""
    return json_response({})


async def _no_route(request: Request, error: Exception) -> Response:
    path = request.scope["path"][:200]
    if isinstance(error, HTTPException) and error.status_code == 405:
        raise MethodNotAllowed(f"{path} does not take {request.method}")
    # A base URL often lacks its /v1, has it twice, or holds a whole route already.
    known = [route.path for route in request.app.routes if route.path != "/" and "{" not in route.path]
    meant = max((one for one in known if path.endswith(one) or one == f"/v1{path}"), key=len, default=None)
    hint = f"; did you mean {meant}? Check the base URL, and that a proxy removes its own prefix" if meant else ""
    raise RouteNotFound(f"there is no route {path} at this address{hint}")


def _guarded(route: Route, *guards: Middleware) -> Route:
    return Route(route.path, route.endpoint, methods=route.methods, middleware=guards)


class Apis:
    def __init__(self, registry: Registry, trace: Trace | None = None) -> None:
        self._settings = settings = registry.context.config.settings
        metrics, error_rates = registry.context.metrics, ErrorRates(settings)
        self._dialects = {dialect: dialect(registry, error_rates) for dialect in DIALECTS}
        self._keyring = None
        if settings.api_keys_file:
            self._keyring = Keyring(registry.context.config.home / settings.api_keys_file, settings, metrics)
            registry.in_background(self._keyring.watch(lambda: registry.stopping))
        api_key = "api_key" if settings.api_key or self._keyring else None
        has_own = settings.management_api_key or (self._keyring and not settings.api_key)
        self._key_names = {"inference": api_key, "management": "management_api_key" if has_own else api_key}
        id_headers = [settings.request_id_header_key, *(name for d in DIALECTS for name in d.request_id_headers)]
        self._middleware = [
            Middleware(
                RequestContextMiddleware, settings, metrics, error_rates, id_headers, _group_of, self._error, trace
            ),
            Middleware(NormalizePath, lambda path: _group_of(path) in ("inference", "health")),
        ]
        monitoring = Monitoring(registry, error_rates)
        self.common = [
            *(Route(path, monitoring.ping, methods=["GET", "POST"]) for path in HEALTH_PATHS),
            *(self._for_inference(Route(path, monitoring.metrics), named_keys=False) for path in METRICS_PATHS),
            Route("/openapi.json", openapi),
        ]
        routes = [route for dialect in self._dialects.values() for route in dialect.routes()]
        preflights = [Route(route.path, _preflight, methods=["OPTIONS"]) for route in routes]
        self.inference = [*map(self._for_inference, routes), *preflights]
        self.management = list(map(self._for_management, ManagementApi(registry).routes()))

        # What the console polls goes with the API whose data it is, behind the same guards.
        names = Route(f"{console.PATH}/names", OpenAiApi(registry, error_rates).list_models)
        self.overview = Overview(registry, error_rates)
        overview = Route(f"{console.PATH}/overview", self.overview.show)
        self._routes = {
            "inference": [*self.inference, self._for_inference(names)],
            "management": [*self.management, self._for_management(overview)],
        }

    def _for_inference(self, route: Route, *, named_keys: bool = True) -> Route:
        """The management key opens inference too. Without an `api_key` or named keys it is open to all."""
        settings, dialect = self._settings, dialect_of(route.path)
        keys = [key for key in (settings.api_key, settings.management_api_key) if key and self._key_names["inference"]]
        name = "api_key" if named_keys or settings.api_key else "management_api_key"
        guard = Middleware(RequireKey, keys, name, dialect.read_key, dialect.key_hint, self._keyring, named_keys)
        return _guarded(route, guard)

    def _for_management(self, route: Route) -> Route:
        name = self._key_names["management"]
        keys = [key] if name and (key := getattr(self._settings, name)) else []
        guard = Middleware(RequireKey, keys, name or "", keyring=self._keyring)
        return _guarded(route, Middleware(RequireSameOrigin, self._settings), guard)

    def _error(self, path: str, error: ServingError) -> Response:
        return self._dialects[dialect_of(path)].error_response(error)

    def app(self, *apis: Literal["inference", "management"]) -> ASGIApp:
        page = console.page_routes({api: self._key_names[api] for api in apis})
        routes = [*(route for api in apis for route in self._routes[api]), *self.common, *page]
        return Starlette(routes=routes, middleware=self._middleware, exception_handlers={HTTPException: _no_route})
