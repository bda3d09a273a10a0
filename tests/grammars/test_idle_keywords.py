"""A schema's keywords that constrain nothing are accepted."""

import json
import re
import uuid
from pathlib import Path

import llguidance
import pydantic
import pytest

from rollserve_engine.schemas.json_schema import read_schema
from rollserve_engine.schemas.request import InvalidRequest


def compiled(schema, ignored=None):
    text = read_schema("s", schema, [] if ignored is None else ignored)
    assert not llguidance.LLMatcher.validate_grammar(llguidance.LLMatcher.grammar_from_json_schema(text))
    return json.loads(text)


@pytest.mark.parametrize(
    "idle",
    [
        {"uniqueItems": False},
        {"propertyNames": {"type": "string"}},
        {"propertyNames": True},
        {"unevaluatedProperties": True, "unevaluatedItems": {"title": "t"}},
        {"dependencies": {}, "dependentRequired": {"a": []}, "dependentSchemas": {"a": {}}},
        {"if": {"const": 1}},
        {"then": False, "else": False},
        {"minContains": 2, "maxContains": 3},
        {"contains": {"const": 1}, "minContains": 0},
        {"not": False},
        {"format": "colour"},
    ],
    ids=str,
)
def test_a_keyword_that_constrains_nothing_is_dropped(idle):
    schema = {"properties": {"a": {"title": "t", **idle}}}
    assert compiled(schema) == {"properties": {"a": {"title": "t"}}}
    assert idle.items() <= schema["properties"]["a"].items()  # The chat template is shown the client's own.


@pytest.mark.parametrize(
    "schema",
    [
        {"uniqueItems": True},
        {"propertyNames": {"type": "string", "maxLength": 1}},
        {"unevaluatedProperties": False},
        {"dependentRequired": {"a": ["b"]}},
        {"if": {"const": 1}, "else": False},
        {"contains": {"const": 1}},
        {"not": {}},
    ],
    ids=str,
)
def test_the_same_keyword_is_refused_where_it_constrains(schema):
    with pytest.raises(InvalidRequest, match=f"`{next(iter(schema))}` at"):
        compiled(schema)


def test_pydantics_own_formats():
    class Record(pydantic.BaseModel):
        id: pydantic.UUID4
        path: Path
        secret: pydantic.SecretStr
        data: bytes

    ignored = []
    pattern = compiled(Record.model_json_schema(), ignored)["properties"]["id"]["pattern"]
    assert [bool(re.match(pattern, str(uuid.UUID(int=5, version=version)))) for version in (4, 1)] == [True, False]
    assert ignored == ["s.format"]
