"""JSON schemas of many kinds, each with values short enough that even a random model comes to their end."""

import json
from typing import Annotated, Literal

import jsonschema
import pydantic


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]
    lives: Annotated[int, pydantic.Field(ge=1, le=9)]


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]
    good: bool | None = None


class Owner(pydantic.BaseModel, extra="forbid"):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


WORD, DIGIT = {"type": "string", "maxLength": 6}, {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = [
    record("name", "age", name=WORD | {"minLength": 2}, age={"type": "integer", "minimum": 18, "maximum": 120}),
    record("größe", größe={"enum": ["小", "大", "👩‍👧", 'a "b"\n', None, 1.5, [1]]}, x={"const": {"a": 1}}),
    record(a={"type": "boolean"}, b={"type": "null"}, c={"type": ["boolean", "null"]}),
    record("code", code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record("at", at={"type": "string", "format": "date"}, ip={"type": "string", "format": "ipv4"}),
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 5},
    {"type": "array", "prefixItems": [WORD, {"type": "boolean"}], "items": False, "minItems": 2},
    {
        "type": "array",
        "items": record("id", id=DIGIT, tags={"type": "array", "items": WORD, "maxItems": 2}),
        "maxItems": 2,
    },
    {"type": "integer", "multipleOf": 7, "minimum": -100, "exclusiveMaximum": 100},
    {"type": "number", "exclusiveMinimum": -1.5, "maximum": 2.25, "multipleOf": 0.25},
    {"type": "string", "minLength": 3, "maxLength": 3},
    {"anyOf": [WORD, DIGIT, record("n", n=DIGIT)]},
    {"oneOf": [WORD, {"type": "boolean"}]},
    {"allOf": [{"type": "integer", "minimum": 5}, {"maximum": 40, "multipleOf": 5}]},
    {"$ref": "#/$defs/node", "$defs": {"node": record("v", v=DIGIT, next={"$ref": "#/$defs/node"})}},
    {"type": "object", "patternProperties": {"^k[0-9]$": DIGIT}, "additionalProperties": False, "maxProperties": 2},
    {"type": "object", "propertyOrder": [], **record("a", a={"$ref": "#/definitions/d"}), "definitions": {"d": DIGIT}},
    {"$schema": "http://json-schema.org/draft-07/schema#", "type": "array", "items": [DIGIT], "additionalItems": False},
    Owner.model_json_schema(),
    {"type": "object"},
]


def validate(text, schema):
    jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
