"""The repository's own store and settings, as `make serve` runs them."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import transformers

from tests.support import checkpoints
from tests.support.server import REPOSITORY, Server, body, records, text_of


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(
        tmp_path_factory.mktemp("home"), "--port", 0, variables={"MODEL_SERVER_HOME": str(REPOSITORY)}
    ) as server:
        yield server.ready()


def test_the_readmes_curl_command_prints_a_line_per_token(server):
    command = re.search(
        r"^curl -N localhost:8080/invocations.*$", (REPOSITORY / "README.md").read_text(), re.MULTILINE
    )[0]
    for header in ("", " -H 'Content-Type: application/json'"):
        output = subprocess.check_output(
            command.replace("localhost:8080", server.url) + " -s" + header, shell=True, text=True
        )
        lines = [json.loads(line) for line in output.splitlines()]
        assert len(lines) == 64 or (len(lines) > 8 and lines[-1]["token"]["special_token"])
        assert text_of(lines) == lines[-1]["generated_text"] != ""


def test_the_tuned_path_is_the_default(server):
    assert re.search("fused runner, .* bfloat16 weights", server.log)
    assert "WARNING" not in server.log


def test_the_front_end_holds_no_torch(server):
    assert not [region for region in psutil.Process(server.process.pid).memory_maps() if "libtorch" in region.path]


def test_a_seeded_request_gives_the_same_text_alone_and_among_31_others(server):
    def generate(index):
        prompt = "Once upon a time" + ", and again" * index
        return server.generate(
            prompt, 24, temperature=0.9, top_p=0.95, repetition_penalty=1.1, seed=index, ignore_eos=True
        )

    alone = [generate(0), generate(31)]
    with ThreadPoolExecutor(32) as pool:
        together = list(pool.map(generate, range(32)))
    assert [together[0], together[31]] == alone
    assert server.metric("batch_size_bucket", le="16.0") < server.metric("batch_size_count")
    assert server.generate("Once upon a time", 24, temperature=0.9, seed=1) != alone[0]


@pytest.mark.parametrize(
    "tiny", [{"temperature": 0.0001}, {"temperature": 1e-300}, {"do_sample": True, "top_p": 0.0001}]
)
def test_tiny_sampling_values_are_near_greedy(server, tiny):
    assert server.generate("The capital of France is", 8, **tiny) == server.generate("The capital of France is", 8)


def test_counting_stops_before_the_seven(server):
    lines = records(server.post(body("1, 2, 3, 4,", 40, stop=["7"], details=True)))
    assert text_of(lines) == " 5, 6, "
    assert lines[-1]["details"]["finish_reason"] == "stop_sequence"


def test_a_prompt_longer_than_the_context_gets_both_lengths(server):
    reply = server.post(body(" word" * 9000))
    assert reply.status_code == 424
    assert re.search("9000 tokens.*8192", reply.json()["error"])
    assert server.generate(" word" * 9000 + " 1, 2, 3, 4,", 2, truncate=12) == server.generate(" 1, 2, 3, 4,", 2)


def test_log_probabilities_are_the_models(server):
    path = checkpoints.from_hub(checkpoints.SMOLLM2)
    prompt = checkpoints.CORPUS[0] * 16  # more than one chunk
    details = server.post(body(prompt, 3, stream=False, decoder_input_details=True, top_n_tokens=2)).json()["details"]
    tokens = details["prefill"] + details["tokens"]
    ids = torch.tensor([token["id"] for token in tokens])
    assert ids[:-3].tolist() == transformers.AutoTokenizer.from_pretrained(path).encode(prompt)
    assert "".join(token["text"] for token in details["prefill"]) == prompt
    with torch.inference_mode():
        expected = checkpoints.transformers_model(path)(ids[None]).logits[0, :-1].log_softmax(-1)
    assert [token["logprob"] for token in tokens] == pytest.approx(
        [None, *expected.gather(1, ids[1:, None])[:, 0].tolist()], abs=0.02
    )
    assert [[rival["id"] for rival in rivals] for rivals in details["top_tokens"]] == expected[-3:].topk(
        2
    ).indices.tolist()
    plain = records(server.post(body(prompt, 3)))
    assert [line["token"]["log_prob"] for line in plain] == pytest.approx(
        [token["logprob"] for token in tokens[-3:]], abs=1e-4
    )
