"""Checks a client's JSON schema, as far as that needs no compiler."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

from .fields import checked_text, show
from .request import InvalidRequest

MAX_SCHEMA_CHARACTERS = 200_000
MAX_SCHEMA_DEPTH = 64
ANY_OBJECT = '{"type":"object"}'

HOLD_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf"}
NAME_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
ENFORCED = {
    *("type", "enum", "const", "$ref", "required", "minProperties", "maxProperties", "minItems", "maxItems"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
ANNOTATIONS = {
    *("$schema", "$id", "id", "$anchor", "$comment", "title", "description", "default", "examples", "example"),
    *("deprecated", "readOnly", "writeOnly", "contentMediaType", "contentEncoding", "discriminator"),
}
# llguidance refuses these too, but does not say where they are.
UNSUPPORTED = {
    *("not", "if", "then", "else", "uniqueItems", "contains", "minContains", "maxContains", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
    *("$dynamicRef", "$recursiveRef"),
}


def read_schema(name: str, value: object, ignored: list[str]) -> str:
    """The schema as JSON. Keywords that JSON Schema does not have are added to `ignored`."""
    try:
        schema = json.loads(_bounded(name, value)) if isinstance(value, str) else value
        text = json.dumps({} if schema is True else schema, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
        json.loads(_bounded(name, text), parse_int=partial(_check_exact, name))
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"`{name}` is not valid JSON: {error}", name) from None
    if not text.startswith("{"):
        raise InvalidRequest(f"`{name}` must be a JSON schema, which is an object, not {show(schema)}", name)
    ignored += dict.fromkeys(f"{name}.{keyword}" for keyword in _unknown_keywords(name, schema, "#", 0))
    return text


def _bounded(name: str, text: str) -> str:
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise InvalidRequest(f"`{name}` has {len(text)} characters; the limit is {MAX_SCHEMA_CHARACTERS}", name)
    return checked_text(name, text)


def _check_exact(name: str, digits: str) -> None:
    """llguidance holds every number as a float."""
    if float(digits) != int(digits):
        raise InvalidRequest(f"`{name}` holds {digits[:60]}, which is too large to be enforced exactly", name)


def _unknown_keywords(name: str, schema: Any, place: str, depth: int) -> Iterator[str]:
    if depth > MAX_SCHEMA_DEPTH:
        raise InvalidRequest(f"`{name}` is nested more than {MAX_SCHEMA_DEPTH} deep, which is the limit", name)
    for keyword, value in schema.items() if isinstance(schema, dict) else ():
        if keyword in UNSUPPORTED:
            raise InvalidRequest(f"`{name}` has `{keyword}` at {show(place)}, which cannot be enforced", name)
        if keyword == "$ref" and not (isinstance(value, str) and value.startswith("#")):
            raise InvalidRequest(
                f"`{name}` refers to {show(value)}, but nothing is fetched: a `$ref` must begin with #", name
            )
        if keyword == "prefixItems" and ("additionalItems" in schema or isinstance(schema.get("items"), list)):
            raise InvalidRequest(
                f"`{name}` mixes two drafts at {show(place)}: after `prefixItems`, use one schema in `items`", name
            )
        for path, inner in _parts(keyword, value):
            yield from _unknown_keywords(name, inner, f"{place[-200:]}/{path}", depth + 1)
        known = any(keyword in group for group in (ENFORCED, HOLD_SCHEMAS, NAME_SCHEMAS, ANNOTATIONS))
        if not known or (keyword == "required" and not isinstance(value, list)):  # Draft 3 had a flag.
            yield keyword


def _parts(keyword: str, value: object) -> list[tuple[str, object]]:
    if keyword in NAME_SCHEMAS and isinstance(value, dict):
        return [(f"{keyword}/{key}", inner) for key, inner in value.items()]
    if keyword in HOLD_SCHEMAS and isinstance(value, list):
        return [(f"{keyword}/{index}", inner) for index, inner in enumerate(value)]
    return [(keyword, value)] if keyword in HOLD_SCHEMAS else []
