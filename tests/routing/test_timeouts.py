"""Each timer bounds one thing, and its error names it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.scripted import expected_text, prompt
from tests.support.server import Server, body, records, scripted_model, text_of


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    scripted_model(
        home / "models/m",
        {"option.max_rolling_batch_size": 1, "option.max_rolling_batch_prefill_tokens": 16, "queue_timeout": 30},
    )
    with Server(home, settings={"chunked_read_timeout": 0.8}) as server:
        yield server.ready()


@pytest.mark.parametrize(("stream", "token"), [(True, 0), (False, 0), (False, 2)])
def test_silence_before_any_output_is_a_504(server, gate, stream, token):
    reply = server.post(body(prompt(hold=f"{token}:{gate}"), stream=stream))
    gate.touch()
    assert reply.status_code == 504
    assert "0.8 s (chunked_read_timeout)" in reply.json()["message"]
    assert server.generate("say=next>") == "next"


def test_silence_after_some_output_is_a_framed_record_and_a_clean_end(server, gate):
    *tokens, last = records(server.post(body(prompt(say="abcd", hold=f"2:{gate}"), stream=True)))
    gate.touch()
    assert (text_of(tokens), last["code"]) == ("ab", 504)
    assert "chunked_read_timeout" in last["error"]


def test_a_slow_but_steady_generation_is_never_cut_nor_is_the_wait_behind_it(server):
    slow = prompt(delay=0.1, name="x" * 200)  # 14 chunks of prefill, then 12 tokens: each part outlasts the timeout
    with ThreadPoolExecutor(2) as pool:
        texts = pool.map(server.generate, [slow, slow], [12, 12])
        assert list(texts) == [expected_text(slow, 12)] * 2


def test_a_burst_overflows_and_times_out_and_the_next_request_is_served(start, gate):
    model = {"option.max_rolling_batch_size": 1, "job_queue_size": 1, "queue_timeout": 2}
    server = start(model=model, settings={"throttle_error_http_code": 429}).ready()
    running = server.stream(prompt(say="ab", hold=f"1:{gate}")).read(1)
    with ThreadPoolExecutor(4) as pool:
        replies = sorted(pool.map(server.post, [body("a>")] * 4), key=lambda reply: reply.status_code)
    assert [reply.status_code for reply in replies] == [429, 429, 429, 503]
    assert (replies[0].json()["type"], replies[3].headers["retry-after"]) == ("WlmCapacityException", "1")
    assert "job_queue_size" in replies[0].text
    assert "queue_timeout" in replies[3].text
    gate.touch()
    assert (text_of(running.read().records), server.generate("say=ok>")) == ("ab", "ok")
