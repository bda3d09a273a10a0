"""The parameters of the management routes."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

from starlette.requests import Request

from rollserve_engine.schemas.request import InvalidRequest

from ...config.settings import value_types
from ...errors import BadRequest, InvalidInput
from ...http.body import read_bytes
from ...http.bounded_json import parse_json

Item = TypeVar("Item")

PAGE_SIZE = 100
MAX_NAME_LENGTH = 256
MAX_BODY_BYTES = 1 << 16
RESERVED_VERSIONS = ("invoke", "adapters")  # after /models/{model}/


async def read_parameters(request: Request, known: Collection[str] | None = None) -> dict[str, str]:
    """From the query and from a JSON body, which wins."""
    data = await read_bytes(request, MAX_BODY_BYTES)
    try:
        document = await parse_json(data) if data else {}
    except (InvalidInput, InvalidRequest) as error:
        raise BadRequest(str(error)) from error
    if not isinstance(document, dict) or any(isinstance(value, list | dict) for value in document.values()):
        raise BadRequest("the body must be a JSON object of strings, numbers and booleans")
    parameters = {**request.query_params, **{key: str(value) for key, value in document.items() if value is not None}}
    if known is not None and (unknown := sorted(parameters.keys() - known)):
        raise BadRequest(f"{unknown[0][:60]!r} is not a parameter; they are {', '.join(sorted(known))}")
    return parameters


def value_in(parameters: Mapping[str, str], name: str, kind: value_types.ValueType, default: Any = None) -> Any:
    try:
        return kind.parse(parameters[name].strip()) if parameters.get(name) else default
    except ValueError:
        raise BadRequest(f"`{name}` must be {kind.expected}, not {parameters[name][:60]!r}") from None


def name_in(parameters: Mapping[str, str], key: str) -> str | None:
    name = parameters.get(key) or None
    reserved = (".", "..", *(RESERVED_VERSIONS if key == "model_version" else ()))
    if name and (len(name) > MAX_NAME_LENGTH or "/" in name or not name.isprintable() or name in reserved):
        raise BadRequest(
            f"`{key}` must be at most {MAX_NAME_LENGTH} printable characters, without `/`, and usable in a path"
        )
    return name


def page_of(items: Sequence[Item], query: Mapping[str, str]) -> tuple[Sequence[Item], str | None]:
    """The page that is asked for, and the token of the next."""
    first = value_in(query, "next_page_token", value_types.COUNT, 0)
    end = first + min(PAGE_SIZE, value_in(query, "limit", value_types.POSITIVE, PAGE_SIZE))
    return items[first:end], str(end) if end < len(items) else None
