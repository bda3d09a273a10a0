"""Constraints and tools as clients spell them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollserve.api.djl import parsing as djl
from rollserve.api.openai import parsing as openai
from rollserve.api.tgi import parsing as tgi
from rollserve_engine.schemas.chat.parser_settings import ParserSettings
from rollserve_engine.schemas.openai.renderers import ResponseMetadata
from rollserve_engine.schemas.request import InvalidRequest
from rollserve_engine.tasks.inputs import open_body

METADATA, NULL = ResponseMetadata("id", 0, "m"), {"type": "null"}
AS_SCHEMA, HERMES = {"schema": '{"type":"null"}'}, ParserSettings("hermes")


def parse_chat(parsers=HERMES, **fields):
    body = {"messages": [{"role": "user", "content": "x"}], **fields}
    return openai.parse_chat(body, METADATA, 0, parsers).request


def tool(name="f", **function):
    return {"type": "function", "function": {"name": name, **function}}


def earlier(arguments):
    return [{"role": "assistant", "tool_calls": [{"id": "c", **tool(arguments=arguments)}]}]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"response_format": {"type": "json_object"}}, {"schema": '{"type":"object"}'}),
        ({"response_format": {"type": "json_object", "schema": NULL}}, AS_SCHEMA),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": NULL}}}, AS_SCHEMA),
        ({"grammar": {"type": "json", "value": json.dumps(NULL, indent=1)}}, AS_SCHEMA),
        ({"grammar": {"type": "json_schema", "value": {"schema": NULL}}}, AS_SCHEMA),
        ({"grammar": {"type": "regex", "value": "a\\\\"}}, {"regex": "a\\\\"}),
        ({"guided_json": NULL, "response_format": {"type": "text"}}, AS_SCHEMA),
        ({"guided_json": {}}, {"schema": "{}"}),
        ({"guided_regex": "a+"}, {"regex": "a+"}),
        ({"guided_choice": ["a", "b"]}, {"choices": ["a", "b"]}),
        ({"structured_outputs": {"json": NULL, "regex": None, "disable_any_whitespace": True}}, AS_SCHEMA),
        ({"structured_outputs": {"choice": ["a"], "json_object": False}}, {"choices": ["a"]}),
    ],
)
def test_every_api_takes_every_spelling(fields, expected):
    for request in (
        parse_chat(**fields),
        openai.parse_completion({"prompt": "x", **fields}, METADATA, 0).request,
        djl.parse({"inputs": "x", "parameters": fields}, "", djl.FormatSettings(), 0).request,
        tgi.parse({"inputs": "x", **fields}, 0, stream=False).request,
    ):
        assert expected.items() <= vars(request.parameters.constraint).items()
        assert not request.ignored
    for body in (fields, {"parameters": fields}):
        with pytest.raises(InvalidRequest, match="needs a rolling batch"):
            open_body({"inputs": "x", **body}, "text-generation", 1)


def test_a_keyword_that_json_schema_lacks_is_named_but_a_property_is_no_keyword():
    schema = {"title": "t", "properties": {"not": {"maxlength": 3}, "$ref": {"const": {"if": 1}}}, "x-guidance": {}}
    assert parse_chat(guided_json=schema).ignored == ["guided_json.maxlength", "guided_json.x-guidance"]
    assert parse_chat(guided_json={"required": True}).ignored == ["guided_json.required"]
    assert parse_chat(tools=[tool()], tool_choice="required", guided_regex="a").ignored == ["guided_regex"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"guided_json": {"items": [{"uniqueItems": True}]}}, '`uniqueItems` at "#/items/0"'),
        ({"guided_json": {"$ref": "other.json"}}, "nothing is fetched"),
        ({"guided_json": {"enum": ["x" * 200_000]}}, "the limit is 200000"),
        ({"guided_json": '{"items":' * 70 + "{}" + "}" * 70}, "nested more than 64"),
        ({"guided_json": "[" * 100_000}, "not valid JSON"),
        ({"guided_json": '{"minimum": NaN}'}, "not valid JSON"),
        ({"guided_json": '{"const": "\\ud800"}'}, "surrogate"),
        ({"guided_json": {"const": [2**53 + 1]}}, "9007199254740993, which is too large"),
        ({"guided_json": {"prefixItems": [NULL], "additionalItems": False}}, "mixes two drafts"),
        ({"guided_json": [NULL]}, "which is an object"),
        ({"guided_regex": "a\\"}, "escapes nothing"),
        ({"guided_choice": []}, "one or more strings"),
        ({"guided_choice": ["a", 1]}, "non-empty string"),
        ({"guided_grammar": "root ::= a"}, "`guided_grammar` is not supported"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "cannot both apply"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "n"}}}, "needs `json_schema.schema`"),
        ({"response_format": {"type": "structural_tag"}}, "must be json_schema"),
        ({"tools": [tool()], "parsers": ParserSettings()}, "set option.tool_call_parser"),
        ({"tools": [tool()], "parsers": ParserSettings("hermes", False)}, "enable_auto_tool_choice is false"),
        ({"tools": [tool(), tool()]}, "the same name"),
        ({"tools": [tool('a"b')]}, "name` must be"),
        ({"tools": [{"type": "web_search"}]}, "must be function"),
        ({"tools": [tool()], "tool_choice": tool("g")}, "not among `tools`"),
        ({"tools": [tool()], "tool_choice": "g"}, "not among `tools`"),
        ({"tool_choice": "required"}, "there are no `tools`"),
        ({"tools": [tool(parameters=NULL, strict=True)]}, "the schema of an object"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, r"tool_calls\[0\].function` must be a JSON object"),
        ({"messages": [{"role": "assistant", "tool_calls": "f"}]}, "must be a list of at most 512"),
    ],
)
def test_a_bad_field_is_named(fields, cause):
    with pytest.raises(InvalidRequest, match=cause):
        parse_chat(**fields)


def test_the_template_gets_tools_and_arguments_as_objects():
    document = json.loads(parse_chat(messages=earlier('{"a": 1}'), tools=[tool()]).prompts[0].document)
    assert document["tools"] == [tool()]
    assert document["messages"][0]["tool_calls"] == [{"id": "c", **tool(arguments={"a": 1})}]
    assert "tools" not in json.loads(parse_chat(tools=[tool()], tool_choice="none").prompts[0].document)


FIELDS = [
    "response_format",
    "grammar",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "structured_outputs",
    "tools",
    "tool_choice",
]
WORDS = st.sampled_from(
    [
        "type",
        "function",
        "name",
        "value",
        "json",
        "regex",
        "json_schema",
        "schema",
        "properties",
        "$ref",
        "items",
        "required",
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | WORDS | st.just(tool()),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=2))
def test_any_value_is_either_taken_or_refused_by_name(fields):
    try:
        outcome = parse_chat(**fields).outputs == 1
    except InvalidRequest as error:
        outcome = "`" in str(error)
    assert outcome
