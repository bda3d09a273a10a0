"""Constraints and tools through a real server, with real clients."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pydantic
import pytest
from huggingface_hub import InferenceClient

from tests.support.schemas import SCHEMAS, WORD, Owner, record, validate
from tests.support.server import Server, is_gone, text_of, write_properties

CHAT = "/v1/chat/completions"
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": record("city", city=WORD)}}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


def user(text):
    return [{"role": "user", "content": text}]


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", http_client=server.client, max_retries=0)


def answer(client, stream, **request):
    if not stream:
        return client.chat.completions.create(model="m", **request).choices[0]
    with client.chat.completions.stream(model="m", **request) as events:
        return events.until_done().current_completion_snapshot.choices[0]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("structured")
    properties = {
        "option.backend_class": "tests.support.parrot:ParrotBackend",
        "option.tool_call_parser": "hermes",
        "option.enable_auto_tool_choice": "true",
        "option.reasoning_parser": "deepseek_r1",
    }
    write_properties(home / "models/m/serving.properties", properties)
    with Server(home) as server:
        yield server.ready()


def worker_of(server):
    return psutil.Process(server.workers()[0]["pid"])


def test_nothing_is_loaded_before_the_first_constraint(server):
    def loaded():
        return any("llguidance" in region.path for region in worker_of(server).memory_maps())

    assert (server.generate("«free»"), loaded()) == ("free", False)
    assert (server.generate("«free»", guided_choice=["bound"]), loaded()) == ("bound", True)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("tool_choice", ["auto", "required", {"type": "function", "function": {"name": "weather"}}])
def test_the_openai_package_completes_a_tool_call_round_trip(server, stream, tool_choice):
    client, messages = client_of(server), user(f"«<think>I should look.</think>\n\n{CALL}»")
    first = answer(client, stream, messages=messages, tools=[WEATHER], tool_choice=tool_choice)
    (call,) = first.message.tool_calls
    assert (first.finish_reason, first.message.reasoning_content) == ("tool_calls", "I should look.")
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})
    assert not first.message.content
    messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": "snowing"}]
    second = answer(client, stream, messages=messages, tools=[WEATHER])
    assert (second.finish_reason, second.message.content) == ("stop", "It is snowing in Oslo, says weather.")


def test_clients_get_values_of_their_own_types(server):
    client = client_of(server)
    choices = client.chat.completions.parse(
        model="m", messages=user("x"), response_format=Owner, n=6, seed=1, extra_body={"logit_bias": {1: -100}}
    ).choices
    assert {choice.message.parsed.pet.kind for choice in choices} == {"cat", "dog"}

    class Place(pydantic.BaseModel):
        city: str

    tools = [openai.pydantic_function_tool(Place, name="weather")]
    (choice,) = client.chat.completions.parse(model="m", messages=user(f"«{CALL}»"), tools=tools).choices
    assert choice.message.tool_calls[0].function.parsed_arguments == Place(city="Oslo")
    options = {"max_tokens": 99, "extra_body": {"guided_json": SCHEMAS[0]}}
    validate(client.completions.create(model="m", prompt="x", **options).choices[0].text, SCHEMAS[0])
    tgi = InferenceClient(server.url)
    validate(tgi.text_generation("x", grammar={"type": "json", "value": SCHEMAS[0]}), SCHEMAS[0])
    assert "".join(tgi.text_generation("x", grammar={"type": "regex", "value": "é{3}"}, stream=True)) == "ééé"


def test_a_template_may_open_the_thinking(server):
    body = {"messages": user("«Hm</think>Yes»"), "chat_template_kwargs": {"opening": "<think>\n"}}
    message = server.post(body, CHAT).json()["choices"][0]["message"]
    assert message == {"role": "assistant", "reasoning_content": "Hm", "content": "Yes"}


def test_refusals_have_each_apis_status_and_name_the_cause(server):
    impossible = {"guided_json": {"type": "string", "minLength": 2, "maxLength": 1}}
    for path, status, body, cause in (
        (CHAT, 400, {"messages": user("x"), **impossible}, "Unsatisfiable"),
        ("/generate_stream", 422, {"inputs": "x", "parameters": impossible}, "Unsatisfiable"),
        ("/invocations", 424, {"inputs": "x", "parameters": impossible}, "Unsatisfiable"),
        (
            CHAT,
            400,
            {"messages": user("x"), "tools": [WEATHER], "chat_template_kwargs": {"deaf": 1}},
            "ignores `tools`",
        ),
    ):
        reply = server.post(body, path)
        assert (reply.status_code, cause in reply.text) == (status, True), reply.text
    reply = server.post({"inputs": "x", "parameters": {"guided_json": {"const": 1, "nullable": True}}})
    assert reply.headers["x-ignored-fields"] == "guided_json.nullable"


def test_no_reference_is_fetched(server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"
        for schema in ({"$ref": url}, {"$ref": "#/x", "x": {"$ref": url}}):
            assert server.post({"messages": user("x"), "guided_json": schema}, CHAT).status_code == 400
        server.post({"messages": user("x"), "guided_json": {"$schema": url, "$id": url, "const": 1}}, CHAT)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_constrained_stream_outlives_its_worker(server):
    parameters = {"guided_regex": "([a-z]{3}[0-9]é){40}", "temperature": 1, "seed": 5}
    stream = server.stream("slowly", 400, **parameters).read(8)
    worker = worker_of(server)
    helpers = worker.children()
    os.kill(worker.pid, signal.SIGKILL)
    resumed = text_of(stream.read().records)
    assert server.metric("resumptions_total") == 1
    assert (len(resumed), resumed) == (200, server.generate("slowly", 400, **parameters))
    assert all(is_gone(helper.pid) for helper in helpers)


def test_the_template_alone_chooses_the_parsers_and_a_streamed_call_outlives_its_worker(start, tmp_path):
    template = (
        "{# <tool_call> <function= <parameter= <think> #}"
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    model = {"option.backend_class": "tests.support.parrot:ParrotBackend", "option.chat_template": template}
    write_properties(tmp_path / "models/m/serving.properties", model)
    server, city = start().ready(), "Llanfair " * 20
    call = f"<tool_call>\n<function=weather>\n<parameter=city>\n{city}\n</parameter>\n</function>\n</tool_call>"
    request = {"messages": user(f"slowly «<think>Hm</think>{call}»"), "tools": [WEATHER], "reasoning_effort": "low"}
    buffered = server.post(request, CHAT)
    assert buffered.headers.get("x-ignored-fields") == "reasoning_effort", buffered.text
    worker = worker_of(server)
    with client_of(server).chat.completions.stream(model="m", **request) as events:
        next(one for one in events if one.type == "tool_calls.function.arguments.delta" and "Llan" in one.arguments)
        worker.kill()
        message = events.until_done().current_completion_snapshot.choices[0].message
    assert (message.reasoning_content, json.loads(message.tool_calls[0].function.arguments)) == ("Hm", {"city": city})
    assert server.metric("resumptions_total") == 1


@pytest.mark.slow
def test_smollm2_keeps_to_two_hundred_schemas_and_calls_a_tool(start, tmp_path):
    from tests.support.checkpoints import SMOLLM2, from_hub

    model = {"option.model_id": from_hub(SMOLLM2), "option.max_model_len": 512}
    write_properties(tmp_path / "models/m/serving.properties", model)
    client = client_of(start().ready())

    def sample(schema):
        wanted = {"type": "json_schema", "json_schema": {"name": "example", "schema": schema}}
        options = {"response_format": wanted, "n": 11, "max_tokens": 64, "seed": 0}
        reply = client.chat.completions.create(model="m", messages=user("Give an example in JSON."), **options)
        return [(choice.message.content, schema) for choice in reply.choices if choice.finish_reason == "stop"]

    with ThreadPoolExecutor(4) as threads:
        whole = [pair for pairs in threads.map(sample, SCHEMAS) for pair in pairs]
    for text, schema in whole:
        validate(text, schema)
    assert len(whole) >= 200

    request = {"messages": user("What is the weather in Oslo?"), "tools": [WEATHER], "temperature": 0}
    for stream in (False, True):
        first = answer(client, stream, tool_choice="required", parallel_tool_calls=False, **request)
        (call,) = first.message.tool_calls
        assert json.loads(call.function.arguments) == {"city": "Oslo"}
        messages = [*request["messages"], first.message, {"role": "tool", "tool_call_id": call.id, "content": "Snow"}]
        assert answer(
            client, stream, messages=messages, tools=[WEATHER], tool_choice="none", max_tokens=9
        ).message.content
