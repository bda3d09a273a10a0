"""/openapi.json."""

import json
from functools import cache
from importlib import metadata, resources

import yaml
from starlette.requests import Request
from starlette.responses import Response


@cache
def _document() -> str:
    document = yaml.safe_load(resources.files(__package__).joinpath("openapi.yaml").read_bytes())
    del document["x-shared"]  # It only holds YAML's anchors.
    document["info"]["version"] = metadata.version("rollserve")
    return json.dumps(document, indent=2) + "\n"


async def openapi(request: Request) -> Response:
    return Response(_document(), media_type="application/json")
