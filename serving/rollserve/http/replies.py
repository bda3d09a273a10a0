"""The server's own documents, and its errors in each API's shape."""

import json
from typing import Any

from starlette.responses import Response

from rollserve_engine.schemas import openai, tgi
from rollserve_engine.schemas.rendering import to_json

from ..config.settings.server import ServerSettings
from ..errors import (
    GenerationFailed,
    InvalidInput,
    ModelError,
    ModelNotFound,
    QueueFull,
    RouteNotFound,
    ServingError,
    TooLarge,
    Unauthorized,
    Unavailable,
)
from .reasons import Explained

RETRY_AFTER_SECONDS = 1
TGI_PATHS = {"/generate": False, "/generate_stream": True, "/": None}  # whether each streams


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def server_json(document: Any, status: int = 200) -> Response:
    return Response(json.dumps(_without_nulls(document), indent=2) + "\n", status, media_type="application/json")


def status_of(error: ServingError, settings: ServerSettings) -> int:
    return getattr(settings, error.status_setting) if error.status_setting else error.status


def _compact(document: Any, status: int) -> Response:
    return Response(to_json(document) + "\n", status, media_type="application/json")


def _djl_error(error: ServingError, status: int, message: str) -> Response:
    if isinstance(error, InvalidInput | GenerationFailed):
        return _compact({"code": status, "error": message}, status)
    return server_json({"code": status, "type": error.type, "message": message}, status)


def _openai_error(error: ServingError, status: int, message: str) -> Response:
    status = 400 if isinstance(error, InvalidInput) else 500 if isinstance(error, GenerationFailed) else status
    code = "model_not_found" if isinstance(error, ModelNotFound) else None
    return _compact(openai.error_document(status, message, code, getattr(error, "parameter", None)), status)


def _tgi_error(error: ServingError, status: int, message: str) -> Response:
    status = 422 if isinstance(error, InvalidInput) else 429 if isinstance(error, QueueFull) else status
    return _compact(tgi.error_document(status, message), status)


def _aws_error(error: ServingError, status: int, message: str) -> Response:
    """boto3 picks the exception's class by a header."""
    if isinstance(error, ModelNotFound | RouteNotFound | TooLarge | Unauthorized):
        kind = "AccessDeniedException" if isinstance(error, Unauthorized) else "ValidationError"
        reply = _compact({"Message": message}, 403 if isinstance(error, Unauthorized) else 400)
    else:
        if isinstance(error, ModelError):
            status, original = error.original_status, message
        else:
            original = bytes(_djl_error(error, status, message).body).decode()
        whose = "client" if status < 500 else "server"
        summary = f'Received {whose} error ({status}) from primary with message "{original.strip()}".'
        kind = "ModelError"
        reply = _compact({"Message": summary, "OriginalStatusCode": status, "OriginalMessage": original}, 424)
    reply.headers["x-amzn-errortype"] = kind
    reply.status_code = Explained(reply.status_code, message)  # LiteLLM drops the body.
    return reply


def error_reply(error: ServingError, path: str, settings: ServerSettings) -> Response:
    by_prefix = {"/v1/": _openai_error, "/endpoints/": _aws_error}
    shape = next((shape for prefix, shape in by_prefix.items() if path.startswith(prefix)), _djl_error)
    reply = (_tgi_error if path in TGI_PATHS else shape)(
        error, status_of(error, settings), str(error).encode(errors="replace").decode()
    )
    if isinstance(error, Unavailable):
        reply.headers["retry-after"] = str(RETRY_AFTER_SECONDS)
    if isinstance(error, Unauthorized):
        reply.headers["www-authenticate"] = "Bearer"
    return reply
