"""Checks a client's JSON schema, as far as that needs no compiler."""

import contextlib
import json
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any
from urllib.parse import unquote

from .fields import checked_text, show
from .request import InvalidRequest

MAX_SCHEMA_CHARACTERS = 200_000
MAX_SCHEMA_DEPTH = 64
_MAX_BRANCHES = 32  # that are looked at for one property's types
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
FORMATS = {"date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"}
# pydantic's UUID1 to UUID8, which reject any other version.
UUID_PATTERNS = {
    f"uuid{version}": f"^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{version}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
    for version in range(1, 9)
}


def read_schema(name: str, value: object, ignored: list[str]) -> str:
    """The schema as JSON, less what constrains nothing. Unknown keywords and formats are added to `ignored`."""
    try:
        given = json.loads(_bounded(name, value)) if isinstance(value, str) else value
        text = _to_json({} if given is True else given)
        schema = json.loads(_bounded(name, text), parse_int=partial(_exact, name))  # a copy, which may be changed
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"`{name}` is not valid JSON: {error}", name) from None
    if not isinstance(schema, dict):
        raise InvalidRequest(f"`{name}` must be a JSON schema, which is an object, not {show(schema)}", name)
    ignored += dict.fromkeys(f"{name}.{keyword}" for keyword in _simplify(name, schema, "#", 0))
    return _to_json(schema)


def _to_json(schema: object) -> str:
    return json.dumps(schema, ensure_ascii=False, separators=(",", ":"), allow_nan=False)


def _bounded(name: str, text: str) -> str:
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise InvalidRequest(f"`{name}` has {len(text)} characters; the limit is {MAX_SCHEMA_CHARACTERS}", name)
    return checked_text(name, text)


def _exact(name: str, digits: str) -> int:
    """llguidance holds every number as a float."""
    if float(digits) != int(digits):
        raise InvalidRequest(f"`{name}` holds {digits[:60]}, which is too large to be enforced exactly", name)
    return int(digits)


def _allows_all(schema: object, *always_true: tuple[str, object]) -> bool:
    return schema is True or (
        isinstance(schema, dict) and all(item[0] in ANNOTATIONS or item in always_true for item in schema.items())
    )


def _constrains_nothing(keyword: str, schema: dict[str, Any]) -> bool:
    """For the keywords that cannot be enforced. Schema generators write many of them at their defaults."""
    value = schema[keyword]
    match keyword:
        case "uniqueItems":
            return value is False or schema.get("maxItems") in (0, 1)
        case "not":
            return value is False
        case "propertyNames":
            return _allows_all(value, ("type", "string"), ("minLength", 0))
        case "unevaluatedItems" | "unevaluatedProperties":
            return _allows_all(value)
        case "if" | "then" | "else":
            return "if" not in schema or all(_allows_all(schema.get(branch, True)) for branch in ("then", "else"))
        case "contains" | "minContains" | "maxContains":
            return "contains" not in schema or (schema.get("minContains") == 0 and "maxContains" not in schema)
        case "dependencies" | "dependentRequired" | "dependentSchemas":
            return isinstance(value, dict) and all(one == [] or _allows_all(one) for one in value.values())
    return False


def _simplify_format(schema: dict[str, Any]) -> Iterator[str]:
    """In JSON Schema a format that the validator does not know is an annotation."""
    name = schema.get("format")
    if not isinstance(name, str) or name in FORMATS:
        return
    del schema["format"]
    if name not in UUID_PATTERNS:
        yield "format"
    elif "pattern" in schema:
        schema["format"] = "uuid"
    else:
        schema["pattern"] = UUID_PATTERNS[name]


def _simplify(name: str, schema: Any, place: str, depth: int) -> Iterator[str]:
    """Checks the schema and changes it in place. Gives the keywords that have no effect."""
    if depth > MAX_SCHEMA_DEPTH:
        raise InvalidRequest(f"`{name}` is nested more than {MAX_SCHEMA_DEPTH} deep, which is the limit", name)
    if not isinstance(schema, dict):
        return
    for keyword in [keyword for keyword in schema if _constrains_nothing(keyword, schema)]:
        del schema[keyword]
    yield from _simplify_format(schema)
    for keyword, value in schema.items():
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
            yield from _simplify(name, inner, f"{place[-200:]}/{path}", depth + 1)
        known = any(keyword in group for group in (ENFORCED, HOLD_SCHEMAS, NAME_SCHEMAS, ANNOTATIONS))
        if not known or (keyword == "required" and not isinstance(value, list)):  # Draft 3 had a flag.
            yield keyword


def _parts(keyword: str, value: object) -> list[tuple[str, object]]:
    if keyword in NAME_SCHEMAS and isinstance(value, dict):
        return [(f"{keyword}/{key}", inner) for key, inner in value.items()]
    if keyword in HOLD_SCHEMAS and isinstance(value, list):
        return [(f"{keyword}/{index}", inner) for index, inner in enumerate(value)]
    return [(keyword, value)] if keyword in HOLD_SCHEMAS else []


def resolve_reference(root: Any, reference: str) -> Any:
    """None for an anchor, or for anything else that is no plain pointer."""
    with contextlib.suppress(LookupError, ValueError, TypeError):
        head, *path = unquote(reference).split("/")
        for step in path:
            root = root[int(step) if isinstance(root, list) else step.replace("~1", "/").replace("~0", "~")]
        return root if head == "#" else None
    return None


def property_types(root: Any) -> dict[str, set[str]]:
    """The types that each property of an object may have, as far as its schema says. The schema may be anything."""
    properties = root.get("properties") if isinstance(root, dict) else None
    return {name: _types(root, schema) for name, schema in properties.items()} if isinstance(properties, dict) else {}


def _types(root: Any, schema: Any) -> set[str]:
    types, waiting = set[str](), [schema]
    for schema in islice(waiting, _MAX_BRANCHES):  # It grows, and references may go in circles.
        if not isinstance(schema, dict):
            continue
        values = [*_listed(schema.get("enum")), *([schema["const"]] if "const" in schema else ())]
        types |= {"string" if isinstance(one, str) else "null" if one is None else "other" for one in values}
        types |= {one.lower() for one in _listed(schema.get("type")) if isinstance(one, str)}
        types |= {"null"} if schema.get("nullable") is True else set()
        waiting += [branch for keyword in ("anyOf", "oneOf", "allOf") for branch in _listed(schema.get(keyword))]
        if isinstance(reference := schema.get("$ref"), str):
            waiting.append(resolve_reference(root, reference))
    return types


def _listed(value: object) -> list[Any]:
    return value[:_MAX_BRANCHES] if isinstance(value, list) else [] if value is None else [value]
