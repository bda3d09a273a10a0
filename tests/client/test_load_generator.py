"""The HTTP client, against invented streams and a small server on the loopback interface."""

import threading

import pytest

from rollserve.client.endpoint import Endpoint
from rollserve.client.http import ClientError
from rollserve.client.load_generator import BenchTarget, generate_load, parse_stream
from rollserve.client.stats import Trace
from rollserve.client.workloads import BenchRequest
from tests.support.foreign_server import DONE, event, foreign_server, usage

CLIENTS = 3
SILENT_TOKEN, WORD = event({"text": ""}), event({"delta": {"content": "word"}})
ROLE, STOP = event({"delta": {"role": "assistant"}}), event({"delta": {}, "finish_reason": "stop"})
ENDPOINT = Endpoint("127.0.0.1", "s3cret")


def test_clients_run_together_and_each_waits_for_its_answer():
    all_clients = threading.Barrier(CLIENTS, timeout=30)

    def answer(request):
        all_clients.wait()
        return 200, SILENT_TOKEN * request["max_tokens"] + usage(request["max_tokens"]) + DONE

    requests = [BenchRequest("text", 5, new_tokens) for new_tokens in range(1, 2 * CLIENTS + 1)]
    with foreign_server(answer) as url:
        traces = generate_load(BenchTarget(Endpoint(url), "any"), requests, CLIENTS).traces
    assert [len(trace.token_times) for trace in traces] == [request.new_tokens for request in requests]
    for trace in traces:
        assert sum(other.sent_at <= trace.sent_at < other.token_times[-1] for other in traces) <= CLIENTS


def test_a_silent_server_is_given_up_on():
    over = threading.Event()
    with foreign_server(lambda request: (over.wait(), (200, b""))[1]) as url:
        outcome = generate_load(BenchTarget(Endpoint(url), "any", timeout=0.05), [BenchRequest("text", 5, 1)] * 2, 1)
        over.set()
    assert list(map(str, outcome.failures)) == ["the answer took more than 0.05 s"] * 2


def test_an_event_is_timed_by_its_last_byte():
    arrivals = [(1.0, b": ping\r\n\r\n" + WORD[:9]), (2.0, WORD[9:] + WORD), (3.0, WORD), (4.0, usage(3) + DONE)]
    assert parse_stream(0.5, arrivals, ENDPOINT) == Trace(0.5, [2.0, 2.0, 3.0], 5, 3)


@pytest.mark.parametrize(
    ("pieces", "times", "counts"),
    [
        ([WORD, usage(1, {"text": "", "finish_reason": "length"})], [0], (5, 1)),
        ([SILENT_TOKEN, usage(2, {"text": "", "finish_reason": "length"})], [0, 1], (5, 2)),
        ([ROLE, WORD, WORD, STOP, usage(7)], [1, 2], (5, 7)),
        ([ROLE, WORD, STOP, usage(2)], [1, 2], (5, 2)),
        ([ROLE, WORD, WORD, STOP], [1, 2], (None, 2)),
    ],
)
def test_a_chunk_with_only_the_role_or_the_finish_reason_is_no_token(pieces, times, counts):
    assert parse_stream(0, enumerate(pieces), ENDPOINT) == Trace(0, times, *counts)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (WORD + b'data: {"error": {"message": "s3cret is spent"}}\n\n', r"error: \*\*\* is spent$"),
        (WORD, "cut off"),
        (b'{"choices": [{"text": "whole"}]}\n', "no stream"),
        (ROLE + STOP + DONE, "no stream"),
        (b"data: [1]\n", "not in OpenAI's format"),
        (b"data: \xff\n", "not in OpenAI's format"),
    ],
)
def test_a_broken_stream_is_an_error(body, message):
    with pytest.raises(ClientError, match=message):
        parse_stream(0.0, [(1.0, body)], ENDPOINT)


@pytest.mark.parametrize(
    ("url", "port", "prefix"),
    [
        ("localhost:81", 81, "/v1"),
        ("https://localhost/v1/", 443, "/v1"),
        ("http://[::1]/v1/chat/completions", 80, "/v1"),
        ("http://localhost/a b", 80, "/a%20b/v1"),
        ("http://localhost/v1beta/openai", 80, "/v1beta/openai"),
    ],
)
def test_a_url_may_end_anywhere(url, port, prefix):
    assert (Endpoint(url).port, Endpoint(url).prefix) == (port, prefix)


@pytest.mark.parametrize(
    ("url", "key"),
    [
        *((url, None) for url in ("", "ftp://localhost:21", "localhost:x", "http://a b", "http://[")),
        *((url, None) for url in ("me:s3cret@localhost", "me:s3cret@localhost:x", "localhost?key=s3cret")),
        ("localhost", "s3cret\r\nHost: other"),
    ],
)
def test_a_bad_url_or_key_is_refused_without_repeating_a_secret(url, key):
    with pytest.raises(ClientError) as raised:
        Endpoint(url, key)
    assert "s3cret" not in str(raised.value)
