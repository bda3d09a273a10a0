"""DJL's routes for adapters."""

import asyncio
from dataclasses import replace

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...config.settings import value_types
from ...errors import BadRequest, ServingError
from ...http.responses import json_response
from ...models.adapters import AdapterRegistry, Registration
from ...models.permissions import allowed_adapter
from ...models.registry import Registry
from .parameters import name_in, page_of, read_parameters, value_in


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

    async def _registries(self, request: Request) -> list[AdapterRegistry]:
        name = request.path_params.get("model") or self._registry.default_name("/models/{model}/adapters")
        models = self._registry.versions(name)
        for model in models:
            await model.spec()
        if found := [model.adapters for model in models if model.adapters]:
            return found
        raise BadRequest(models[0].why_no_adapters)

    async def _holders(self, request: Request) -> tuple[str, list[AdapterRegistry]]:
        name, tables = request.path_params["adapter"], await self._registries(request)
        return name, [table for table in tables if table.get(name)] or tables[:1]

    async def list_adapters(self, request: Request) -> Response:
        entries = {entry.name: entry for table in await self._registries(request) for entry in table.listed}
        page, token = page_of(sorted(entries), request.query_params)
        return json_response({"nextPageToken": token, "adapters": [entries[name].document for name in page]})

    async def describe(self, request: Request) -> Response:
        name, holders = await self._holders(request)
        return json_response(holders[0].find(name).document)

    async def register(self, request: Request) -> Response:
        parameters, tables = await read_parameters(request), await self._registries(request)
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
        return json_response({"status": f"Adapter {name} registered"})

    async def update(self, request: Request) -> Response:
        parameters, (name, holders) = await read_parameters(request), await self._holders(request)
        if parameters.get("src") not in (None, "", holders[0].find(name).src):
            raise BadRequest("`src` cannot change; unregister the adapter, and register it again")
        preload, pin = (value_in(parameters, key, value_types.BOOLEAN) for key in ("preload", "pin"))
        for table in holders:
            await table.update(name, preload, pin, _options(parameters))
        return json_response({"status": f"Adapter {name} updated"})

    async def unregister(self, request: Request) -> Response:
        name, holders = await self._holders(request)
        for table in holders:
            await table.unregister(name)
        return json_response({"status": f"Adapter {name} unregistered"})


def _options(parameters: dict[str, str]) -> dict[str, str]:
    return {key: value for key, value in parameters.items() if key not in ("name", "src", "preload", "pin")}
