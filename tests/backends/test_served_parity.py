"""Greedy tokens from the real server against `generate()`, with staggered arrivals, preemption and prefix hits."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from tests.support import checkpoints
from tests.support.checkpoints import CORPUS, DISTILGPT2, SERVED, SMOLLM2, assert_greedy, save_tiny, stock_model
from tests.support.server import write_properties

LENGTH = 40
CRAMPED = {
    "option.dtype": "fp32",
    "option.kv_cache_tokens": 128,
    "option.max_rolling_batch_prefill_tokens": 7,
    "option.output_formatter": "jsonlines",
}
SHARED = CORPUS[0] + " " + CORPUS[2]
PROMPTS = [SHARED, SHARED + " Then", CORPUS[1], SHARED + " But why", "Hello", SHARED]


def check_parity(server, path):
    # Each request is sent once the one before it has its first token.
    streams = [server.stream(prompt, LENGTH).read(1) for prompt in PROMPTS[:2]]
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        streams += pool.map(lambda prompt: server.stream(prompt, LENGTH), PROMPTS[2:])
    model, tokenizer = stock_model(path), transformers.AutoTokenizer.from_pretrained(path)
    for prompt, stream in zip(PROMPTS, streams, strict=True):
        tokens = [record["token"]["id"] for record in stream.read().records]
        assert_greedy(model, tokenizer.encode(prompt), tokens, LENGTH)
        assert stream.records[-1]["generated_text"] == tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
    assert server.metric("preemptions_total") > 0
    assert server.metric("prefix_hit_tokens_total") > 0


@pytest.mark.parametrize(("model_id", "runner"), [(SMOLLM2, "fused"), (DISTILGPT2, "flat")])
def test_models_from_the_hub(start, tmp_path, model_id, runner):
    write_properties(tmp_path / "models/m/serving.properties", CRAMPED | {"option.model_id": model_id})
    server = start().ready()
    assert f"{runner} runner" in server.log
    check_parity(server, checkpoints.from_hub(model_id))


@pytest.mark.parametrize(
    "name", [name if name == "gpt_bigcode" else pytest.param(name, marks=pytest.mark.slow) for name in SERVED]
)
def test_tiny_models_with_the_weights_in_the_model_directory(start, tmp_path, name):
    directory = write_properties(tmp_path / "models/m/serving.properties", CRAMPED)
    save_tiny(directory, *SERVED[name])
    before = sorted(directory.rglob("*"))
    check_parity(start().ready(), directory)
    assert sorted(directory.rglob("*")) == before
