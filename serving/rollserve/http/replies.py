"""The server's own documents, and its errors in each API's shape."""

import json
from typing import Any

from starlette.responses import Response

from rollserve_engine.schemas import openai
from rollserve_engine.schemas.rendering import to_json

from ..config.server_settings import ServerSettings
from ..errors import GenerationFailed, InvalidInput, ModelNotFound, ServingError, Unauthorized, Unavailable

RETRY_AFTER_SECONDS = 1


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def server_json(document: Any, status: int = 200) -> Response:
    return Response(json.dumps(_without_nulls(document), indent=2) + "\n", status, media_type="application/json")


def status_of(error: ServingError, settings: ServerSettings) -> int:
    return getattr(settings, error.status_setting) if error.status_setting else error.status


def error_reply(error: ServingError, path: str, settings: ServerSettings) -> Response:
    status = status_of(error, settings)
    message = str(error).encode(errors="replace").decode()
    if path.startswith("/v1/"):
        status = 400 if isinstance(error, InvalidInput) else 500 if isinstance(error, GenerationFailed) else status
        code = "model_not_found" if isinstance(error, ModelNotFound) else None
        document = openai.error_document(status, message, code, getattr(error, "parameter", None))
        reply = Response(to_json(document), status, media_type="application/json")
    elif isinstance(error, InvalidInput | GenerationFailed):
        reply = Response(to_json({"code": status, "error": message}) + "\n", status, media_type="application/json")
    else:
        reply = server_json({"code": status, "type": error.type, "message": message}, status)
    if isinstance(error, Unavailable):
        reply.headers["retry-after"] = str(RETRY_AFTER_SECONDS)
    if isinstance(error, Unauthorized):
        reply.headers["www-authenticate"] = "Bearer"
    return reply
