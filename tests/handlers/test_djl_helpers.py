"""The helpers of `djl_python` that handlers and their tests call, and the built-in service with no server."""

import asyncio
import json
from types import SimpleNamespace

import numpy
import pytest

from djl_python import Output, test_model
from djl_python.async_utils import handle_streaming_response
from djl_python.encode_decode import decode_csv, encode_csv
from djl_python.huggingface import HuggingFaceService
from djl_python.input_parser import parse_adapters
from djl_python.request_io import TextInput
from rollserve_engine.handlers.context import context
from rollserve_engine.handlers.output_formatting import session_factory
from rollserve_engine.handlers.replies import is_rolling_step, reply_of, split
from rollserve_engine.protocol.generate import GeneratedToken
from rollserve_engine.protocol.invoke import ReplyFormat
from rollserve_engine.protocol.sampling_params import Tool, ToolCalls


def test_csv_both_ways():
    text = encode_csv([{"inputs": "a,b"}, {"inputs": "c"}])
    assert decode_csv(test_model.create_text_request(text)) == {"inputs": ["a,b", "c"]}
    assert decode_csv(test_model.create_text_request("1,2"), require_headers=False)["inputs"].tolist() == [[1, 2]]


def test_zero_is_no_key():
    assert test_model.create_numpy_request([numpy.ones(2)]).get_as_numpy(0)[0].tolist() == [1, 1]


def test_an_outputs_helpers():
    assert Output().finalize(max, 1, 2).execute_finalize() == 2
    assert Output().execute_finalize() is None
    assert Output._encode_json(["é"]).decode().split() == ["[", '"é"', "]"]
    assert test_model.extract_output_as_string(Output().add("a", "x").add("b", "y"), "y") == "b"


def test_parse_adapters_takes_them_from_the_body():
    parse_adapters(request := TextInput(), test_model.create_text_request(""), document := {"adapters": ["fr"]})
    assert (request.adapters, document) == (["fr"], {})


@pytest.mark.parametrize("count", [1, 2])
def test_a_batch_made_for_a_test_comes_apart(count):
    headers = [{"who": str(index)} for index in range(count)]
    items = test_model.create_concurrent_batch_request(list(range(count)), headers).get_batches()
    assert [(item.get_as_json(), item.properties) for item in items] == list(enumerate(headers))


def test_a_stream_formatter_may_keep_its_own_history():
    async def chunks():
        for chunk in "abc":
            yield chunk

    def formatter(chunk, history):
        return "".join([*history, chunk]), chunk == "b", [*history, chunk]

    async def collect():
        return [output async for output in handle_streaming_response(chunks(), formatter, accumulate_chunks=True)]

    assert list(map(test_model.extract_output_as_string, asyncio.run(collect()))) == ["a\n", "ab\n"]


def test_each_request_of_a_batch_gets_its_own_frame_and_headers():
    output = Output().add_property("batch_1_Content-Type", "text/x").add_property("All", "1")
    for index in range(2):
        output.add(Output.binary_encode({"data": index, "last": True}), batch_index=index)
    assert [(reply.body, reply.headers) for reply in (reply_of(0, one) for one in split(output, 2))] == [
        (b"0", {"all": "1"}),
        (b"1", {"all": "1", "content-type": "text/x"}),
    ]


def test_a_rolling_step_in_json_counts_only_where_a_rolling_batch_was_asked_for():
    step = Output().add_as_json({"data": "a", "last": False}, batch_index=0)
    assert (is_rolling_step(step, in_json=True), is_rolling_step(step, in_json=False)) == (True, False)


def test_an_embeddings_request_is_guarded_and_keeps_its_schema(monkeypatch):
    def guard(payload: dict):
        if payload["input"] == "bomb":
            raise ValueError("not allowed")
        return TextInput(input_text=payload["input"].upper(), parameters={"output_formatter": None})

    def embed(text):
        inputs = test_model.create_json_request({"model": "m", "input": text, "encoding_format": "base64"})
        inputs.strict = True
        return test_model.extract_output_as_input(service.inference(inputs)).get_as_json()

    monkeypatch.setattr(context, "input_formatter", guard)
    service = HuggingFaceService()
    service.initialized = True
    service._task = SimpleNamespace(stream=lambda _: None, run=lambda requests: [one.document for one in requests])
    assert embed("cat") == {"model": "m", "encoding_format": "base64", "input": "CAT"}
    assert "not allowed" in embed("bomb")["error"]


def formatted(formatter, reply, text):
    session = session_factory(formatter, async_style=False)(TextInput(), reply, [0])
    return session.push(GeneratedToken(0, 0, text, 0.0, finish_reason="eos_token"))


def test_a_formatter_is_shown_a_chats_reasoning_and_tool_calls_apart():
    def redact(response):
        message = response.choices[0].message
        message.reasoning_content, message.tool_calls[0].function.arguments = message.reasoning_content.upper(), "{}"
        return response

    calls = ToolCalls([Tool("f", "{}")], "hermes", parallel=True, optional=True)
    reply = ReplyFormat(is_chat=True, tool_calls=calls, thinks=True, thinking=True)
    text = 'hm</think><tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>'
    message = json.loads(formatted(redact, reply, text))["choices"][0]["message"]
    assert (message["reasoning_content"], message["tool_calls"][0]["function"]) == (
        "HM",
        {"name": "f", "arguments": "{}"},
    )


@pytest.mark.parametrize(
    ("result", "event"),
    [("data: x\n", "data: x\n\n"), ("x\ny", "data: x\ndata: y\n\n"), ({"a": 1}, 'data: {"a": 1}\n\n'), ("", "")],
)
def test_what_a_formatter_makes_of_an_event_is_still_an_event(result, event):
    def replace(chunk):
        return result if "choices" in chunk else chunk

    assert formatted(replace, ReplyFormat(streams=True, events=True), "a") == event + "data: [DONE]\n\n"
