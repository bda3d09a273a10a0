"""`n`, `logprobs`, `prompt_logprobs` and `bad_sequences` on DJL's routes, through one real server."""

import os
import signal

import pytest

from tests.support.scripted import expected_text, prompt
from tests.support.server import Server, body, scripted_model, text_of


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("sequences")
    scripted_model(home / "models/m")
    with Server(home) as server:
        yield server.ready()


def texts_and_scores(result):
    sequences = [result["details"] | {"generated_text": result["generated_text"]}]
    sequences += result["details"].get("best_of_sequences", [])
    return [(one["generated_text"], sum(token["log_prob"] for token in one["tokens"])) for one in sequences]


def test_n_gives_the_likeliest_text_first(server):
    results = server.post(body(["a>", "b>"], n=4, seed=5, do_sample=True)).json()
    for text, result in zip(["a>", "b>"], results, strict=True):
        texts, scores = zip(*texts_and_scores(result), strict=True)
        assert set(texts) == {expected_text(text, 8, temperature=1, seed=seed) for seed in range(5, 9)}
        assert list(scores) == sorted(scores, reverse=True)
        assert {*result["details"]["best_of_sequences"][0]} == {
            *("generated_text", "finish_reason", "generated_tokens", "tokens")
        }
    two = server.post(body("a>", n=2, best_of=4, seed=5, do_sample=True)).json()
    assert texts_and_scores(two) == texts_and_scores(results[0])[:2]
    refused = server.post(body("a>", stream=True, n=2))
    assert (refused.status_code, "`n` above 1 cannot be streamed" in refused.text) == (424, True)


@pytest.mark.parametrize(("generated", "in_prompt"), [(1, 3), (3, 1), (0, 2), (2, 0)])
def test_each_count_of_logprobs_is_its_own(server, generated, in_prompt):
    details = server.post(body("ab>", 2, logprobs=generated, prompt_logprobs=in_prompt)).json()["details"]
    assert [len(top) for top in details.get("top_tokens", [[], []])] == [generated] * 2
    assert [len(token.get("top_tokens", [])) for token in details["prefill"]] == [0, in_prompt, in_prompt]
    lines = server.stream("ab>", 2, logprobs=generated, prompt_logprobs=in_prompt).read().records
    assert [line.get("top_tokens", []) for line in lines] == details.get("top_tokens", [[], []])
    assert lines[-1]["details"]["prefill"] == details["prefill"]


def test_a_forbidden_string_stays_out_across_a_crash(server, gate):
    text = prompt(hold=f"3:{gate}")
    free = expected_text(text, 12)
    bad = free[:4]  # The worker dies in the middle of it.
    stream = server.stream(text, 12, bad_sequences=[bad]).read(3)
    os.kill(server.workers()[0]["pid"], signal.SIGKILL)
    gate.touch()
    resumed = text_of(stream.read().records)
    assert (resumed[:3], bad in resumed, len(resumed)) == (free[:3], False, 12)
    assert resumed == server.generate(text, 12, bad_sequences=bad)
