"""Finds a schema that requires itself. llguidance compiles it, and the text then nests until it is cut off."""

from contextlib import suppress
from typing import Any
from urllib.parse import unquote


def _resolve(root: Any, reference: str) -> Any:
    """None for an anchor, or for anything else that is no plain pointer."""
    with suppress(LookupError, ValueError, TypeError):
        head, *path = unquote(reference).split("/")
        for step in path:
            root = root[int(step) if isinstance(root, list) else step.replace("~1", "/").replace("~0", "~")]
        return root if head == "#" else None
    return None


def infinite_reference(root: Any) -> str | None:
    """A `$ref` that no value of the schema can avoid meeting again. llguidance has checked the schema's form."""
    finite: set[str] = set()

    def search(schema: Any, entered: frozenset[str]) -> str | None:
        if not isinstance(schema, dict):
            return None
        reference = schema.get("$ref")
        if reference and reference not in finite:
            if found := reference if reference in entered else search(_resolve(root, reference), entered | {reference}):
                return str(found)
            finite.add(reference)
        for branches in filter(None, (schema.get("anyOf"), schema.get("oneOf"))):
            if all(found := search(branch, entered) for branch in branches):
                return found
        needed = list(schema.get("allOf", ()))
        if schema.get("type") == "object":
            needed += map(schema.get("properties", {}).get, schema.get("required", ()))
        if schema.get("type") == "array" and schema.get("minItems", 0) > len(schema.get("prefixItems", ())):
            needed.append(schema.get("items"))
        return next(filter(None, (search(part, entered) for part in needed)), None)

    with suppress(RecursionError):
        return search(root, frozenset("#"))
    return None
