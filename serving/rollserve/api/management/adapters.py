"""DJL's routes for adapters."""

import asyncio
import contextlib
from dataclasses import replace

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...artifacts.locations import local_path
from ...config.settings import value_types
from ...errors import BadRequest, NotSaved, ServingError
from ...http.responses import json_response
from ...models.adapters import AdapterRegistry, Registration
from ...models.model import Model
from ...models.permissions import allowed_adapter
from ...models.registry import Registry
from ...models.state.records import SavedAdapter
from .parameters import name_in, page_of, read_parameters, value_in
from .saving import reply_when_saved

MAY_BE_SECRET = "a handler's parameters may be secrets, and are never saved"


class AdapterApi:
    """A route without a version is for every version of the model."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    def routes(self) -> list[Route]:
        return [
            route
            for path in ("/adapters", "/models/{model}/adapters")
            for route in (
                Route(path, self.list_adapters),
                Route(path, self.register, methods=["POST"]),
                Route(path + "/{adapter}", self.describe),
                Route(path + "/{adapter}", self.unregister, methods=["DELETE"]),
                Route(path + "/{adapter}/update", self.update, methods=["POST"]),
            )
        ]

    def _models(self, request: Request) -> list[Model]:
        name = request.path_params.get("model") or self._registry.default_name("/models/{model}/adapters")
        return self._registry.versions(name)

    async def _registries(self, request: Request) -> list[AdapterRegistry]:
        return await self._registries_of(self._models(request))

    async def _registries_of(self, models: list[Model]) -> list[AdapterRegistry]:
        for model in models:
            await model.spec()
        if found := [model.adapters for model in models if model.adapters]:
            return found
        raise BadRequest(models[0].why_no_adapters)

    async def _holders(self, request: Request) -> tuple[str, list[AdapterRegistry]]:
        name, tables = request.path_params["adapter"], await self._registries(request)
        return name, [table for table in tables if table.get(name)] or tables[:1]

    async def list_adapters(self, request: Request) -> Response:
        tables = await self._registries(request)
        entries = {entry.name: entry for table in tables for entry in table.listed}
        page, token = page_of(sorted(entries), request.query_params)
        document: dict[str, object] = {"nextPageToken": token, "adapters": [entries[name].document for name in page]}
        if lost := {name: cause for table in tables for name, cause in table.lost.items()}:
            document["notRestored"] = [{"name": name, "error": lost[name]} for name in sorted(lost)]
        return json_response(document)

    async def describe(self, request: Request) -> Response:
        name, holders = await self._holders(request)
        return json_response(holders[0].find(name).document)

    async def register(self, request: Request) -> Response:
        parameters, models = await read_parameters(request), self._models(request)
        tables = await self._registries_of(models)
        name, src = name_in(parameters, "name"), parameters.get("src")
        if not (name and src):
            raise BadRequest("`name` and `src` are required: what requests will call the adapter, and its directory")
        preload = value_in(parameters, "preload", value_types.BOOLEAN, True)
        pin = value_in(parameters, "pin", value_types.BOOLEAN, False)
        owners = [model.source.directory for model in self._registry.models if model.adapters in tables]
        folder = await asyncio.to_thread(allowed_adapter, src, self._registry.context.config, owners)
        entry = Registration(name, src, folder, preload, pin, _options(parameters))
        for done, table in enumerate(tables):
            try:
                await table.register(replace(entry))
            except ServingError:
                for earlier in tables[:done]:
                    await earlier.unregister(name)
                raise
        models = [model for model in models if model.adapters]
        for saved in filter(None, (model.saved for model in models)):
            saved.adapters.pop(name, None)
            if not entry.options:  # Without them it might answer otherwise, and nobody would know.
                path = local_path(src, self._registry.context.config.home)
                saved.adapters[name] = SavedAdapter(str(path), preload, pin)
        unsaved = f"the adapter {name} will not survive a restart: {MAY_BE_SECRET}" if entry.options else None
        return await reply_when_saved(self._registry, f"Adapter {name} registered", models, unsaved=unsaved)

    async def update(self, request: Request) -> Response:
        parameters, models = await read_parameters(request), self._models(request)
        name, holders = await self._holders(request)
        if parameters.get("src") not in (None, "", holders[0].find(name).src):
            raise BadRequest("`src` cannot change; unregister the adapter, and register it again")
        preload, pin = (value_in(parameters, key, value_types.BOOLEAN) for key in ("preload", "pin"))
        for table in holders:
            await table.update(name, preload, pin, _options(parameters))
        unsaved = None
        if options := _options(parameters):
            unsaved = f"{', '.join(sorted(options))[:200]} of {name} will not survive a restart: {MAY_BE_SECRET}"
        for model in models:
            if model.saved and model.adapters and (entry := model.adapters.get(name)):
                if (earlier := model.saved.adapters.get(name)) or entry.at_startup:
                    model.saved.adapters[name] = SavedAdapter(
                        earlier.src if earlier else None, entry.preload, entry.pin
                    )
                else:
                    unsaved = f"the adapter {name} will not survive a restart: {MAY_BE_SECRET}"
        return await reply_when_saved(self._registry, f"Adapter {name} updated", models, unsaved=unsaved)

    async def unregister(self, request: Request) -> Response:
        """Also one that is saved, and could not be restored."""
        name, models = request.path_params["adapter"], self._models(request)
        done = f"Adapter {name} unregistered"
        try:
            _, holders = await self._holders(request)
            holders[0].find(name)
        except ServingError:
            if not any(model.saved and name in model.saved.adapters for model in models):
                raise
        holders = [model.adapters for model in models if model.adapters and model.adapters.get(name)]
        for model in models:
            _forget(model, name)
        try:
            for table in holders:
                await table.unregister(name)
        except ServingError:  # The handler has failed, but the adapter is gone all the same.
            with contextlib.suppress(NotSaved):
                await reply_when_saved(self._registry, done)
            raise
        return await reply_when_saved(self._registry, done)


def _forget(model: Model, name: str) -> None:
    if model.saved:
        model.saved.adapters.pop(name, None)
        if model.adapters:
            model.adapters.lost.pop(name, None)
            if (entry := model.adapters.get(name)) and entry.at_startup:
                model.saved.removed_adapters.add(name)


def _options(parameters: dict[str, str]) -> dict[str, str]:
    return {key: value for key, value in parameters.items() if key not in ("name", "src", "preload", "pin")}
