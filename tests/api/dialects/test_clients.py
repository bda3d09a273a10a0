"""The Responses API and the Messages API through a real server, judged by their own SDKs."""

import json
import os
import signal
from itertools import groupby

import anthropic
import openai
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.schemas import WORD, record
from tests.support.scripted import expected_text, prompt

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
CITY = record("city", city=WORD)
FUNCTION, TOOL = {"type": "function", "name": "weather", "parameters": CITY}, {"name": "weather", "input_schema": CITY}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
TURN = f"«<think>I should look.</think>\n\nOne moment.{CALL}»"
ANSWER = "It is snowing in Oslo, says weather."
THINKING = {"type": "enabled", "budget_tokens": 1024}


class Place(pydantic.BaseModel):
    city: str


def user(content):
    return [{"role": "user", "content": content}]


def openai_client(server, name="ann"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=f"{name}-0123456789abcdef", max_retries=0)


def anthropic_client(server, name="ann"):
    return anthropic.Anthropic(base_url=server.url, api_key=f"{name}-0123456789abcdef", max_retries=0)


@pytest.fixture(scope="module")
def responses(server):
    with openai_client(server) as client:
        yield client.responses


@pytest.fixture(scope="module")
def messages(server):
    with anthropic_client(server) as client:
        yield client.messages


def respond(responses, stream, **request):
    if not stream:
        return responses.create(**{"model": "m"} | request)
    with responses.stream(**{"model": "m"} | request) as events:
        return list(events)[-1].response


def message(messages, stream, /, **request):
    request = {"model": "m", "max_tokens": 300} | request
    if not stream:
        return messages.create(**request)
    with messages.stream(**request) as events:
        return events.get_final_message()


def events_of(text):
    pairs = [event.split("\n") for event in text.removesuffix("\n\n").split("\n\n")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in pairs]
    assert [name for name, _ in pairs] == [f"event: {event['type']}" for event in events]
    return events


def kinds(events):
    return [kind.removeprefix("response.") for kind, _ in groupby(event["type"] for event in events)]


def validate(kind, values):
    """The SDKs themselves let a missing or mistyped field pass."""
    adapter = pydantic.TypeAdapter(kind)
    return [adapter.validate_python(value) for value in values]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("history", ["sent", "stored", "referenced"])
def test_a_response_calls_a_tool_and_the_next_reads_its_result(responses, stream, history):
    first = respond(responses, stream, input=TURN, tools=[FUNCTION])
    thought, _, call = first.output
    assert (first.status, thought.content[0].text, first.output_text) == ("completed", "I should look.", "One moment.")
    assert (call.name, json.loads(call.arguments), call.status) == ("weather", {"city": "Oslo"}, "completed")
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens / 2
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "snowing"}
    asked = {
        "sent": {"input": [*user(TURN), *first.output, result]},
        "stored": {"input": [result], "previous_response_id": first.id},
        "referenced": {"input": [*user(TURN), *({"id": item.id} for item in first.output), result]},
    }[history]
    second = respond(responses, stream, tools=[FUNCTION], **asked)
    assert second.output_text == ANSWER
    assert responses.input_tokens.count(model="m", tools=[FUNCTION], **asked).input_tokens == second.usage.input_tokens


def test_a_responses_stream_has_every_event_in_the_sdks_types(server):
    asked = {"model": "m", "input": TURN.replace(CALL, CALL * 2), "tools": [FUNCTION], "top_logprobs": 2}
    events = events_of(server.post(asked | {"stream": True}, RESPONSES).text)
    *_, last = validate(ResponseStreamEvent, events)
    part = "output_item.added content_part.added {0}.delta {0}.done content_part.done output_item.done "
    call = "output_item.added function_call_arguments.delta function_call_arguments.done output_item.done "
    items = part.format("reasoning_text") + part.format("output_text") + call * 2
    assert kinds(events) == ["created", "in_progress", *items.split(), "completed"]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    output = events[-1]["response"]["output"]
    assert output == [event["item"] for event in events if event["type"] == "response.output_item.done"]
    for index, item in enumerate(output):
        own = [event for event in events if event.get("item_id") == item["id"]]
        assert {event["output_index"] for event in own} == {index}
        assert "".join(event.get("delta", "") for event in own) == (item.get("arguments") or item["content"][0]["text"])
    (buffered,) = validate(Response, [server.post(asked, RESPONSES).json()])
    assert (buffered.output[1].content, buffered.usage) == (last.response.output[1].content, last.response.usage)
    assert "".join(entry.token for entry in buffered.output[1].content[0].logprobs) == "One moment."


def test_both_sdks_get_values_of_their_own_types(responses, messages):
    text, expected = '«{"city": "Oslo"} and more»', Place(city="Oslo")
    assert responses.parse(model="m", input=text, text_format=Place).output_parsed == expected
    assert messages.parse(model="m", messages=user(text), max_tokens=99, output_format=Place).parsed_output == expected


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_is_cut_off_says_so(responses, messages, stream):
    cut = respond(responses, stream, input="«<think>a</think>" + "long " * 9 + "»", max_output_tokens=9)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in cut.output] == ["completed", "incomplete"]
    whole = respond(responses, stream, input=f"«{CALL}»", tools=[FUNCTION]).usage.output_tokens
    cut = respond(responses, stream, input=f"«{CALL}»", tools=[FUNCTION], max_output_tokens=whole - 6)
    assert [item.status for item in cut.output if item.type == "function_call"] == ["incomplete"] * stream
    cut = message(messages, stream, messages=user(f"«{CALL}»"), tools=[TOOL], max_tokens=whole - 6)
    assert cut.stop_reason == "max_tokens"


def test_a_stored_response_is_only_for_its_own_key(server, responses):
    made = responses.create(model="m", input="«secret»", metadata={"a": "é"})
    assert responses.retrieve(made.id) == made
    other = openai_client(server, "bob").responses
    for call in (other.retrieve, other.delete, lambda _: other.create(model="m", input=[{"id": made.output[0].id}])):
        with pytest.raises(openai.NotFoundError, match="not stored for this key"):
            call(made.id)

    def refusal(client, id):
        with pytest.raises(openai.BadRequestError) as raised:
            client.create(model="m", input="x", previous_response_id=id)
        return raised.value.code

    assert refusal(other, made.id) == "previous_response_not_found"
    responses.delete(made.id)
    unstored = responses.create(model="m", input="«a»", store=False)
    assert refusal(responses, made.id) == refusal(responses, unstored.id) == "previous_response_not_found"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("choice", [{"type": "auto"}, {"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_message_calls_a_tool_and_the_next_reads_its_result(messages, stream, choice):
    script = TURN if choice["type"] == "auto" else TURN.replace("One moment.", "")
    first = message(messages, stream, messages=user(script), tools=[TOOL], tool_choice=choice, thinking=THINKING)
    thought, *_, call = first.content
    assert (first.stop_reason, thought.thinking, bool(thought.signature)) == ("tool_use", "I should look.", True)
    assert (call.id[:6], call.name, call.input) == ("toolu_", "weather", {"city": "Oslo"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "snowing"}]}
    history = [*user(script), {"role": "assistant", "content": first.content}, *user([result])]
    asked = {"messages": history, "tools": [TOOL], "system": [{"type": "text", "text": "Be brief."}]}
    second = message(messages, stream, **asked)
    assert (second.stop_reason, [block.text for block in second.content]) == ("end_turn", [ANSWER])
    assert messages.count_tokens(model="m", **asked).input_tokens == second.usage.input_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_the_tool_runner_carries_on_without_a_thread(server, stream):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """The weather in a city now."""
        return "snowing"

    asked = {"model": "m", "max_tokens": 300, "messages": user(TURN), "tools": [weather], "stream": stream}
    assert anthropic_client(server).beta.messages.tool_runner(**asked).until_done().content[0].text == ANSWER


def test_a_messages_stream_has_every_event_in_the_sdks_types(server):
    asked = {"model": "m", "messages": user(TURN[:-1] + " Done.»"), "tools": [TOOL], "max_tokens": 300}
    reply = server.post(asked | {"stream": True, "thinking": THINKING}, MESSAGES)
    validate(RawMessageStreamEvent, events := events_of(reply.text))
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert kinds(events) == ["message_start", *block * 4, "message_delta", "message_stop"]
    opened = [(event["index"], event["content_block"]["type"]) for event in events if "content_block" in event]
    assert opened == list(enumerate(["thinking", "text", "tool_use", "text"]))
    assert reply.headers["x-ignored-fields"] == "thinking.budget_tokens"
    (unasked,) = validate(Message, [server.post(asked, MESSAGES).json()])
    assert [block.type for block in unasked.content] == ["text", "tool_use"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_message_says_why_it_stopped(messages, stream):
    def stop(text, **request):
        reply = message(messages, stream, model="s", messages=user(text), **request)
        return reply.stop_reason, reply.stop_sequence, reply.usage.output_tokens

    assert stop(prompt(say="1 2 3"), stop_sequences=["3", " 2"]) == ("stop_sequence", " 2", 3)
    assert stop(prompt(say=""), stop_sequences=["3"]) == ("end_turn", None, 1)
    assert stop("a>", max_tokens=5) == ("max_tokens", None, 5)
    assert stop("a>", max_tokens=0) == ("max_tokens", None, 0)
    assert stop("a>", max_tokens=4096) == ("model_context_window_exceeded", None, 198)


@pytest.mark.parametrize("stream", [False, True])
def test_usage_tells_what_the_cache_held(responses, messages, stream):
    text = prompt(**{f"{stream:d}cached": "abcde", "say": "ok"})
    usages = [message(messages, stream, model="s", messages=user(text)).usage for _ in range(2)]
    assert [(one.input_tokens, one.cache_read_input_tokens) for one in usages] == [(21, 0), (1, 20)]
    usage = respond(responses, stream, model="s", input=text).usage
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (21, 20)


def test_a_prompt_that_does_not_fit_is_counted_and_refused(responses, messages):
    assert messages.count_tokens(model="s", messages=user("a" * 9000)).input_tokens == 9000
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        message(messages, True, model="s", messages=user("a" * 9000))
    with pytest.raises(openai.BadRequestError, match="lower `max_output_tokens`") as raised:
        responses.create(model="s", input="a>", max_output_tokens=500)
    assert raised.value.code == "context_length_exceeded"


def test_a_stream_that_fails_raises_in_both_sdks(server, responses, messages):
    with pytest.raises(openai.APIError, match="the script says fail"):
        respond(responses, True, model="s", input=prompt(error=3))
    with pytest.raises(anthropic.APIStatusError, match="the script says fail"):
        message(messages, True, model="s", messages=user(prompt(error=3)))
    events = events_of(server.post({"model": "s", "input": prompt(error=3), "stream": True}, RESPONSES).text)
    assert [event.type for event in validate(ResponseStreamEvent, events)[-2:]] == ["error", "response.failed"]


def test_errors_have_each_apis_shape(server):
    def refusal(name="ann", **request):
        with pytest.raises(anthropic.APIStatusError) as raised:
            message(anthropic_client(server, name).messages, False, **{"messages": user("«a»")} | request)
        return raised.value.status_code, ErrorResponse.model_validate(raised.value.body).error.type

    assert refusal("nobody") == (401, "authentication_error")
    assert refusal(model="absent") == (404, "not_found_error")
    assert refusal(tools=[{"type": "web_search_20250305", "name": "web_search"}]) == (400, "invalid_request_error")
    assert refusal(model="s", messages=user(prompt(error=0))) == (500, "api_error")
    poor = openai_client(server, "poor").responses
    poor.create(model="m", input="«more than a minute's worth»")
    assert refusal("poor") == (429, "rate_limit_error")
    with pytest.raises(openai.RateLimitError) as raised:
        poor.create(model="m", input="x")
    assert (raised.value.code, "retry-after" in raised.value.response.headers) == ("rate_limit_exceeded", True)
    assert server.post({}, f"{MESSAGES}/batches").json()["error"]["type"] == "not_found_error"


def test_the_examples_in_the_openapi_document_work(server):
    schemas = server.client.get("/openapi.json").json()["components"]["schemas"]
    for name, path in (("ResponseRequest", RESPONSES), ("MessageRequest", MESSAGES)):
        reply = server.post(schemas[name]["examples"][0] | {"model": "m"}, path)
        assert (reply.status_code, "x-ignored-fields" in reply.headers) == (200, False)


def test_both_streams_outlive_their_worker(server, responses, messages):
    text, resumed = prompt(delay=0.02, name="resumed"), server.metric("resumptions_total")
    greedy = {"model": "s", "extra_body": {"temperature": 0}}
    message(messages, False, messages=user(text), max_tokens=0, **greedy)
    with (
        responses.stream(input=text, max_output_tokens=40, **greedy) as response,
        messages.stream(messages=user(text), max_tokens=40, **greedy) as reply,
    ):
        os.kill(server.workers("s")[0]["pid"], signal.SIGKILL)
        response, reply = list(response)[-1].response, reply.get_final_message()
    assert response.output_text == reply.content[0].text == expected_text(text, 40)
    assert response.usage.input_tokens_details.cached_tokens == reply.usage.cache_read_input_tokens == 20
    assert server.metric("resumptions_total") == resumed + 2
