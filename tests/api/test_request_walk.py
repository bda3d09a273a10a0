"""Each field that a client's own types define is honoured, or refused by name, or cannot bear on the answer.

The fields come from the installed `openai` and `huggingface_hub`, so one that a new release adds fails here until it
is given a verdict.
"""

import dataclasses
import json
import typing

import pytest
from huggingface_hub import ChatCompletionInput, TextGenerationInputGenerateParameters
from openai.types import chat, completion_create_params

from rollserve.api.djl import parsing as djl
from rollserve.api.openai import parsing as openai
from rollserve.api.tgi import parsing as tgi
from rollserve_engine.schemas.chat.parser_settings import ParserSettings
from rollserve_engine.schemas.chat.request import REST_OF_CONTEXT
from rollserve_engine.schemas.openai.renderers import ResponseMetadata
from rollserve_engine.schemas.request import InvalidRequest

METADATA, PARSERS = ResponseMetadata("id", 0, "m"), ParserSettings("hermes", reasoning_parser="qwen3")
USER = {"role": "user", "content": "x"}
TOOLS = [{"type": "function", "function": {"name": name}} for name in "fg"]
ROUTES = {
    "chat": lambda fields: openai.parse_chat({"messages": [USER]} | fields, METADATA, 0, PARSERS),
    "completions": lambda fields: openai.parse_completion({"prompt": "x"} | fields, METADATA, 0),
    "invocations": lambda fields: djl.parse({"inputs": "x", "parameters": fields}, "", djl.FormatSettings(), 0),
    "generate": lambda fields: tgi.parse({"inputs": "x", "parameters": fields}, 0, stream=False),
}

# vLLM is no dependency, so the names of its protocol are written out.
VLLM = """use_beam_search top_k min_p repetition_penalty length_penalty stop_token_ids include_stop_str_in_output
ignore_eos min_tokens skip_special_tokens spaces_between_special_tokens truncate_prompt_tokens truncation_side
allowed_token_ids prompt_logprobs logprob_token_ids bad_words add_special_tokens structured_outputs priority request_id
session_id return_tokens_as_token_ids return_token_ids cache_salt kv_transfer_params ec_transfer_params vllm_xargs
repetition_detection thinking_token_budget stream_interval watermarking logits_processors guided_json guided_regex
guided_choice guided_grammar guided_whitespace_pattern guided_decoding_backend best_of echo prompt_embeds"""
VLLM_CHAT = """add_generation_prompt continue_final_message documents chat_template chat_template_kwargs
media_io_kwargs mm_processor_kwargs include_reasoning return_prompt_text"""
TRANSFORMERS = """do_sample max_new_tokens num_beams num_return_sequences no_repeat_ngram_size
eos_token_id stop_strings early_stopping pad_token_id use_cache"""


def names(*sources):
    return {
        name
        for source in sources
        for name in (source.split() if isinstance(source, str) else typing.get_type_hints(source))
    }


COMPLETIONS = names(completion_create_params.CompletionCreateParamsStreaming, VLLM, TRANSFORMERS)
GENERATE = {field.name for field in dataclasses.fields(TextGenerationInputGenerateParameters)}
PARAMETERS = (COMPLETIONS | GENERATE) - {"prompt", "stream", "stream_options", "logprobs"}
FIELDS = {
    "chat": names(chat.completion_create_params.CompletionCreateParamsStreaming, VLLM, VLLM_CHAT, TRANSFORMERS)
    | {field.name for field in dataclasses.fields(ChatCompletionInput)},
    "completions": COMPLETIONS,
    "invocations": PARAMETERS | {"logprobs", "bad_sequences"},
    "generate": PARAMETERS,
}

NO_BEARING = names(
    "model user safety_identifier store metadata service_tier request_id session_id",  # bookkeeping
    "priority prediction prompt_cache_key prompt_cache_options prompt_cache_retention stream_interval",  # speed
    "use_cache pad_token_id guided_decoding_backend spaces_between_special_tokens",  # another engine's workings
    "length_penalty early_stopping media_io_kwargs mm_processor_kwargs",  # for beams and media, which are refused
)
# A value that asks for something. Any other field is tried with `true`, which has to be refused or change the request.
ASKING = {
    **dict.fromkeys(("n", "best_of", "seed", "top_k", "truncate", "truncate_prompt_tokens", "top_n_tokens"), 2),
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_new_tokens", "min_tokens"), 2),
    **dict.fromkeys(("num_beams", "num_return_sequences", "no_repeat_ngram_size", "top_logprobs", "eos_token_id"), 2),
    **dict.fromkeys(("temperature", "top_p", "min_p", "typical_p", "penalty_alpha"), 0.5),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "repetition_penalty"), 0.5),
    **dict.fromkeys(("stop", "stop_strings", "bad_words", "bad_sequences", "guided_choice"), ("a",)),
    **dict.fromkeys(("stop_token_ids", "allowed_token_ids", "logprob_token_ids", "suppress_tokens"), (1,)),
    **dict.fromkeys(("prompt", "suffix", "guided_regex", "cache_salt", "chat_template", "tool_prompt"), "y"),
    **dict.fromkeys(("skip_special_tokens", "add_generation_prompt", "parallel_tool_calls"), False),
    "include_reasoning": False,
    "prompt_logprobs": 0,
    "messages": [USER, USER],
    "logit_bias": {"1": 1},
    "response_format": {"type": "json_object"},
    "grammar": {"type": "regex", "value": "a"},
    "guided_json": {"type": "null"},
    "structured_outputs": {"regex": "a"},
    "stream_options": {"include_usage": True},
    "tools": TOOLS,
    "tool_choice": "required",
    "function_call": {"name": "f"},
    "modalities": ["text", "audio"],
    "reasoning_effort": "low",
    "verbosity": "low",
    "web_search_options": {},
    "truncation_side": "right",
    "documents": [{"text": "d"}],
    "chat_template_kwargs": {"a": 1},
}
NEEDS = {
    "tool_choice": {"tools": TOOLS},
    "parallel_tool_calls": {"tools": TOOLS},
    "stream_options": {"stream": True},
}
ON_ROUTE = {
    ("completions", "logprobs"): 1,
    ("chat", "do_sample"): False,
    ("completions", "do_sample"): False,
    ("generate", "include_stop_str_in_output"): False,
}
REFUSED = names(
    "audio functions function_call modalities moderation verbosity web_search_options suffix best_of",
    "use_beam_search truncation_side allowed_token_ids prompt_logprobs logprob_token_ids bad_words prompt_embeds",
    "return_tokens_as_token_ids return_token_ids return_prompt_text kv_transfer_params ec_transfer_params",
    "vllm_xargs repetition_detection thinking_token_budget watermarking logits_processors guided_grammar",
    "guided_whitespace_pattern chat_template watermark tool_prompt num_beams",
    "num_return_sequences",
    "adapter_id",  # by the parser: on a model with adapters it is taken out first
)
REFUSED_ON = {"chat": {"echo"}, "completions": set(), "invocations": {"echo"}, "generate": {"n", "echo"}}


def meaning(route, fields):
    """All that decides the reply."""
    renderer = ROUTES[route](json.loads(json.dumps(fields)))
    request = dataclasses.replace(renderer.request, ignored=[], names=None)
    settings = {name: value for name, value in vars(renderer).items() if isinstance(value, bool) or name == "_options"}
    return type(renderer), request, settings


def verdict(route, name):
    base = NEEDS.get(name, {"logprobs": True} if name == "top_logprobs" else {})
    try:
        changed = meaning(route, base | {name: ON_ROUTE.get((route, name), ASKING.get(name, True))})
    except InvalidRequest as error:
        return "refused" if f"`{name}`" in str(error) else str(error)
    return "no bearing" if changed == meaning(route, base) else "honoured"


@pytest.mark.parametrize("route", ROUTES)
def test_every_field_has_its_verdict(route):
    refused = (REFUSED | REFUSED_ON[route]) - ({"best_of", "prompt_logprobs"} if route == "invocations" else set())
    expected = {
        name: "no bearing" if name in NO_BEARING else "refused" if name in refused else "honoured"
        for name in FIELDS[route]
    }
    assert {name: verdict(route, name) for name in expected} == expected


@pytest.mark.parametrize("route", ROUTES)
def test_null_is_absent_in_every_field(route):
    assert meaning(route, dict.fromkeys(FIELDS[route] - {"messages", "prompt"})) == meaning(route, {})


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "fields",
    [
        *({"stop": value} for value in ("", [""], [], {})),
        *({name: []} for name in ("logit_bias", "response_format", "tools", "functions", "bad_words")),
        *({name: -1} for name in ("max_tokens", "max_completion_tokens", "max_new_tokens", "thinking_token_budget")),
        {"modalities": ["text"], "verbosity": "medium", "function_call": "none", "suffix": "", "response_format": {}},
        {"n": 1, "best_of": 1, "num_beams": 1, "watermark": False, "truncation_side": "left", "echo": False},
    ],
    ids=str,
)
def test_a_value_that_asks_for_nothing_is_absent(route, fields):
    assert meaning(route, fields) == meaning(route, {})


def test_a_parameter_at_the_wrong_level_is_named_as_ignored():
    assert djl.parse({"inputs": "x", "temperature": 0.5}, "", djl.FormatSettings(), 0).request.ignored == [
        "temperature"
    ]
    assert ROUTES["chat"]({"parameters": {"max_new_tokens": 2}}).request.ignored == ["parameters"]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ["max_length", "max_time", "bad_words_ids", "suppress_tokens", "penalty_alpha"])
def test_transformers_other_options_are_named_as_ignored(route, name):
    assert ROUTES[route]({name: 9}).request.ignored == [name]


def test_every_kind_of_tool_choice():
    def callable_tools(choice):
        calls = ROUTES["chat"]({"tools": TOOLS, "tool_choice": choice}).request.tool_calls
        return [tool.name for tool in calls.tools], calls.optional

    assert callable_tools("g") == callable_tools(TOOLS[1]) == callable_tools({"function": {"name": "g"}})
    assert callable_tools("g") == (["g"], False)
    for mode in ("auto", "required"):
        allowed = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": TOOLS[1:]}}
        assert callable_tools(allowed) == (["g"], mode == "auto")
    with pytest.raises(InvalidRequest, match=r"`tool_choice\.type` must be function"):
        callable_tools({"type": "custom", "custom": {"name": "g"}})


@pytest.mark.parametrize(
    ("fields", "temperature"),
    [
        *((fields, 1) for fields in ({"top_k": 5}, {"top_p": 0.9}, {"typical_p": 0.9}, {"do_sample": True})),
        *((fields, 0) for fields in ({}, {"top_p": 1}, {"temperature": 1}, {"temperature": 0, "top_k": 5})),
        ({"temperature": 0.5}, 0.5),
    ],
)
def test_tgi_samples_when_tgi_does(fields, temperature):
    parameters = ROUTES["generate"]({"do_sample": False} | fields).request.parameters
    assert (parameters.temperature, parameters.max_new_tokens) == (temperature, REST_OF_CONTEXT)


def for_template(*messages):
    return json.loads(ROUTES["chat"]({"messages": list(messages)}).request.prompts[0].document)["messages"]


CALL = {"name": "f", "arguments": '{"a": "MARK"}'}
MESSAGE_VALUES = {
    "content": "MARK",
    "name": "MARK",
    "refusal": "MARK",
    "tool_call_id": "MARK",
    "function_call": CALL,
    "tool_calls": [{"id": "c", "type": "function", "function": CALL}],
    "audio": {"id": "a", "data": "", "expires_at": 0, "transcript": "MARK"},
    "reasoning": "MARK",
    "reasoning_content": "MARK",
}
MESSAGE_TYPES = [typing.get_type_hints(kind) for kind in typing.get_args(chat.ChatCompletionMessageParam)]


def tag(hints, key):
    """The value of a field that is a `Literal`."""
    value = hints[key]
    while not isinstance(value, str):
        value = typing.get_args(value)[0]
    return value


@pytest.mark.parametrize("hints", MESSAGE_TYPES, ids=lambda hints: tag(hints, "role"))
def test_every_field_of_every_message_reaches_the_template(hints):
    role = tag(hints, "role")
    for name in hints.keys() - {"role"} | ({"reasoning", "reasoning_content"} if role == "assistant" else set()):
        assert "MARK" in json.dumps(for_template({"role": role, "content": "", name: MESSAGE_VALUES[name]})), name


def test_every_type_of_part_is_read_or_refused():
    kinds = (*typing.get_args(chat.ChatCompletionContentPartParam), chat.ChatCompletionContentPartRefusalParam)
    for kind in (tag(typing.get_type_hints(kind), "type") for kind in kinds):
        message = {"role": "assistant", "content": [{"type": kind, kind: "MARK"}]}
        if kind in ("text", "refusal"):
            assert for_template(message) == [{"role": "assistant", "content": "MARK"}]
        else:
            with pytest.raises(
                InvalidRequest, match="must have a URL" if kind == "image_url" else f'a part of type "{kind}"'
            ):
                for_template(message)


@pytest.mark.parametrize(
    "fields",
    [
        *({name: MESSAGE_VALUES.get(name, [])} for name in chat.ChatCompletionMessage.model_fields if name != "role"),
        {"reasoning": "MARK"},
        {"tool_calls": [{"id": "c", "type": "custom", "custom": {"name": "f", "input": "MARK"}}]},
        {"content": "", "tool_calls": []},
    ],
    ids=str,
)
def test_a_reply_is_accepted_as_history(fields):
    reply = chat.ChatCompletionMessage(role="assistant", **fields).model_dump()
    assert ("MARK" in json.dumps(for_template(USER, reply, USER))) == ("MARK" in json.dumps(fields))


def test_the_older_function_messages_become_a_call_and_its_result():
    result = {"role": "function", "name": "f", "content": None}
    _, asked, answered = for_template(USER, {"role": "assistant", "function_call": CALL}, result)
    assert answered == {"role": "tool", "content": "", "name": "f", "tool_call_id": asked["tool_calls"][0]["id"]}
