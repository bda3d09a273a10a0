"""DJL's management routes."""

import asyncio
import contextlib
import logging
from collections.abc import Mapping
from dataclasses import replace

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...config.properties import ConfigError
from ...config.settings import value_types
from ...errors import BadRequest, LoadFailed, NotSaved, ServingError, Unavailable
from ...http.responses import json_response
from ...models.bounds import MAX_WORKERS, Bounds
from ...models.model import Health, Model, Origin
from ...models.registration import SETTING_PARAMETERS, ModelRegistration
from ...models.registry import Registry
from ...models.state.records import SavedModel
from ...planning.placement import Device, choose_devices
from ...urls import hide_credentials
from .adapters import AdapterApi
from .descriptions import describe, summarize
from .parameters import name_in, page_of, read_parameters, value_in
from .saving import reply_when_saved

log = logging.getLogger("rollserve.model")

SCALING_PARAMETERS = {"min_worker", "max_worker", "device", "synchronous"}
OWN_PARAMETERS = {"url", "model_name", "model_version", "synchronous"}


def _bounds(parameters: Mapping[str, str]) -> Bounds:
    min_workers = value_in(parameters, "min_worker", value_types.COUNT)
    max_workers = value_in(parameters, "max_worker", value_types.POSITIVE)
    if not (min_workers or 0) <= (max_workers or MAX_WORKERS) <= MAX_WORKERS:
        raise BadRequest(f"min_worker must be at most max_worker, and both at most {MAX_WORKERS}")
    return Bounds(min_workers, max_workers)


def _registration(parameters: Mapping[str, str]) -> ModelRegistration:
    if not (url := parameters.get("url")):
        raise BadRequest("`url` is required: a model's directory, archive, GGUF file, hub id or URL")
    return ModelRegistration(url, {name: parameters[name] for name in SETTING_PARAMETERS if parameters.get(name)})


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
        registry, state = self._registry, self._registry.state
        synchronous = value_in(parameters, "synchronous", value_types.BOOLEAN, True)
        try:
            # A missing GPU is an error here. Only one that a properties file names falls back on the CPU.
            if listing := value_in(parameters, "device", value_types.DEVICES):
                choose_devices(listing, len(self._registry.context.launcher.gpus), 1)
            given = _registration(parameters)
            name, version = name_in(parameters, "model_name"), name_in(parameters, "model_version")
            source = await asyncio.to_thread(given.source, name, version, self._config)
            if self._config.settings.sagemaker_multi_model:  # SageMaker knows a model by the URL that it gave.
                source = replace(source, url=hide_credentials(given.url))
            saved = SavedModel() if state and not state.holds_secret(given.url) else None
            model = registry.add(source, Origin.API, await registry.context.planner_for(source), saved)
        except ConfigError as error:
            raise BadRequest(str(error)) from error
        if synchronous:
            try:
                await model.load()
            except ServingError:
                await registry.remove(model)
                raise
        else:
            registry.in_background(model.load())
        if state and saved and registry.is_listed(model):
            state.registered(source, given, saved)
        outcome, status = ("registered", 200) if synchronous else ("registration scheduled", 202)
        return await reply_when_saved(registry, f'Model "{model.name}" {outcome}.', [model], status=status)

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
                await self._scale(model, asked)
            else:
                self._registry.in_background(self._scale_in_background(model, asked))
                if model.saved:
                    model.saved.bounds = model.bounds_after(asked)
        lower, upper = -1 if bounds.min_workers is None else bounds.min_workers, bounds.max_workers or -1
        counts = f"min workers:{lower} max workers:{upper}"
        outcome, status = ("scaled", 200) if synchronous else ("scaling scheduled", 202)
        message = f'Workflow "{models[0].name}" worker {outcome}. New Worker configuration {counts}'
        return await reply_when_saved(self._registry, message, models, status=status)

    async def _scale(self, model: Model, asked: Mapping[Device, Bounds]) -> None:
        state = self._registry.state
        try:
            await model.scale(asked)
        except LoadFailed:
            if state and model.saved:  # They may have been saved with a 202, or along with another change.
                model.saved.bounds = dict(model.scaled)
                with contextlib.suppress(NotSaved):
                    await state.save(f"{model.title} keeps its old bounds")
            raise
        if model.saved:
            model.saved.bounds = dict(model.scaled)

    async def _scale_in_background(self, model: Model, asked: Mapping[Device, Bounds]) -> None:
        try:
            await self._scale(model, asked)
        except ServingError as error:
            log.error("%s could not be scaled, and keeps its old bounds: %s", model.title, error)

    def _devices(self, model: Model, listing: str | None) -> list[Device]:
        if not listing:
            return [group.device for group in model.pool.groups]
        try:
            return choose_devices(listing, len(self._registry.context.launcher.gpus), model.settings.degree)
        except ConfigError as error:
            raise BadRequest(str(error)) from error

    async def unregister(self, request: Request) -> Response:
        models = self._models(request)
        if state := self._registry.state:
            for model in models:
                self._registry.unlist(model)
                state.removed(model.source, was_registered=model.origin is Origin.API)
        draining = asyncio.gather(*map(self._registry.remove, models))
        try:  # It is saved at once, since its requests may take long to finish.
            return await reply_when_saved(self._registry, f'Model or workflow "{models[0].name}" unregistered')
        finally:
            await draining

    async def set_log_level(self, request: Request) -> Response:
        level = value_in(request.query_params, "level", value_types.LOG_LEVEL, "info")
        logging.getLogger("rollserve").setLevel(level.upper())
        return json_response({"status": "OK"})
