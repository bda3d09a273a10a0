"""Replies over real sockets, from a scripted back end."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.scripted import expected_text, prompt
from tests.support.server import Server, body, records, scripted_model, text_of, wait_until

LONG = prompt(name="long", delay=0.01)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("a home é")
    scripted_model(
        home / "models/m",
        {"option.max_rolling_batch_size": 3, "option.max_model_len": 4000, "option.served_model_name": "alias"},
    )
    with Server(home, settings={"cors_allowed_origin": "*"}) as server:
        yield server.ready()


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.mark.parametrize("formatter", ["jsonlines", "sse", "json"])
def test_the_first_token_arrives_while_the_second_is_withheld(server, gate, formatter):
    document = body(prompt(say="XY", hold=f"1:{gate}"), stream=True, output_formatter=formatter)
    with server.client.stream("POST", "/invocations", json=document) as reply:
        chunks = reply.iter_text()
        first = next(chunks)
        assert '"X' in first
        assert "Y" not in first
        gate.touch()
        assert "Y" in "".join(chunks)


def test_a_buffered_reply(server):
    reply = server.post(body(prompt(say="héllo 你"), 99, details=True))
    assert int(reply.headers["content-length"]) == len(reply.content)
    assert reply.json()["generated_text"] == "héllo 你"
    details = reply.json()["details"]
    assert (details["finish_reason"], details["generated_tokens"], details["tokens"][-1]["special_token"]) == (
        "eos_token",
        11,
        True,
    )


def test_a_stop_string_of_four_tokens_is_never_sent(server):
    lines = records(server.post(body(prompt(say="aSTObSTOPc"), 99, stream=True, stop_sequences=["STOP"])))
    assert [line["token"]["text"] for line in lines] == ["a", "", "", "", "STOb", "", "", "", ""]


def test_list_inputs(server):
    texts = [prompt(say=word) for word in ("one", "three", "2", "four")]  # more than the batch holds
    assert [result["generated_text"] for result in server.post(body(texts)).json()] == ["one", "three", "2", "four"]
    assert server.post(body(texts[:1])).json() == {"generated_text": "one"}
    lines = records(server.post(body(texts, stream=True)))
    assert ["".join(line["outputs"][index] for line in lines) for index in range(4)] == ["one", "three", "2", "four"]
    assert text_of(line for line in lines if line["index"] == 1) == "three"


@pytest.mark.parametrize(
    "options",
    [
        {"content": '{"inputs": "say=ok>"}'},
        {"content": '{"inputs": "say=ok>"}', "headers": {"content-type": "application/x-www-form-urlencoded"}},
        {"content": '{"inputs": "say=ok>"}'.encode("utf-16"), "headers": {"content-type": "text/plain"}},
        {"content": '\ufeff {"inputs": "\nsay=ok>"}\r\n'},
        {"content": "say=ok>", "headers": {"content-type": "text/plain"}},
        {"data": {"inputs": "say=ok>", "parameters": '{"max_new_tokens": 2}', "model_name": "m"}},
        {"files": {"data": ("body.json", '{"inputs": "say=ok>"}')}, "data": {"model_name": "m"}},
    ],
)
def test_the_body_is_found_under_any_content_type(server, options):
    assert server.client.post("/invocations", **options).json() == {"generated_text": "ok"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("{'inputs': 1}", "not valid JSON"),
        (b'{"inputs": "\xff"}', "UTF-8"),
        ("[1]", "JSON object"),
        ('{"inputs": "a", "parameters": {"temperature": NaN}}', "NaN"),
        ('{"inputs": "a", "parameters": [1]}', "`parameters`"),
        (json.dumps(body("a", stream=True, stop_token_ids=[999])), "0 to 256"),
        (json.dumps(body(["fine", "a" * 4000], stream=True)), "prompt 1 has 4000 tokens"),
        (json.dumps(body("a" * 20_000)), "more than 3999 tokens"),
        (json.dumps(body(prompt(error=0), stream=True)), "says fail"),
    ],
    ids=range(10),
)
def test_a_bad_request_fails_alone_and_before_any_200(server, content, cause):
    neighbour = server.stream(LONG, 20).read(1)
    reply = server.client.post("/invocations", content=content)
    assert (reply.status_code, reply.json()["code"]) == (424, 424)
    assert cause in reply.json()["error"]
    assert text_of(neighbour.read().records) == expected_text(LONG, 20)


@pytest.mark.parametrize("formatter", ["jsonlines", "sse"])
def test_a_failure_in_mid_stream_is_one_framed_last_record(server, formatter):
    *tokens, last = records(server.post(body(prompt(say="abcd", nan=2), output_formatter=formatter)))
    assert text_of(tokens) == "ab"
    assert (last["code"], last["outputs"], last["token"]["id"], last["details"]["finish_reason"]) == (
        424,
        [""],
        -1,
        "error",
    )
    assert "NaN" in last["error"]


def test_a_document_in_pieces_stays_valid_json_when_it_fails(server):
    reply = server.post(body(prompt(say="abcd", error=2), stream=True, output_formatter="json"))
    assert reply.json() == {"generated_text": "ab", "error": "the script says fail", "code": 424}


def test_generation_ends_at_the_context(server):
    reply = server.post(body("x" * 3989 + ">", 50, details=True, ignore_eos=True)).json()
    assert (reply["details"]["generated_tokens"], reply["details"]["finish_reason"]) == (10, "length")


def test_max_rolling_batch_size_holds_and_a_full_batch_delays_no_refusal(server, gate):
    texts = [prompt(name=index, hold=f"1:{gate}") for index in range(7)]
    with ThreadPoolExecutor(7) as pool:
        answers = pool.map(server.generate, texts)
        server.wait_for_metric("queue_depth", 4)
        assert server.post(body("a" * 5000)).status_code == 424
        gate.touch()
        assert list(answers) == [expected_text(text, 8) for text in texts]
    assert (
        server.metric("batch_size_bucket", le="2.0")
        < server.metric("batch_size_bucket", le="4.0")
        == server.metric("batch_size_count")
    )


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_slot_within_two_steps(server, gate, tmp_path, stream):
    trace = tmp_path / "trace"
    trace.touch()
    running = server.send_raw(body([prompt(name="running", trace=trace, hold=f"2:{gate}")] * 3, 1000, stream))
    wait_until(lambda: server.metric("running_sequences") == 3 and len(trace.read_text().split()) >= 3)
    queued = server.send_raw(body(prompt(name="queued", trace=trace), 1000, stream))
    with ThreadPoolExecutor(1) as pool:
        server.wait_for_metric("queue_depth", 1)
        patient = pool.submit(server.generate, prompt(name="patient", trace=trace), 1)
        server.wait_for_metric("queue_depth", 2)
        queued.close()
        server.wait_for_metric("open_requests", 2)
        running.close()
        server.wait_for_metric("open_requests", 1)
        gate.touch()
        patient.result()
    steps = trace.read_text().split()
    assert "queued" not in steps
    assert steps.count("running") <= 3 * (2 + 2)
    server.wait_for_metric("cache_used_tokens", 0)


def test_headers_and_server_errors(server):
    reply = server.post(body("say=a>", **{"tempreature": 1, "a\r\nb": 1}), headers={"x-request-id": "mine"})
    assert (reply.headers["x-request-id"], reply.headers["access-control-allow-origin"]) == ("mine", "*")
    assert reply.headers["x-ignored-fields"] == "tempreature, a%0D%0Ab"
    assert "no-cache" in reply.headers["cache-control"]
    assert server.client.options("/invocations").json() == {}
    missing = server.client.get("/predictions/no%0Asuch")
    assert (
        missing.text
        == json.dumps({"code": 404, "type": "ModelNotFoundException", "message": missing.json()["message"]}, indent=2)
        + "\n"
    )
    assert len(missing.headers["x-request-id"]) == 36
    server.wait_for_log(r"GET /predictions/no\\nsuch 404")
    assert server.client.get("/nowhere").json()["type"] == "ResourceNotFoundException"
    assert server.client.get("/v1/completions").status_code == 405


def test_openai_completion(client):
    reply = client.completions.create(model="alias", prompt=["say=ab>", "say=c>"], n=2, echo=True, temperature=0)
    assert [(choice.index, choice.text, choice.finish_reason) for choice in reply.choices] == [
        *[(0, "say=ab>ab", "stop"), (1, "say=ab>ab", "stop"), (2, "say=c>c", "stop"), (3, "say=c>c", "stop")]
    ]
    assert (reply.model, reply.object, reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        "alias",
        "text_completion",
        13,
        10,
    )
    assert [model.id for model in client.models.list()] == ["alias"]
    sampled = client.completions.create(model="m", prompt=list(b"a>"), seed=4, n=2)
    assert [choice.text for choice in sampled.choices] == [
        expected_text("a>", 16, temperature=1, seed=seed) for seed in (4, 5)
    ]


def test_openai_stream_with_usage_and_logprobs(server, client):
    options = {
        "model": "m",
        "prompt": "say=a>",
        "max_tokens": 3,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    *chunks, usage = client.completions.create(**options, logprobs=1, extra_body={"ignore_eos": True})
    assert [(chunk.choices[0].text, chunk.choices[0].finish_reason) for chunk in chunks] == [
        ("a", None),
        ("", None),
        ("", "length"),
    ]
    assert (usage.choices, usage.usage.total_tokens, chunks[0].choices[0].logprobs.top_logprobs) == (
        [],
        9,
        [{"a": 0.0}],
    )
    assert server.post(options, "/v1/completions").text.endswith("}\n\ndata: [DONE]\n\n")


def test_openai_errors(client):
    with pytest.raises(openai.NotFoundError, match="the models are: m"):
        client.completions.create(model="other", prompt="a")
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(model="m", prompt="a", temperature=3)
    assert (refusal.value.param, refusal.value.type) == ("temperature", "invalid_request_error")
    with pytest.raises(openai.BadRequestError, match="4000 more"):
        client.completions.create(model="m", prompt="a", max_tokens=4000)
    with pytest.raises(openai.APIError, match="says fail"):
        list(client.completions.create(model="m", prompt=prompt(error=2), stream=True))
