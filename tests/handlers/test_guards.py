"""No route goes around a model's formatters, and no handler's reply goes to the wrong caller."""

import json

import openai
import pytest

from rollserve_engine.handlers.input_formatting import without_second_bos
from tests.support.scripted import CHAT_TEMPLATE
from tests.support.server import SCRIPTED, Server, body, handler_model, records

# Each refuses "bomb", and turns "cat" into "dog".
GUARD = """
    import json
    from djl_python.input_parser import format_input, input_formatter

    def guard(text):
        if "bomb" in text:
            raise ValueError("not allowed")
        return text.replace("cat", "dog")
"""
ON_THE_BODY = """
    @input_formatter
    def read(payload: dict):
        return json.loads(guard(json.dumps(payload)))
"""
ON_THE_TEXT = """
    @input_formatter
    def read(item, **kwargs):
        request = format_input(item, **kwargs)
        request.input_text = guard(request.input_text)
        return request
"""
INPUT_FN = """
    def input_fn(data, content_type):
        return json.loads(guard(data.decode()))
"""
PARSE_INPUT = """
    from djl_python.tensorrt_llm import TRTLLMService

    class Service(TRTLLMService):
        def parse_input(self, inputs):
            asked = inputs.get_as_json()
            text = asked.get("inputs") or asked.get("prompt") or asked["messages"][-1]["content"]
            return [guard(text)], [1], [{"max_new_tokens": 8, "output_formatter": None}], {}, [inputs]

    service = Service()

    def handle(inputs):
        if not service.initialized:
            service.initialize(inputs.get_properties())
        return None if inputs.is_empty() else service.inference(inputs)
"""
WRAPPER = """
from djl_python.huggingface import handle as built_in

def handle(inputs):
    return built_in(inputs)
"""
REDACTS = """
    from djl_python.output_formatter import output_formatter

    @output_formatter
    def redact(response):
        if response.model == "redacts":
            response.choices[0].text = "REDACTED"
        else:
            response["choices"][0]["text"] = "REDACTED"
        return response
"""
BY_TOKEN = """
    def write(token, first, last, details, text, request_id):
        return json.dumps({"text": token.text.upper(), **details}) + "\\n"

    @input_formatter
    def read(item, **kwargs):
        request = format_input(item, **kwargs)
        request.parameters["output_formatter"] = write
        return request
"""
# It is written so that its source does not give it away.
EXTENDS = PARSE_INPUT.replace(
    """asked = inputs.get_as_json()
            text = asked.get("inputs") or asked.get("prompt") or asked["messages"][-1]["content"]""",
    "(text,), *_ = super().parse_input(inputs)",
)
DROPS = """
    @input_formatter
    def read(payload: dict):
        return {"inputs": payload.get("inputs") or payload["prompt"]}
"""
OWN_BATCH = """
    from djl_python import Output

    active = []

    def handle(inputs):
        if not inputs.is_empty():
            active.append(inputs.get_as_json()["inputs"])
            return Output().add(Output.binary_encode(dict(data=active[0], last=len(active) > 1)), batch_index=0)
"""
FRAMES = """
    from djl_python import Output

    def frame(**fields):
        return Output().add(Output.binary_encode(fields)).add_property("Content-Type", "text/plain")

    async def count():
        for number in range(9):
            yield frame(data=number, last=number == 2)

    async def handle(inputs):
        asked = inputs.get_as_json()
        return count() if "stream" in asked else frame(last=True, **asked)
"""
TABULAR = """
    class Model:
        def predict(self, rows):
            return rows.sum(axis=1)

    def model_fn(model_dir):
        return Model()
"""
GUARDED = ["body", "text", "input_fn", "parse_input", "extends"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    store, engine = home / "models", SCRIPTED | {"option.chat_template": CHAT_TEMPLATE}
    for name, source in {
        "text": GUARD + ON_THE_TEXT,
        "input_fn": GUARD + INPUT_FN,
        "parse_input": GUARD + PARSE_INPUT,
        "drops": GUARD + DROPS,
        "redacts": REDACTS,
        "tokens": GUARD + BY_TOKEN,
    }.items():
        handler_model(store / name, source, engine)
    parts = {"option.chat_template": "{% for part in messages[-1].content %}{{ part.text }}{% endfor %}"}
    handler_model(store / "extends", GUARD + EXTENDS, engine | parts)
    # Its formatter is in model.py, and its entry point is another file.
    wrapped = engine | {"option.entryPoint": "wrapper.py", "option.rolling_batch": "auto"}
    (handler_model(store / "body", GUARD + ON_THE_BODY, wrapped) / "wrapper.py").write_text(WRAPPER)
    handler_model(store / "own_batch", OWN_BATCH, {"option.rolling_batch": "auto", "retry_threshold": 99})
    handler_model(store / "frames", FRAMES)
    handler_model(store / "tabular", TABULAR, {"option.entryPoint": "djl_python.sklearn_handler"})
    with Server(home, settings={"sagemaker_runtime": "true"}) as server:
        yield server.ready()


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def chat(text):
    return [{"role": "user", "content": text}]


def on_every_route(server, model, text):
    lines = {"content-type": "application/jsonlines"}
    return {
        "djl": server.post(body(text), f"/predictions/{model}"),
        "djl chat": server.post({"messages": chat(text)}, f"/predictions/{model}"),
        "batch": server.client.post(f"/predictions/{model}", content=json.dumps(body(text)), headers=lines),
        "sagemaker": server.post(body(text), f"/endpoints/{model}/invocations"),
        "tgi": server.post(body(text), f"/generate?model_name={model}"),
        "completions": server.post({"model": model, "prompt": text}, "/v1/completions"),
        "chat": server.post({"model": model, "messages": chat(text)}, "/v1/chat/completions"),
        "responses": server.post({"model": model, "input": text}, "/v1/responses"),
        "messages": server.post({"model": model, "messages": chat(text), "max_tokens": 8}, "/v1/messages"),
    }


@pytest.mark.parametrize("model", GUARDED)
def test_an_input_formatter_rejects_and_rewrites_on_every_route(server, model):
    refused = on_every_route(server, model, "say=bomb>")
    assert [route for route, reply in refused.items() if "not allowed" not in reply.text] == []
    assert [refused[route].status_code for route in ("djl", "tgi", "completions", "chat")] == [424, 422, 400, 400]
    replies = on_every_route(server, model, "say=cat>")
    assert {route: reply.text for route, reply in replies.items() if '"dog"' not in reply.text} == {}
    assert replies["tgi"].json()["generated_text"] == "dog"
    assert replies["completions"].json()["choices"][0]["text"] == "dog"
    assert replies["chat"].json()["choices"][0]["message"]["content"] == "dog"


@pytest.mark.parametrize("model", ["body", "text", "parse_input"])
def test_a_reformatted_request_streams_as_the_client_asked(client, model):
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(model=model, messages=chat("say=cat>"), **options)
    assert ("".join(chunk.choices[0].delta.content or "" for chunk in chunks), last.model) == ("dog", model)
    assert last.usage.completion_tokens == 4


def test_a_second_prompt_cannot_slip_past_the_formatter(server):
    reply = server.post({"prompt": "say=a>", "messages": chat("say=b>")}, "/predictions/body")
    assert (reply.status_code, "both `messages` and `prompt`" in reply.text) == (424, True)


def test_an_async_formatters_edits_are_kept(server, client):
    assert server.post(body("say=ab>"), "/predictions/redacts").json()["choices"][0]["text"] == "REDACTED"
    streamed = records(server.post(body("say=ab>", stream=True), "/predictions/redacts"))
    assert {line["choices"][0]["text"] for line in streamed} == {"REDACTED"}
    assert client.completions.create(model="redacts", prompt="say=ab>").choices[0].text == "REDACTED"
    reply = client.chat.completions.create(model="redacts", messages=chat("say=ab>"))
    assert reply.choices[0].message.content == "REDACTED"
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(model="redacts", messages=chat("say=ab>"), **options)
    assert ({chunk.choices[0].delta.content for chunk in chunks}, last.usage.completion_tokens) == ({"REDACTED"}, 3)


def test_a_reply_of_blocks_is_made_of_the_formatters_chat_completion(server, client):
    reply = client.responses.create(model="redacts", input="say=ab>")
    assert reply.output_text == client.responses.retrieve(reply.id).output_text == "REDACTED"
    *_, last = client.responses.create(model="redacts", input="say=ab>", stream=True)
    assert (last.response.output_text.replace("REDACTED", ""), last.response.usage.output_tokens) == ("", 3)
    asked = {"model": "redacts", "messages": chat("say=ab>"), "max_tokens": 8}
    assert server.post(asked, "/v1/messages").json()["content"] == [{"type": "text", "text": "REDACTED"}]
    assert server.post(asked, "/v1/messages/count_tokens").json() == {"input_tokens": 7}


@pytest.mark.parametrize("field", [{"logprobs": 1}, {"echo": True}, {"n": 2}, {"prompt": ["a>", "b>"]}])
def test_what_would_go_around_an_output_formatter_is_refused_by_name(server, field):
    reply = server.post({"model": "redacts", "prompt": "say=ab>"} | field, "/v1/completions")
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, *field)


def test_a_route_that_a_formatters_reply_does_not_fit_is_refused(server):
    replies = on_every_route(server, "tokens", "say=ab>")
    refused = [replies.pop(route) for route in ("completions", "responses", "messages", "tgi")]
    refused.append(server.post(body("a>"), "/generate?model_name=redacts"))
    assert [reply.status_code for reply in refused if "output formatter" in reply.text] == [400, 400, 400, 422, 422]
    assert [line["text"] for line in records(replies["chat"])] == ["A", "B", ""]
    assert {route: reply.text for route, reply in replies.items() if "A" not in reply.text} == {}


def test_a_legacy_formatter_sees_the_tokens_so_far_and_plain_parameters(server):
    lines = records(server.post(body("say=ab>", details=True), "/predictions/tokens"))
    assert [[token["text"] for token in line["tokens"]] for line in lines] == [["a"], ["a", "b"], ["a", "b", ""]]
    assert lines[0]["parameters"] == {"max_new_tokens": 8, "details": True}


def test_a_handler_with_a_rolling_batch_of_its_own_answers_nobody(server):
    for text in ("first's secret", "second"):
        reply = server.post({"inputs": text}, "/predictions/own_batch")
        assert (reply.status_code, "rolling batch of its own" in reply.text) == (424, True)
        assert "secret" not in reply.text


def test_frames_are_unwrapped_and_an_async_handler_need_not_expect_the_warm_up_call(server):
    reply = server.post({"data": "é"}, "/predictions/frames")
    assert (reply.text, reply.headers["content-type"]) == ("é", "text/plain")
    assert server.post({"stream": 1}, "/predictions/frames").text == "012"
    reply = server.post({"data": "", "code": 403, "error": "no"}, "/predictions/frames")
    assert (reply.status_code, reply.json()["error"]) == (403, "no")


def test_the_scikit_learn_entry_point_is_served_through_model_fn(server):
    assert server.post({"inputs": [1, 2]}, "/predictions/tabular").json() == {"predictions": [3]}


def test_the_clients_length_holds_behind_an_input_formatter(server):
    reply = server.post(body("say=abcdef>", 2), "/generate?model_name=drops")
    assert reply.json()["generated_text"] == "ab"
    reply = server.post({"model": "drops", "prompt": "say=abcdef>", "max_new_tokens": 3}, "/v1/completions")
    assert reply.json()["choices"][0]["text"] == "abc"


def test_a_rendered_chat_gets_no_second_bos():
    assert without_second_bos({"inputs": ["<s>a"]}, "<s>")["parameters"] == {"add_special_tokens": False}
    assert without_second_bos({"inputs": "a"}, "<s>") == {"inputs": "a"}
