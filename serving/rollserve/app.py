"""Puts the routes together, each behind its guards."""

from typing import Literal

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from .api.djl.routes import InferenceApi
from .api.management.models import ManagementApi
from .api.monitoring import Monitoring
from .api.openai.routes import OpenAiApi
from .api.openapi import openapi
from .api.sagemaker.routes import SageMakerApi
from .api.tgi.routes import TgiApi
from .console import routes as console
from .console.overview import Overview
from .errors import MethodNotAllowed, RouteNotFound
from .http.context import RequestContextMiddleware
from .http.error_rates import ErrorRates
from .http.guards import RefuseForeignPages, RequireKey
from .http.replies import server_json
from .models.registry import Registry


async def _preflight(request: Request) -> Response:
    """A browser sends it without the key."""
    return server_json({})


async def _no_route(request: Request, error: Exception) -> Response:
    path = request.scope["path"][:200]
    if isinstance(error, HTTPException) and error.status_code == 405:
        raise MethodNotAllowed(f"{path} does not take {request.method}")
    raise RouteNotFound(f"there is no route {path} at this address")


def _guarded(routes: list[Route], *guards: Middleware) -> list[Route]:
    return [Route(route.path, route.endpoint, methods=route.methods, middleware=guards) for route in routes]


class Apis:
    def __init__(self, registry: Registry) -> None:
        self._context = registry.context
        self._settings = settings = registry.context.config.settings
        self._error_rates = ErrorRates(settings)
        monitoring = Monitoring(registry, self._error_rates)

        # The management key opens everything; without an `api_key`, inference is open anyway.
        inference_key = Middleware(
            RequireKey, [settings.api_key, settings.api_key and settings.management_api_key], "api_key"
        )
        key_name = "management_api_key" if settings.management_api_key else "api_key"
        management_key = Middleware(RequireKey, [getattr(settings, key_name)], key_name)

        apis = (
            InferenceApi(registry, self._error_rates),
            openai := OpenAiApi(registry),
            TgiApi(registry),
            SageMakerApi(registry),
        )
        generating = [route for api in apis for route in api.routes()]
        metrics = [Route(path, monitoring.metrics) for path in ("/metrics", "/server/metrics")]
        health = [Route(path, monitoring.ping, methods=["GET", "POST"]) for path in ("/ping", "/health")]
        self.common = [*health, Route("/openapi.json", openapi), *_guarded(metrics, inference_key)]
        self.inference = _guarded(generating, inference_key) + [
            Route(route.path, _preflight, methods=["OPTIONS"]) for route in generating
        ]
        managing = Middleware(RefuseForeignPages, settings), management_key
        self.management = _guarded(ManagementApi(registry).routes(), *managing)

        # What the console polls goes with the API whose data it is, behind the same guards.
        names = Route(f"{console.PATH}/names", openai.list_models)
        overview = Route(f"{console.PATH}/overview", Overview(registry, self._error_rates).show)
        self._routes = {
            "inference": self.inference + _guarded([names], inference_key),
            "management": self.management + _guarded([overview], *managing),
        }
        self._key_names = {
            "inference": "api_key" if settings.api_key else None,
            "management": key_name if getattr(settings, key_name) else None,
        }

    def app(self, *apis: Literal["inference", "management"]) -> ASGIApp:
        routes = [route for api in apis for route in self._routes[api]]
        page = console.page_routes({api: self._key_names[api] for api in apis})
        envelope = Middleware(RequestContextMiddleware, self._settings, self._context.metrics, self._error_rates)
        return Starlette(
            routes=[*routes, *self.common, *page], middleware=[envelope], exception_handlers={HTTPException: _no_route}
        )
