"""Each field that the SDKs' types define is honoured, or refused by name, or cannot bear on the answer.

A field that a new release of an SDK adds fails here until it is given a verdict.
"""

import dataclasses
import json
import typing

import pytest
from anthropic import types as anthropic_types
from anthropic.types.beta import BetaOutputConfigParam
from anthropic.types.beta import message_create_params as beta_params
from openai.types import responses as openai_types
from openai.types import shared_params
from openai.types.responses import response_input_param

from rollserve.api.anthropic import parsing as anthropic
from rollserve.api.openai.parsing import parse_chat
from rollserve.api.openai.responses import parsing as responses
from rollserve.api.openai.responses.store import StoredResponse
from rollserve.errors import InvalidInput
from rollserve_engine.schemas.chat.parser_settings import ParserSettings
from rollserve_engine.schemas.openai.renderers import ResponseMetadata
from rollserve_engine.schemas.request import InvalidRequest

PARSERS = ParserSettings("openai", reasoning_parser="openai_gptoss")
USER, SCHEMA = {"role": "user", "content": "x"}, {"type": "object", "properties": {"a": {"type": "null"}}}
PNG, GIF = "data:image/png;base64,AAAA", "data:image/gif;base64,BBBB"
TEXT = {"type": "text", "text": "x"}


def meaning(api, document, parsers=PARSERS):
    """All that decides the reply, and the fields that are named as ignored."""
    document = json.loads(json.dumps(document))
    if api == "responses":
        asked = responses.parse({"input": "x"} | document, [], lambda id, _: json.dumps(USER | {"content": id}))
    else:
        asked = anthropic.parse({"messages": [USER]} | document, parsers)
    request = parse_chat(asked.translation.document, ResponseMetadata("id", 0, "m"), 0, parsers).request
    request = asked.translation.restore_names(request)
    return dataclasses.replace(request, ignored=[], names=None), asked.stream, request.ignored


def for_template(api, document):
    return json.loads(meaning(api, document)[0].prompts[0].document)


def top(fields):
    return fields


def under(name, **others):
    return lambda fields: {name: fields, **others}


def listed(name):
    return lambda fields: {name: [fields]}


def part(name, role="user"):
    return lambda fields: {name: [{"role": role, "content": [fields]}]}


@dataclasses.dataclass
class Walk:
    """An object of one of the SDKs' types. Every field of the type is in one of the last four."""

    api: str
    types: tuple[type, ...]
    place: typing.Callable[[dict], dict]  # puts it in a body
    base: dict
    honoured: dict  # with a value that asks for something
    refused: dict = dataclasses.field(default_factory=dict)
    no_bearing: str = ""
    named: dict = dataclasses.field(default_factory=dict)  # in x-ignored-fields

    def verdict(self, name, value):
        try:
            *changed, ignored = meaning(self.api, self.place(self.base | {name: value}))
        except InvalidRequest as error:
            return "refused" if name in str(error) else str(error)
        if changed != list(meaning(self.api, self.place(self.base))[:2]):
            return "honoured"
        return "named" if any(one.endswith(name) for one in ignored) else "ignored"


def asking(names):
    return dict.fromkeys(names.split(), True)


FUNCTIONS = [{"type": "function", "name": name} for name in "fg"]
TOOLS = [{"name": name, "input_schema": SCHEMA} for name in "fg"]
FORMAT = {"type": "json_schema", "schema": SCHEMA}
WALKS = {
    "response": Walk(
        "responses",
        (openai_types.response_create_params.ResponseCreateParamsStreaming, openai_types.InputTokenCountParams),
        top,
        {"tools": FUNCTIONS},
        {
            "input": "y",
            "instructions": "y",
            "max_output_tokens": 2,
            "top_logprobs": 2,
            "stream": True,
            "temperature": 0.5,
            "top_p": 0.5,
            "parallel_tool_calls": False,
            "include": [responses.LOGPROBS],
            "tools": FUNCTIONS[:1],
            "tool_choice": "required",
            "text": {"format": FORMAT},
            "reasoning": {"effort": "low"},
        },
        asking("background conversation prompt context_management moderation")
        | {"truncation": "auto", "prompt_cache_options": {"prewarm": True}},
        # The route itself reads `store` and `previous_response_id`. The limit is on the calls of hosted tools.
        "model user safety_identifier metadata service_tier store previous_response_id max_tool_calls",
        asking("access_programs background_options image prompt_cache_key prompt_cache_retention storage_routing")
        | {"stream_options": {"stream_options": True}, "personality": "friendly"},
    ),
    "reasoning": Walk(
        "responses",
        (shared_params.Reasoning,),
        under("reasoning"),
        {},
        {"effort": "low"},
        {"context": "all_turns", "mode": "pro", "experimental": {"a": 1}},
        named=asking("summary generate_summary"),
    ),
    "text": Walk(
        "responses",
        (openai_types.ResponseTextConfigParam,),
        under("text"),
        {},
        {"format": FORMAT},
        {"verbosity": "low"},
    ),
    "text.format": Walk(
        "responses",
        (openai_types.ResponseFormatTextJSONSchemaConfigParam,),
        lambda fields: {"text": {"format": fields}},
        FORMAT,
        {"schema": {"type": "null"}, "type": "json_object"},
        no_bearing="name strict",
        named={"description": "y"},
    ),
    "function": Walk(
        "responses",
        (openai_types.FunctionToolParam,),
        listed("tools"),
        FUNCTIONS[0],
        {"name": "h", "description": "y", "parameters": SCHEMA, "strict": True},
        asking("async defer_loading") | {"type": "web_search", "allowed_callers": ["programmatic"]},
        named={"output_schema": SCHEMA},
    ),
    "message item": Walk(
        "responses",
        (openai_types.EasyInputMessageParam, response_input_param.Message, openai_types.ResponseOutputMessageParam),
        listed("input"),
        USER,
        {"role": "developer", "content": "y"},
        {"type": "web_search_call"},
        "id status phase",
    ),
    "call item": Walk(
        "responses",
        (openai_types.ResponseFunctionToolCallParam,),
        listed("input"),
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"call_id": "d", "name": "g", "arguments": '{"a": 1}'},
        {"namespace": "n", "type": "custom_tool_call"},
        "id status caller async",
    ),
    "result item": Walk(
        "responses",
        (response_input_param.FunctionCallOutput,),
        listed("input"),
        {"type": "function_call_output", "call_id": "c", "output": ""},
        {"call_id": "d", "output": [{"type": "input_text", "text": "y"}]},
        {"namespace": "n", "type": "custom_tool_call_output"},
        "id status caller name",
    ),
    "reasoning item": Walk(
        "responses",
        (openai_types.ResponseReasoningItemParam,),
        lambda fields: {"input": [USER, fields]},
        {"type": "reasoning", "summary": []},
        {"summary": [TEXT], "content": [TEXT]},
        {"type": "compaction"},
        "id status encrypted_content",
    ),
    "text part": Walk(
        "responses",
        (openai_types.ResponseInputTextParam, openai_types.ResponseOutputTextParam),
        part("input"),
        {"type": "input_text", "text": "x"},
        {"text": "y"},
        {"type": "input_file"},
        "prompt_cache_breakpoint annotations logprobs",
    ),
    "image part": Walk(
        "responses",
        (openai_types.ResponseInputImageParam,),
        part("input"),
        {"type": "input_image", "image_url": PNG},
        {"image_url": GIF, "detail": "low"},
        {"file_id": "f", "type": "input_audio"},
        "prompt_cache_breakpoint",
    ),
    "message": Walk(
        "messages",
        (anthropic_types.message_create_params.MessageCreateParamsStreaming, beta_params.MessageCreateParamsStreaming),
        top,
        {"tools": TOOLS},
        {
            "max_tokens": 2,
            "messages": [USER, USER],
            "system": [TEXT],
            "stop_sequences": ["a"],
            "stream": True,
            "thinking": {"type": "adaptive"},
            "tools": TOOLS[:1],
            "tool_choice": {"type": "any"},
            "output_config": {"format": FORMAT},
            "output_format": FORMAT,
            "temperature": 0.5,
            "top_p": 0.5,
            "top_k": 2,  # These and `output_format` are of older releases.
        },
        asking("container mcp_servers compaction thread")
        | {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}, "resumption": {"type": "enabled"}},
        "model metadata service_tier " + " ".join(anthropic.NO_BEARING),
        asking("betas billing_policy fallback_credit_token fallbacks server_timeout_minutes"),
    ),
    "output_config": Walk(
        "messages",
        (anthropic_types.OutputConfigParam, BetaOutputConfigParam),
        under("output_config"),
        {},
        {"effort": "max", "format": FORMAT},
        asking("task_budget"),
    ),
    "thinking": Walk(
        "messages",
        typing.get_args(anthropic_types.ThinkingConfigParam),
        under("thinking"),
        {"type": "enabled"},
        {"type": "disabled", "display": "omitted"},
        named={"budget_tokens": 1024},
    ),
    "tool_choice": Walk(
        "messages",
        (anthropic_types.ToolChoiceAutoParam, anthropic_types.ToolChoiceAnyParam, anthropic_types.ToolChoiceNoneParam),
        under("tool_choice", tools=TOOLS),
        {"type": "auto"},
        {"type": "none", "disable_parallel_tool_use": True},
    ),
    "tool": Walk(
        "messages",
        (anthropic_types.ToolParam,),
        listed("tools"),
        {"name": "f"},
        {"name": "g", "description": "y", "input_schema": SCHEMA, "strict": True, "input_examples": [{"a": None}]},
        {"type": "bash_20250124", "defer_loading": True, "allowed_callers": ["code_execution_20250825"]},
        "cache_control eager_input_streaming",
    ),
    "text block": Walk(
        "messages",
        (anthropic_types.TextBlockParam,),
        part("messages"),
        TEXT,
        {"text": "y"},
        {"type": "container_upload"},
        "cache_control citations",
    ),
    "image block": Walk(
        "messages",
        (anthropic_types.ImageBlockParam,),
        part("messages"),
        {"type": "image", "source": {"type": "base64", "data": "AAAA"}},
        {"source": {"type": "url", "url": "https://example.invalid/a.png"}},
        {"type": "audio", "transformations": {"oversized_image": "error"}},
        "cache_control",
    ),
    "document block": Walk(
        "messages",
        (anthropic_types.DocumentBlockParam,),
        part("messages"),
        {"type": "document", "source": {"type": "text", "data": "x"}},
        {"source": {"type": "content", "content": [TEXT, TEXT]}, "title": "y", "context": "y"},
        {"type": "video", "citations": {"enabled": True}},
        "cache_control",
    ),
    "search_result block": Walk(
        "messages",
        (anthropic_types.SearchResultBlockParam,),
        part("messages"),
        {"type": "search_result"},
        {"source": "y", "title": "y", "content": [TEXT]},
        {"type": "web_search_tool_result", "citations": {"enabled": True}},
        "cache_control",
    ),
    "thinking block": Walk(
        "messages",
        (anthropic_types.ThinkingBlockParam,),
        lambda fields: {"messages": [{"role": "assistant", "content": [fields]}, USER]},
        {"type": "thinking", "thinking": "x"},
        {"thinking": "y", "type": "redacted_thinking"},
        no_bearing="signature",
    ),
    "tool_use block": Walk(
        "messages",
        (anthropic_types.ToolUseBlockParam,),
        part("messages", "assistant"),
        {"type": "tool_use", "id": "c", "name": "f"},
        {"id": "d", "name": "g", "input": {"a": 1}},
        {"type": "server_tool_use", "toolset_name": "t"},
        "cache_control caller",
    ),
    "tool_result block": Walk(
        "messages",
        (anthropic_types.ToolResultBlockParam,),
        part("messages"),
        {"type": "tool_result", "tool_use_id": "c"},
        {"tool_use_id": "d", "content": "y", "is_error": True, "status": "failed"},
        {"type": "web_fetch_tool_result", "toolset_name": "t"},
        "cache_control",
    ),
}


@pytest.mark.parametrize("name", WALKS)
def test_every_field_has_its_verdict(name):
    walk = WALKS[name]
    unread = dict.fromkeys(walk.no_bearing.split(), True) | ({"metadata": {}} if "metadata" in walk.no_bearing else {})
    groups = {"honoured": walk.honoured, "refused": walk.refused, "named": walk.named, "ignored": unread}
    expected = {field: verdict for verdict, fields in groups.items() for field in fields}
    assert {field for kind in walk.types for field in typing.get_type_hints(kind)} - expected.keys() == set()
    assert {field: walk.verdict(field, groups[verdict][field]) for field, verdict in expected.items()} == expected


@pytest.mark.parametrize("name", WALKS)
def test_null_is_absent_and_no_wrong_type_is_a_fault_of_the_server(name):
    walk = WALKS[name]
    fields = {field for kind in walk.types for field in typing.get_type_hints(kind)} - {"input", "messages"}
    assert meaning(walk.api, walk.place(dict.fromkeys(fields) | walk.base)) == meaning(walk.api, walk.place(walk.base))
    for field in fields | {"input", "messages"}:
        for value in (7, 1e999, "\ud800", "", [], [7], [[]], [{}], {}, {"type": []}, {"type": {}, "format": 7}):
            try:
                meaning(walk.api, walk.place(walk.base | {field: value}))
            except (InvalidRequest, InvalidInput):
                continue


def tags(*kinds):
    """The values of `type` in a union."""
    kinds = [one for kind in kinds for one in typing.get_args(kind)]
    hints = [typing.get_type_hints(kind)["type"] for kind in kinds if "type" in kind.__annotations__]

    def literals(hint):
        return [hint] if isinstance(hint, str) else [one for arg in typing.get_args(hint) for one in literals(arg)]

    return {tag for hint in hints for tag in literals(hint)}


@pytest.mark.parametrize(
    ("api", "place", "kinds", "supported"),
    [
        ("responses", listed("tools"), tags(openai_types.ToolParam), "function"),
        (
            "responses",
            listed("input"),
            tags(openai_types.ResponseInputItemParam),
            "message reasoning function_call function_call_output item_reference",
        ),
        ("messages", listed("tools"), tags(anthropic_types.ToolUnionParam), "custom"),
        (
            "messages",
            part("messages", "assistant"),
            tags(anthropic_types.ContentBlockParam) - {"tool_result"},
            "text image document search_result thinking redacted_thinking tool_use",
        ),
    ],
)
def test_hosted_tools_and_their_items_are_refused_by_name(api, place, kinds, supported):
    assert kinds > set(supported.split())
    for kind in kinds - set(supported.split()):
        with pytest.raises(InvalidRequest, match=f'type` is "{kind}", which is not supported'):
            meaning(api, place({"type": kind, "name": "f"}))


def test_a_turn_becomes_one_message_in_both_apis():
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
    expected = [
        {"role": "system", "content": "s\nt"},
        {"role": "user", "content": "x\nx"},
        {"role": "assistant", "content": "x", "reasoning_content": "r", "tool_calls": [call]},
        {"role": "tool", "content": "o", "tool_call_id": "c"},
        USER,
    ]
    items = [
        *({"role": "developer", "content": "t"}, USER, USER),
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "r"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "x"}]},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": '{"a": 1}'},
        *({"type": "function_call_output", "call_id": "c", "output": "o"}, USER),
    ]
    assert for_template("responses", {"instructions": "s", "input": items})["messages"] == expected
    blocks = [
        {"type": "thinking", "thinking": "r"},
        TEXT,
        {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}},
    ]
    turns = [
        *({"role": "system", "content": "t"}, USER, USER, {"role": "assistant", "content": blocks}),
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "o"}, TEXT]},
    ]
    assert for_template("messages", {"system": "s", "messages": turns})["messages"] == expected


def test_a_continued_response_has_the_earlier_turns_and_only_its_own_instructions():
    earlier = responses.parse({"instructions": "old", "input": "a"}, [], None)
    turn = StoredResponse(None, b"", earlier.input, [b'{"role": "assistant", "content": "b"}'])
    messages = responses.parse({"instructions": "new", "input": "c"}, [turn], None).translation.document["messages"]
    assert [message["content"] for message in messages] == ["new", "a", "b", "c"]


def test_the_assistants_last_text_is_continued():
    begun = for_template("messages", {"messages": [USER, {"role": "assistant", "content": "{"}]})
    assert (begun["continue_final_message"], begun["add_generation_prompt"]) == (True, False)
    assert meaning("messages", {"messages": [USER, {"role": "assistant", "content": ""}]}) == meaning("messages", {})


def test_what_a_model_that_never_thinks_cannot_use_is_named():
    asked = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}
    assert meaning("messages", asked, ParserSettings())[2] == ["thinking", "output_config.effort"]


def test_the_clients_name_goes_along():
    for name in ("user", "safety_identifier"):
        assert responses.parse({"input": "x", name: "u"}, [], None).translation.document[name] == "u"
    asked = anthropic.parse({"messages": [USER], "metadata": {"user_id": "u"}}, PARSERS)
    assert asked.translation.document["user"] == "u"


@pytest.mark.parametrize(
    ("api", "document", "name"),
    [
        ("responses", {"text": {"format": FORMAT | {"schema": {"not": {}}}}}, "`text.format.schema"),
        ("responses", {"tools": [{"type": "function", "function": {"name": "f"}}]}, "`tools[0].function` is for"),
        ("responses", {"input": [USER, {"role": "robot"}]}, "`input[1].role`"),
        ("responses", {"input": None, "messages": [USER]}, "send them as `input`"),
        ("responses", {"n": 2}, "`n`"),
        ("messages", {"tools": [{"name": "a b"}]}, "`tools[0].name`"),
        ("messages", part("messages")({"type": "document", "source": {"type": "base64"}}), "content[0].source.type`"),
    ],
)
def test_an_error_has_the_clients_own_name_for_the_field(api, document, name):
    with pytest.raises(InvalidRequest) as raised:
        meaning(api, document)
    assert name in str(raised.value)
