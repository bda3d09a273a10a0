"""Structured output, by the field names of OpenAI, TGI and vLLM. Every API takes them all."""

from collections.abc import Iterator

from ..protocol.sampling_params import Constraint
from .fields import Fields, checked_text, show
from .json_schema import ANY_OBJECT, read_schema
from .request import InvalidRequest

MAX_CHARACTERS = 100_000  # of a regex, or of all choices
VLLM_KINDS = ("json", "regex", "choice", "json_object")
VLLM_REFUSED = ("grammar", "structural_tag", "whitespace_pattern", "disable_additional_properties")


def read_constraint(*places: Fields) -> Constraint | None:
    found = [_read(name, kind, value, fields.ignored) for fields in places for name, kind, value in _given(fields)]
    if len(found) > 1:
        raise InvalidRequest(f"`{found[0].source}` and `{found[1].source}` cannot both apply", found[1].source)
    return found[0] if found else None


def _given(fields: Fields) -> Iterator[tuple[str, str, object]]:
    """The name, the kind and the value of each constraint."""
    for name in ("response_format", "grammar"):
        if fields.find(name)[1] not in (None, {}, []):
            yield from _typed(name, fields.nested(name), fields.ignored)
    nested = fields.nested("structured_outputs")
    nested.find("disable_any_whitespace", "disable_fallback")  # Both ask for what is done anyway.
    for holder, prefix, shown in ((fields, "guided_", ""), (nested, "", "structured_outputs.")):
        holder.refuse(*(prefix + name for name in VLLM_REFUSED))
        for kind in VLLM_KINDS:
            name, value = holder.find(prefix + kind)
            if value is not None and value is not False:
                yield shown + name, kind, value
    fields.ignored += [f"structured_outputs.{name}" for name in nested.unread()]


def _typed(name: str, fields: Fields, ignored: list[str]) -> Iterator[tuple[str, str, object]]:
    """OpenAI's `{"type", "json_schema": {"schema"}}`, or TGI's `{"type", "value"}`."""
    kind, value = fields.find("type")[1], fields.find("json_schema", "value", "schema")[1]
    if kind == "json_schema" and isinstance(value, dict) and value.keys() & {"schema", "name", "strict"}:
        value = value.get("schema")
    if kind == "json_object":
        yield (name, kind, True) if value is None else (name, "json", value)
    elif kind in ("json", "json_schema", "regex"):
        if value is None:
            place = "json_schema.schema" if name == "response_format" and kind == "json_schema" else "value"
            raise InvalidRequest(f"`{name}` of type {kind} needs `{place}`", name)
        yield name, "regex" if kind == "regex" else "json", value
    elif kind != "text":
        raise InvalidRequest(
            f"`{name}.type` must be json_schema, json_object, json, regex or text, not {show(kind)}", name
        )
    ignored += [f"{name}.{key}" for key in fields.unread()]


def _read(name: str, kind: str, value: object, ignored: list[str]) -> Constraint:
    if kind == "json_object":
        return Constraint(name, schema=ANY_OBJECT)
    if kind == "json":
        return Constraint(name, schema=read_schema(name, value, ignored))
    entries = [value] if kind == "regex" else value
    if not isinstance(entries, list) or not entries:
        raise InvalidRequest(f"`{name}` must be a list of one or more strings, not {show(value)}", name)
    if len(entries) > MAX_CHARACTERS or sum(len(checked_text(name, entry)) for entry in entries) > MAX_CHARACTERS:
        raise InvalidRequest(f"`{name}` has more than {MAX_CHARACTERS} characters, which is the limit", name)
    if kind == "choice":
        return Constraint(name, choices=entries)
    if entries[0].replace("\\\\", "").endswith("\\"):  # llguidance would pass over it.
        raise InvalidRequest(f"`{name}` ends in a backslash that escapes nothing", name)
    return Constraint(name, regex=entries[0])
