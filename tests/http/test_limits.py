"""Each limit gives a quick refusal that names it; deferred results have their own."""

import json
import re

import psutil
import pytest

from tests.support.scripted import prompt
from tests.support.server import TIMEOUT, Server, body, handler_model, scripted_model, text_of, wait_until

SETTINGS = {
    "max_request_size": 14_000_000,
    "request_read_timeout": 2,
    "deferred_result_ttl": 3,
    "deferred_result_memory_mb": 1,
    "response_write_timeout": 6,
}
DEFER = {"x-synchronous": "false"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    scripted_model(home / "models/m")
    with Server(home, settings=SETTINGS) as server:
        yield server.ready()


def echo(size, **parameters):
    """A request whose reply has that many bytes."""
    return body("x" * size + ">", 1, return_full_text=True, truncate=4, **parameters)


def test_body_size_is_checked_before_and_while_reading(server):
    head = b"POST /invocations HTTP/1.1\r\nHost: x\r\n"
    for unfinished in (
        b"Content-Length: 99000000\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\nffffff\r\n" + b"x" * 14_000_001,
    ):
        with server.connect() as connection:
            connection.sendall(head + unfinished)
            reply = connection.makefile("rb")
            assert reply.readline().startswith(b"HTTP/1.1 413")
            assert any(b"max_request_size" in line for line in reply)


@pytest.mark.parametrize(
    ("content", "limit"),
    [
        ('{"inputs": ' + "[" * 100_000, "nested more than 64"),
        ('{"inputs": [' + "0," * 5_000_000, "more than 500000 JSON values"),
        (json.dumps(body(["a"] * 257)), "limit is 256"),
        (json.dumps(body("a", stop=["a"] * 65)), "limit is 64"),
        ('{"inputs": "a", "x": ' + "9" * 100_000 + "}", "more than 64 digits"),
        (json.dumps(body(["a" * 30_000] * 256)), "limit is 6000000"),
        ('{"inputs": "' + "\\" * 13_000_002, "more than 13000000 backslashes"),
    ],
    ids=range(7),
)
def test_limits_on_a_body(server, content, limit):
    reply = server.client.post("/invocations", content=content)
    assert reply.status_code == 424
    assert limit in reply.json()["error"]


def test_brackets_and_quotes_inside_a_prompt_are_only_text(server):
    assert server.post(body('\\"[{, \\' * 200_000 + ">", truncate=4)).status_code == 200


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        (b"POST /invoc", b"request_read_timeout"),
        (b"POST /invocations HTTP/1.1\r\nContent-Length: 9\r\n\r\n{", b"request_read_timeout"),
        (b"GET /ping HTTP/1.1\r\nX: " + b"x" * 66_000, b"431"),
    ],
    ids=range(3),
)
def test_a_request_that_never_ends_is_cut_off(server, sent, answer):
    with server.connect() as connection:
        connection.sendall(sent)
        assert answer in connection.makefile("rb").read()


def test_the_time_to_send_does_not_bound_the_reply(server):
    assert len(server.generate(prompt(delay=0.1), 30)) == 30


def test_a_client_that_stops_reading_loses_its_slot_and_then_its_connection(server):
    with server.send_raw(body(["a>"] * 32, 90_000, stream=True), receive_buffer=4096) as connection:
        server.wait_for_metric("running_sequences", 32)
        server.wait_for_metric("running_sequences", 0)
        port, process = connection.getsockname()[1], psutil.Process(server.process.pid)
        wait_until(lambda: port not in [entry.raddr.port for entry in process.net_connections("tcp") if entry.raddr])
    server.wait_for_log("the client fell more than 4096 tokens behind")


def poll(server, token, **headers):
    return server.client.post("/invocations", headers={"x-starting-token": token, **headers})


def test_a_deferred_stream_is_read_in_pages_and_then_expires(server, gate):
    document = body(prompt(say="abc", hold=f"0:{gate}", delay=0.05), stream=True)
    reply = server.post(document, headers={"x-amzn-sagemaker-custom-attributes": "x-synchronous=false"})
    first = token = reply.headers["x-next-token"]
    assert (reply.status_code, reply.content) == (200, b"")
    assert (poll(server, token).status_code, poll(server, token).headers["x-next-token"]) == (202, token)
    gate.touch()
    pages = []
    while token:
        reply = poll(server, token, **{"x-max-items": "1"})
        token = reply.headers.get("x-next-token")
        assert reply.headers.get("x-amzn-sagemaker-custom-attributes") == (token and f"x-next-token={token}")
        pages += [reply.text] if reply.text else []
    assert len(pages) > 1
    assert text_of(map(json.loads, "".join(pages).splitlines())) == "abc"
    wait_until(lambda: poll(server, first).status_code == 400, "the result to expire")


def test_deferred_results_keep_their_status_and_their_memory_bound(server):
    def finished(document):
        token = server.post(document, headers=DEFER).headers["x-next-token"]
        wait_until(lambda: poll(server, token).status_code != 202)
        return token

    assert poll(server, finished(body(prompt(error=0)))).status_code == 424
    older, newer = finished(echo(600_000)), finished(echo(600_000))
    assert [poll(server, token).status_code for token in (older, newer, newer + "x")] == [400, 200, 400]
    too_large = poll(server, finished(echo(1_100_000)))
    assert (too_large.status_code, "deferred_result_memory_mb" in too_large.text) == (507, True)


def raw_post(document, *headers):
    data = json.dumps(document).encode()
    return b"\r\n".join([b"POST /invocations HTTP/1.1", b"Content-Length: %d" % len(data), *headers, b"", data])


def exchange(server, sent):
    with server.connect() as connection:
        connection.sendall(sent)
        return connection.makefile("rb").read()


def test_an_offer_of_http2_is_declined_and_its_body_read(server):
    offer = (b"Connection: Upgrade, HTTP2-Settings", b"Upgrade: h2c", b"HTTP2-Settings: AAMAAABk")
    sent = raw_post(body("say=one>"), *offer) + raw_post(body("say=two>"), b"Connection: close")
    assert re.findall(rb'"generated_text": "(\w+)"', exchange(server, sent)) == [b"one", b"two"]


def test_headers_that_arrive_whole_have_their_limit_too(server):
    assert exchange(server, raw_post({}, b"X: " + b"x" * 70_000)).startswith(b"HTTP/1.1 431")


def test_what_trails_a_request_neither_cuts_its_reply_nor_hides_a_hang_up(server):
    slow = body(prompt(delay=0.1), 30, stream=True)
    with server.connect() as connection:
        connection.sendall(raw_post(slow))
        reply = connection.makefile("rb")
        reply.readline()
        connection.sendall(b"\r\nPOST /half")
        assert any(b"generated_text" in line for line in reply)
    with server.connect() as connection:
        connection.sendall(raw_post(body(prompt(delay=0.01), 90_000, stream=False)) + raw_post(slow))
        server.wait_for_metric("running_sequences", 1)
    server.wait_for_metric("open_requests", 0)


def test_a_form_is_never_cut_or_mended_in_silence(server):
    assert server.client.post("/invocations", data={"inputs": "x" * 1_100_000}).status_code == 413
    form = {"content-type": "application/x-www-form-urlencoded"}
    assert "not valid UTF-8" in server.client.post("/invocations", content="inputs=%FF", headers=form).text


def test_plain_text_may_begin_with_a_brace(server):
    reply = server.client.post("/invocations", content="{ say=ab>", headers={"content-type": "text/plain"})
    assert reply.json() == {"generated_text": "ab"}


def test_whatever_has_no_effect_is_named(server):
    reply = server.post(body("a>", n="1", length_penalty=0), params={"stream": "true"})
    assert reply.headers["x-ignored-fields"] == "length_penalty, stream"


def test_a_deferred_failure_is_logged(server):
    server.post(body(prompt(error=0)), headers=DEFER | {"x-request-id": "later"})
    server.wait_for_log("The deferred request later failed: the script says fail")


def test_an_upload_that_shutdown_cuts_off_is_told_so(start, tmp_path):
    handler_model(tmp_path / "models/m", "def handle(inputs): pass")
    server = start().ready()
    with server.connect() as connection:
        connection.sendall(raw_post(body("a>"), b"Expect: 100-continue")[:-3])
        reply = connection.makefile("rb")
        assert b"100 Continue" in reply.readline()
        server.process.terminate()
        assert b"the server is shutting down" in reply.read()
    assert server.process.wait(TIMEOUT) == 0
