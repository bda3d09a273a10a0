"""The HTTP client, against invented streams and a small server on the loopback interface."""

import json
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from benchmarks.errors import BenchmarkError
from benchmarks.load_generator import generate_load, parse_stream
from benchmarks.traffic import Request, Trace

CLIENTS = 3
TOKEN = b'data: {"choices": [{"text": ""}], "usage": null}\n\n'
DONE = b"data: [DONE]\n\n"


def usage(new_tokens: int, choices: list[object] | None = None) -> bytes:
    chunk = {"choices": choices or [], "usage": {"prompt_tokens": 5, "completion_tokens": new_tokens}}
    return f"data: {json.dumps(chunk)}\n\n".encode()


@pytest.fixture
def base_url() -> Iterator[str]:
    all_clients = threading.Barrier(CLIENTS, timeout=30)

    class Completions(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if body["model"] != "known":
                self.send_error(404)
                return
            # Nobody is answered until every client has a request open.
            all_clients.wait()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(TOKEN * body["max_tokens"] + usage(body["max_tokens"]) + DONE)

    with ThreadingHTTPServer(("127.0.0.1", 0), Completions) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_clients_run_together_and_each_waits_for_its_answer(base_url: str) -> None:
    requests = [Request("text", 5, new_tokens) for new_tokens in range(1, 2 * CLIENTS + 1)]
    traces = generate_load(base_url, "known", requests, CLIENTS)
    assert [len(trace.token_times) for trace in traces] == [request.new_tokens for request in requests]
    for trace in traces:
        assert sum(other.sent_at <= trace.sent_at < other.token_times[-1] for other in traces) <= CLIENTS


def test_a_refusal_names_its_status(base_url: str) -> None:
    with pytest.raises(BenchmarkError, match="404"):
        generate_load(base_url, "unknown", [Request("text", 5, 1)], clients=1)


def test_an_event_is_timed_by_its_last_byte() -> None:
    arrivals = [(1.0, b": ping\n\n" + TOKEN[:9]), (2.0, TOKEN[9:] + TOKEN), (3.0, TOKEN), (4.0, usage(3) + DONE)]
    assert parse_stream(0.5, arrivals) == Trace(0.5, [2.0, 2.0, 3.0], 5, 3)


def test_a_chunk_with_only_the_finish_reason_is_no_token() -> None:
    arrivals = [(1.0, TOKEN), (2.0, usage(1, [{"text": "", "finish_reason": "length"}]) + DONE)]
    assert parse_stream(0.0, arrivals).token_times == [1.0]


@pytest.mark.parametrize(("ending", "message"), [(b'data: {"error": "worker died"}\n\n', "died"), (b"", "usage")])
def test_a_broken_stream_is_an_error(ending: bytes, message: str) -> None:
    with pytest.raises(BenchmarkError, match=message):
        parse_stream(0.0, [(1.0, TOKEN + ending)])
