"""DJL's management routes."""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import replace

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...artifacts.locations import Source
from ...config.properties import ConfigError, Entry
from ...config.settings import value_types
from ...errors import BadRequest, ServingError, Unavailable
from ...http.responses import json_response
from ...models.bounds import Bounds
from ...models.model import Health, Model, Origin
from ...models.permissions import allowed_source
from ...models.registry import Registry
from ...planning.placement import Device, choose_devices
from ...urls import hide_credentials
from .adapters import AdapterApi
from .descriptions import describe, summarize
from .parameters import name_in, page_of, read_parameters, value_in

log = logging.getLogger("rollserve.model")

MAX_WORKERS = 1024
SCALING_PARAMETERS = {"min_worker", "max_worker", "device", "synchronous"}
OWN_PARAMETERS = {"url", "model_name", "model_version", "synchronous"}
# Registration parameters, and the model keys that they set. Any other is refused: a key such as option.env runs code.
MODEL_KEYS = ("engine", "batch_size", "max_batch_delay", "max_idle_time", "job_queue_size", "min_worker", "max_worker")
SETTING_PARAMETERS = {"device": "load_on_devices"} | {key: key for key in MODEL_KEYS}


def _bounds(parameters: Mapping[str, str]) -> Bounds:
    min_workers = value_in(parameters, "min_worker", value_types.COUNT)
    max_workers = value_in(parameters, "max_worker", value_types.POSITIVE)
    if not (min_workers or 0) <= (max_workers or MAX_WORKERS) <= MAX_WORKERS:
        raise BadRequest(f"min_worker must be at most max_worker, and both at most {MAX_WORKERS}")
    return Bounds(min_workers, max_workers)


async def _scale_in_background(model: Model, asked: Mapping[Device, Bounds]) -> None:
    try:
        await model.scale(asked)
    except ServingError as error:
        log.error("%s could not be scaled, and keeps its old bounds: %s", model.title, error)


class ManagementApi:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._config = registry.context.config

    def routes(self) -> list[Route]:
        routes = [
            *AdapterApi(self._registry).routes(),  # before `adapters` can be taken for a version
            Route("/models", self.list_models),
            Route("/models", self.register, methods=["POST"]),
            Route("/server/logging", self.set_log_level, methods=["GET", "POST", "PUT"]),
        ]
        for path in ("/models/{model}", "/models/{model}/{version}"):
            routes += [
                Route(path, self.describe),
                Route(path, self.scale, methods=["PUT"]),
                Route(path, self.unregister, methods=["DELETE"]),
            ]
        return routes

    def _models(self, request: Request) -> list[Model]:
        return self._registry.versions(request.path_params["model"], request.path_params.get("version"))

    async def list_models(self, request: Request) -> Response:
        page, token = page_of(self._registry.models, request.query_params)
        return json_response({"nextPageToken": token, "models": [summarize(model) for model in page]})

    async def describe(self, request: Request) -> Response:
        models, details = self._models(request), value_in(request.query_params, "details", value_types.BOOLEAN)
        if self._config.settings.sagemaker_multi_model and not details:
            return json_response({"modelName": models[0].name, "modelUrl": models[0].source.url})
        return json_response([describe(model) for model in models])

    async def register(self, request: Request) -> Response:
        parameters = await read_parameters(request, {*OWN_PARAMETERS, *SETTING_PARAMETERS})
        _bounds(parameters)
        synchronous = value_in(parameters, "synchronous", value_types.BOOLEAN, True)
        try:
            # A missing GPU is an error here. Only one that a properties file names falls back on the CPU.
            if listing := value_in(parameters, "device", value_types.DEVICES):
                choose_devices(listing, len(self._registry.context.launcher.gpus), 1)
            source = await asyncio.to_thread(self._source, parameters)
            model = self._registry.add(source, Origin.API, await self._registry.context.planner_for(source))
        except ConfigError as error:
            raise BadRequest(str(error)) from error
        if not synchronous:
            self._registry.in_background(model.load())
            return json_response({"status": f'Model "{model.name}" registration scheduled.'}, 202)
        try:
            await model.load()
        except ServingError:
            await self._registry.remove(model)
            raise
        return json_response({"status": f'Model "{model.name}" registered.'})

    def _source(self, parameters: dict[str, str]) -> Source:
        url = parameters.get("url")
        if not url:
            raise BadRequest("`url` is required: a model's directory, archive, GGUF file, hub id or URL")
        try:
            source = allowed_source(url, self._config)
        except (ValueError, OSError, RuntimeError) as error:  # a NUL, a name too long, a loop of links
            raise BadRequest(f"`url` is not a usable path: {type(error).__name__}") from error
        overrides = [
            Entry(key, parameters[name], f"the parameter `{name}`")
            for name, key in SETTING_PARAMETERS.items()
            if parameters.get(name)
        ]
        name, version = name_in(parameters, "model_name") or source.name, name_in(parameters, "model_version")
        if self._config.settings.sagemaker_multi_model:  # SageMaker knows a model by the URL that it gave.
            source = replace(source, url=hide_credentials(url))
        return replace(source, name=name, version=version, overrides=(*source.overrides, *overrides))

    async def scale(self, request: Request) -> Response:
        parameters = await read_parameters(request, SCALING_PARAMETERS)
        models, bounds = self._models(request), _bounds(parameters)
        listing = value_in(parameters, "device", value_types.DEVICES)
        synchronous = value_in(parameters, "synchronous", value_types.BOOLEAN, True)
        for model in models:
            if model.health in (Health.PENDING, Health.FAILED):
                raise Unavailable(f"model {model.title} is {model.health}, and cannot be scaled")
        changes = [(model, dict.fromkeys(self._devices(model, listing), bounds)) for model in models]
        for model, asked in changes:
            if synchronous:
                await model.scale(asked)
            else:
                self._registry.in_background(_scale_in_background(model, asked))
        lower, upper = -1 if bounds.min_workers is None else bounds.min_workers, bounds.max_workers or -1
        counts = f"min workers:{lower} max workers:{upper}"
        outcome, status = ("scaled", 200) if synchronous else ("scaling scheduled", 202)
        message = f'Workflow "{models[0].name}" worker {outcome}. New Worker configuration {counts}'
        return json_response({"status": message}, status)

    def _devices(self, model: Model, listing: str | None) -> list[Device]:
        if not listing:
            return [group.device for group in model.pool.groups]
        try:
            return choose_devices(listing, len(self._registry.context.launcher.gpus), model.settings.degree)
        except ConfigError as error:
            raise BadRequest(str(error)) from error

    async def unregister(self, request: Request) -> Response:
        models = self._models(request)
        await asyncio.gather(*map(self._registry.remove, models))
        return json_response({"status": f'Model or workflow "{models[0].name}" unregistered'})

    async def set_log_level(self, request: Request) -> Response:
        level = value_in(request.query_params, "level", value_types.LOG_LEVEL, "info")
        logging.getLogger("rollserve").setLevel(level.upper())
        return json_response({"status": "OK"})
