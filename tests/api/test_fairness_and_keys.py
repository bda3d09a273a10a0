"""Clients that share a busy model, and named keys, through one real server."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest

from tests.support.scripted import CHAT_TEMPLATE, expected_text, prompt
from tests.support.server import Server, Stream, body, handler_model, records, scripted_model, text_of, wait_until

KEYS = """
[ann]
key = "ann-secret"
models = ["m", "h*"]
[bob]
key = "bob-secret"
min_priority = -1
[bobs-app]
key = "app-secret"
prefix_group = "bob"
[single]
key = "single-secret"
max_requests = 1
[frugal]
key = "frugal-secret"
tokens_per_minute = 30
"""
HANDLER = """
    import os, time
    from djl_python import Output

    def handle(inputs):
        if inputs.is_empty():
            return None
        asked = inputs.get_as_json()
        while not os.path.exists(asked.get("gate", "/")):
            time.sleep(0.005)
        return Output().add_as_json({"at": time.monotonic(), "headers": dict(inputs.get_properties())})
"""
SLOTS, PLACES = 4, 4
ENDLESS = prompt(delay=0.005), 90_000


def key(name):
    return {"authorization": f"Bearer {name}-secret"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    options = {"option.max_rolling_batch_size": SLOTS, "job_queue_size": PLACES, "option.chat_template": CHAT_TEMPLATE}
    scripted_model(home / "models/m", options)
    scripted_model(home / "models/private", {"minWorkers": 0})
    handler_model(home / "models/h", HANDLER, {"job_queue_size": PLACES, "maxWorkers": 1})
    (home / "first.toml").write_text(KEYS)
    (home / "keys.toml").symlink_to("first.toml")
    settings = {"api_key": "own-secret", "api_keys_file": "keys.toml", "sagemaker_runtime": "true"}
    with Server(home, settings=settings | {"spare_process": "false"}) as server:
        yield server.ready(headers=key("own"))
        assert "-secret" not in server.log


@pytest.fixture
def stream(server):
    """Opens streams, which are closed after the test."""
    with ExitStack() as stack:

        def stream(text, length, **fields):
            opened = Stream(server.client, "/predictions/m", body(text, length, stream=True) | fields)
            stack.callback(lambda: opened.reply.close())  # It keeps the reader, whose loss would close it too.
            return opened.read(1)

        yield stream
    server.wait_for_metric("open_requests", 0)


def ask(server, name, document=None, path="/predictions/m", **headers):
    return server.post(document or body("a>", 4), path, headers=key(name) | headers)


def test_a_newcomer_takes_a_slot_and_the_stream_that_gave_it_up_is_unchanged(server, stream):
    taken, sampling = server.metric("slots_taken_total"), {"temperature": 0.9, "seed": 3}
    for _ in range(SLOTS - 1):
        stream(*ENDLESS, user="crowd")
    youngest = stream("y>", 200, user="crowd", parameters={"max_new_tokens": 200, **sampling})
    reply = ask(server, "own", body("a>", 4) | {"user": "newcomer"})
    assert (reply.json()["generated_text"], "x-ignored-fields" in reply.headers) == (expected_text("a>", 4), False)
    assert text_of(youngest.read().records) == expected_text("y>", 200, **sampling)
    assert server.metric("slots_taken_total") == taken + 1


def test_a_better_priority_takes_a_slot_within_what_the_key_allows(server, stream):
    for user in range(SLOTS):
        stream(*ENDLESS, user=user)
    urgent = body("a>", 4) | {"priority": -1}
    taken = server.metric("slots_taken_total")
    assert ask(server, "bob", urgent).status_code == 200
    assert server.metric("slots_taken_total") == taken + 1
    assert "min_priority" in ask(server, "ann", urgent).json()["error"]
    assert "whole number" in ask(server, "bob", urgent | {"priority": "high"}).json()["error"]


def test_a_full_queue_refuses_the_client_that_filled_it(server, stream):
    running = [stream(*ENDLESS, user="crowd") for _ in range(SLOTS)]
    with ThreadPoolExecutor(PLACES) as threads:
        more, waiting = body("b>", 2) | {"user": "crowd"}, []
        for count in range(1, PLACES + 1):
            waiting.append(threads.submit(ask, server, "own", more))
            server.wait_for_metric("queue_depth", count)
        assert ask(server, "own", more).status_code == 503
        assert ask(server, "ann").status_code == 200
        running[0].reply.close()
        assert [one.result().status_code for one in waiting] == [200, 200, 200, 503]


def test_a_handler_serves_a_newcomer_before_the_client_that_filled_its_queue(server, gate):
    with ThreadPoolExecutor(PLACES + 2) as threads:
        crowd = []
        for count in range(1, PLACES + 2):
            crowd.append(threads.submit(ask, server, "own", {"user": "crowd", "gate": str(gate)}, "/predictions/h"))
            server.wait_for_metric("open_requests", count)
        newcomer = threads.submit(ask, server, "own", {"user": "new", "priority": "the handler's"}, "/predictions/h")
        assert "this client holds the most" in crowd.pop().result().text
        gate.touch()
        times = [one.result().json()["at"] for one in (crowd[0], newcomer, *crowd[1:])]
    assert times == sorted(times)


def test_a_key_sees_only_its_models_and_manages_nothing(server):
    def get(path, name="ann"):
        return server.client.get(path, headers=key(name))

    assert [entry["id"] for entry in get("/v1/models").json()["data"]] == ["h", "m"]
    assert len(get("/v1/models", "bob").json()["data"]) == 3
    for path in ("/predictions/private", "/generate?model_name=private", "/endpoints/private/invocations"):
        assert "there is no model 'private'; the models are: h, m\"" in ask(server, "ann", path=path).text
    assert ask(server, "ann", {"model": "private", "prompt": "a>"}, "/v1/completions").status_code == 404
    assert "private" not in ask(server, "ann", path="/invocations").text
    assert [get(path).status_code for path in ("/models", "/metrics", "/console/overview")] == [403] * 3
    assert get("/v1/models", "nobody").status_code == 401


def test_named_keys_alone_leave_management_closed(start, tmp_path):
    (tmp_path / "keys.toml").write_text(KEYS)
    server = start(settings={"api_keys_file": "keys.toml"}).ready()
    paths = ("/models", "/metrics", "/v1/models", "/ping")
    assert [server.client.get(path).status_code for path in paths] == [401, 401, 401, 200]
    assert [server.client.get(path, headers=key("bob")).status_code for path in paths] == [403, 403, 200, 200]
    assert "set management_api_key" in server.log


def test_a_handler_never_gets_the_key(server):
    reply = ask(server, "ann", {"a": 1}, "/predictions/h", **{"x-api-key": "ann-secret", "x-other": "kept"})
    assert ("secret" in reply.text, "kept" in reply.text) == (False, True)


def test_a_deferred_request_is_in_flight_until_it_ends_and_is_its_key_s_alone(server, gate):
    started = ask(server, "single", body(prompt(hold=f"1:{gate}"), 3), **{"x-synchronous": "false"})
    poll = {"x-starting-token": started.headers["x-next-token"]}
    try:
        shapes = {
            "/predictions/m": "type",
            "/generate?model_name=m": "error_type",
            "/endpoints/m/invocations": "Message",
        }
        for path, field in shapes.items():
            refused = ask(server, "single", path=path)
            assert (refused.status_code, refused.headers["retry-after"], field in refused.json()) == (429, "1", True)
    finally:
        gate.touch()
    wait_until(lambda: ask(server, "single", **poll).status_code == 200)
    assert [ask(server, name, **poll).status_code for name in ("bob", "own")] == [400, 400]
    assert server.metric("key_refusals_total", key="single", limit="max_requests") == 3
    assert [ask(server, "single", one).status_code for one in ({"inputs": 5}, body(prompt(error=0)))] == [424, 424]
    lines = server.client.post(
        "/predictions/m",
        content=f"{json.dumps(body('a>', 4))}\n" * 3,
        headers=key("single") | {"content-type": "application/jsonlines"},
    )
    assert records(lines) == [{"generated_text": expected_text("a>", 4)}] * 3
    server.wait_for_log("model='m' tokens=12 prompt_tokens=6 key='single'")


def test_tokens_are_counted_by_key_and_a_key_that_has_spent_them_is_told_how_long_to_wait(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="frugal-secret", max_retries=0) as client:
        client.completions.create(model="m", prompt="a>", max_tokens=58, user="somebody")
        with pytest.raises(openai.RateLimitError, match="tokens_per_minute") as refused:
            client.completions.create(model="m", prompt="a>")
    assert 40 < int(refused.value.response.headers["retry-after"]) <= 61
    counts = [server.metric(f"key_{name}_total", key="frugal") for name in ("prompt_tokens", "generated_tokens")]
    assert counts == [2, 58]
    server.wait_for_metric("key_requests_total", 1, key="frugal", status="429")
    assert "somebody" not in server.client.get("/metrics").text


def test_keys_share_prefixes_only_within_their_group(server):
    def cached(name, **fields):
        document = {"model": "m", "prompt": "a long secret prompt>", "max_tokens": 1, **fields}
        usage = ask(server, name, document, "/v1/completions").json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    assert [cached(name) for name in ("bob", "bob", "app", "ann", "own")] == [False, True, True, False, False]
    assert not cached("own", cache_salt='["bob", ""]')


def test_the_file_is_followed_and_a_bad_edit_keeps_the_old_keys(server):
    (server.home / "second.toml").write_text(KEYS.replace("app-secret", "new-secret"))
    (server.home / "link").symlink_to("second.toml")
    (server.home / "link").replace(server.home / "keys.toml")
    server.wait_for_log("Reloaded .*: 5 named key")
    (server.home / "second.toml").write_text("[ann]\nkey = unquoted-secret\n")
    server.wait_for_log(r"keys.toml:2: this is not valid TOML.*\n.*stay in force")
    assert [ask(server, name).status_code for name in ("new", "app", "ann")] == [200, 401, 200]
    (server.home / "second.toml").write_text(KEYS)
    wait_until(lambda: ask(server, "app").status_code == 200)
