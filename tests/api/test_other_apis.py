"""Chat, TGI's routes, batch transform and the OpenAPI document."""

import json
from types import SimpleNamespace

import httpx
import pytest
from openapi_spec_validator import validate

from rollserve.app import Apis
from rollserve.config.server import load_server_config
from rollserve.metrics import Metrics
from tests.support.scripted import CHAT_TEMPLATE, expected_text, prompt
from tests.support.server import Server, body, handler_model, records, scripted_model, text_of

TEMPLATE = """\
{% if messages[0].role == "assistant" %}{{ raise_exception("the user speaks first") }}{% endif -%}
{% for message in messages %}{{ message.role }}:{{ message.content }}|{% endfor -%}
{{ extra }}{{ ">" * add_generation_prompt }}"""
CHAT = "/v1/chat/completions"
LINES = {"content-type": "application/jsonlines"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    settings = {"option.max_model_len": 200, "option.max_rolling_batch_size": 4, "job_queue_size": 2}
    scripted_model(home / "models/m", settings | {"option.chat_template": CHAT_TEMPLATE})
    (scripted_model(home / "more/roles", {"option.chat_template": "chat.jinja"}) / "chat.jinja").write_text(TEMPLATE)
    with Server(home, settings={"allowed_model_urls": home / "more"}) as server:
        server.listening().client.post("/models", params={"url": str(home / "more/roles")}).raise_for_status()
        yield server.ready()


def chat(text, **fields):
    return {"messages": [{"role": "user", "content": text}], "temperature": 0, **fields}


def test_the_template_gets_roles_parts_and_variables(server):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": "s"}, {"role": "user", "content": parts}]
    asked = {"model": "roles", "messages": messages, "temperature": 0, "max_completion_tokens": 5}
    reply = server.post(asked | {"chat_template_kwargs": {"extra": "!"}}, CHAT).json()
    spelt = "system:s|user:a\nb|!>"
    assert reply["choices"][0]["message"] == {"role": "assistant", "content": expected_text(spelt, 5)}
    counts = {"prompt_tokens": len(spelt), "completion_tokens": 5, "total_tokens": len(spelt) + 5}
    assert reply["usage"] == counts | {"prompt_tokens_details": {"cached_tokens": 0}}
    refused = server.post(asked | {"messages": [{"role": "assistant", "content": "x"}]}, CHAT)
    assert (refused.status_code, "the user speaks first" in refused.text) == (400, True)


def test_chat_fills_the_context_unless_it_is_stopped(server):
    assert server.post(chat("a>"), CHAT).json()["usage"]["total_tokens"] == 200
    (choice,) = server.post(chat(prompt(say="5 6 7 8"), stop=["7"]), CHAT).json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("5 6 ", "stop")


def test_usage_counts_what_the_prefix_cache_held_before_the_request(server):
    def cached(asked, path="/v1/completions"):
        return server.post({"model": "m", "max_tokens": 2} | asked, path).json()["usage"]["prompt_tokens_details"]

    text = prompt(name="cached-text")  # four blocks and a token
    assert cached({"prompt": text, "n": 2}) == {"cached_tokens": 0}
    assert cached({"prompt": text, "n": 2}) == cached(chat(text), CHAT) == {"cached_tokens": 16}
    assert cached({"prompt": [text, text[:9] + ">"], "max_tokens": 0}) == {"cached_tokens": 24}
    assert cached({"prompt": text, "cache_salt": "mine"}) == {"cached_tokens": 0}


def test_n_logprobs_and_logit_bias(server):
    asked = chat("a>", n=2, max_tokens=9, temperature=1, seed=1, logprobs=True, top_logprobs=2)
    first, second = server.post(asked, CHAT).json()["choices"]
    assert first["message"] != second["message"]
    scored = first["logprobs"]["content"]
    assert bytes(byte for entry in scored for byte in entry["bytes"]).decode() == first["message"]["content"]
    assert all(
        len(entry["top_logprobs"]) == 2 and entry["logprob"] <= entry["top_logprobs"][0]["logprob"] for entry in scored
    )
    biased = server.post(chat("a>", max_tokens=3, logit_bias={str(ord("q")): 100}), CHAT)
    assert biased.json()["choices"][0]["message"]["content"] == "qqq"


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"messages": []}, "`messages` must be a list"),
        ({"messages": ["hi"]}, "must be a JSON object"),
        ({"messages": [{"role": ["user"], "content": "x"}]}, "role` must be one of"),
        ({"messages": [{"role": "user"}]}, "has no `content`"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url.url` must be text"),
        ({"messages": [{"role": "user", "content": "x", "name": "\ud800"}]}, "surrogate"),
        ({"tools": [{"type": "function"}]}, "`tools[0].function` must be a JSON object"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "the template's variables"),
        ({"top_logprobs": 2}, "needs `logprobs`"),
        ({"max_tokens": 500}, "context holds 200"),
    ],
)
def test_a_bad_chat_is_named(server, fields, error):
    reply = server.client.post(CHAT, content=json.dumps(chat("a>") | fields))
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")
    assert error in reply.json()["error"]["message"]


def test_chat_and_completion_bodies_on_invocations(server):
    assert server.post(chat("say=ab>")).json()["object"] == "chat.completion"
    assert server.post({"prompt": "say=ab>"}).json()["choices"][0]["text"] == "ab"
    reply = server.post(chat("say=ab>", stream=True))
    assert (reply.headers["content-type"], "data:" in reply.text) == ("application/jsonlines", False)
    assert "".join(line["choices"][0]["delta"]["content"] for line in records(reply)) == "ab"
    events = server.post(chat("say=ab>", stream=True), headers={"accept": "text/event-stream"})
    assert events.text.endswith("\n\ndata: [DONE]\n\n")


def test_tgi(server):
    asked = {"inputs": "say=ab>", "parameters": {"watermark": False, "stop": [], "seed": None}}
    assert server.post(asked, "/generate").json() == {"generated_text": "ab"}
    assert server.post(asked, "/").json() == [{"generated_text": "ab"}]
    lines = records(server.post(body("say=ab>", details=True), "/generate_stream"))
    assert [(line["index"], line["generated_text"]) for line in lines] == [(1, None), (2, None), (3, "ab")]
    assert (lines[-1]["token"]["special"], lines[-1]["details"]["input_length"]) == (True, 7)
    refused = server.post(body("a", top_p=2), "/generate")
    assert (refused.status_code, refused.json()["error_type"]) == (422, "validation")
    assert records(server.post(body(prompt(error=1)), "/generate_stream"))[-1]["error_type"] == "generation"
    assert (server.client.get("/info").json()["max_total_tokens"], server.client.get("/health").status_code) == (
        200,
        200,
    )


def test_json_lines_get_a_result_each_in_order_and_a_bad_line_fails_alone(server):
    lengths = [40 - index for index in range(40)]
    lines = [json.dumps(body(f"{length}>", length, stream=True)) for length in lengths]
    lines[3:3] = ["{broken", "", json.dumps(body(prompt(error=1))), json.dumps(chat("say=ab>"))]
    results = records(server.client.post("/invocations", content="\r\n".join(lines), headers=LINES))
    broken, failed, chatted = (results.pop(3) for _ in range(3))
    assert results == [{"generated_text": expected_text(f"{length}>", length)} for length in lengths]
    assert ("not valid JSON" in broken["error"], failed["code"], chatted["object"]) == (True, 424, "chat.completion")
    assert text_of(records(server.post(body("say=ab>", stream=True), headers=LINES))) == "ab"


def test_a_transform_whose_client_leaves_stops(server):
    content = "\n".join([json.dumps(body(prompt(delay=0.01), 50))] * 500)
    with server.client.stream("POST", "/invocations", content=content, headers=LINES) as reply:
        next(reply.iter_lines())
    server.wait_for_metric("open_requests", 0)
    assert server.metric("request_seconds_count") < 400


def test_in_a_batch_job_a_handler_gets_one_line_at_a_time(start, tmp_path):
    source = """
        from djl_python import Output

        def handle(inputs):
            return None if inputs.is_empty() else Output().add_as_json({"half": 1 / inputs.get_as_json()["n"]})
    """
    handler_model(tmp_path / "models/m", source)
    server = start(variables={"SAGEMAKER_BATCH": "true"}).ready()
    assert server.client.get("/execution-parameters").json()["BatchStrategy"] == "MULTI_RECORD"
    reply = server.client.post(
        "/invocations", content='{"n": 0}\n{"n": 2}\n', headers={"content-type": "application/json"}
    )
    assert [line.get("error") or line["half"] for line in records(reply)] == ["division by zero", 0.5]
    assert "sagemaker_runtime=true" in server.post({}, "/endpoints/m/invocations").text


def test_the_openapi_document_is_valid_and_whole(server):
    document = server.client.get("/openapi.json").json()
    validate(document)
    context = SimpleNamespace(config=load_server_config(None, [], {}), metrics=Metrics())
    apis = Apis(SimpleNamespace(context=context, models=[], state=None))
    assert {route.path_format for route in (*apis.inference, *apis.management, *apis.common)} == document[
        "paths"
    ].keys()
    for name in ("Request", "ChatRequest", "CompletionRequest"):
        reply = server.post(document["components"]["schemas"][name]["examples"][0])
        assert (reply.status_code, "x-ignored-fields" in reply.headers) == (200, False)


@pytest.mark.parametrize("timeout", [20, 0.2])
def test_shutdown_finishes_a_transform_or_cuts_it_off(start, tmp_path, timeout):
    source = """
        import time
        from djl_python import Output

        def handle(inputs):
            if not inputs.is_empty():
                time.sleep(0.1)
                return [Output().add(b"\\xff"), Output().add("1.10").add_property("content-type", "text/plain"),
                        Output(400).add("no")][inputs.get_as_json()["n"]]
    """
    handler_model(tmp_path / "models/m", source)
    server = start(variables={"SAGEMAKER_BATCH": "true"}, settings={"shutdown_timeout": timeout}).ready()
    content = ('{"n": 0}\n{"n": 1}\n{"n": 2}\n' * 5).encode("utf-16")
    with server.client.stream("POST", "/invocations", content=content, headers=LINES) as reply:
        server.process.terminate()
        if timeout < 1:
            with pytest.raises(httpx.RemoteProtocolError):
                reply.read()
        else:
            reply.read()
            assert records(reply) == [{"base64": "/w=="}, "1.10", {"code": 400, "error": "no"}] * 5
