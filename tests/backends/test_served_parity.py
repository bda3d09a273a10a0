"""Greedy tokens from the real server against `generate()`, with staggered arrivals, preemption and prefix hits."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers

from tests.support import checkpoints
from tests.support.checkpoints import (
    CORPUS,
    DISTILGPT2,
    FALLBACK,
    FLAN_T5,
    SERVED,
    SMOLLM2,
    assert_greedy,
    save_adapter,
    save_tiny,
    transformers_model,
)
from tests.support.server import body, text_of, write_properties

LENGTH = 40
CRAMPED = {
    "option.dtype": "fp32",
    "option.kv_cache_tokens": 128,
    "option.max_rolling_batch_prefill_tokens": 7,
    "option.output_formatter": "jsonlines",
}
SHARED = CORPUS[0] + " " + CORPUS[2]
PROMPTS = [SHARED, SHARED + " Then", CORPUS[1], SHARED + " But why", "Hello", SHARED]


def check_parity(server, path, model=None, shares_prefixes=True):
    # Each request is sent once the one before it has its first token.
    streams = [server.stream(prompt, LENGTH).read(1) for prompt in PROMPTS[:2]]
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        streams += pool.map(lambda prompt: server.stream(prompt, LENGTH), PROMPTS[2:])
    model, tokenizer = model or transformers_model(path), transformers.AutoTokenizer.from_pretrained(path)
    for prompt, stream in zip(PROMPTS, streams, strict=True):
        tokens = [record["token"]["id"] for record in stream.read().records]
        assert_greedy(model, tokenizer.encode(prompt), tokens, LENGTH)
        assert stream.records[-1]["generated_text"] == tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
    # On a busy machine the streams may have run one after another. The prompts of one request start together.
    together = {"prompt": PROMPTS, "max_tokens": LENGTH, "ignore_eos": True, "truncate_prompt_tokens": 20}
    assert server.post(together, "/v1/completions").json()["usage"]["completion_tokens"] == LENGTH * len(PROMPTS)
    assert server.metric("preemptions_total") > 0
    assert (server.metric("prefix_hit_tokens_total") > 0) == shares_prefixes


@pytest.mark.slow
@pytest.mark.parametrize(("model_id", "runner"), [(SMOLLM2, "fused"), (DISTILGPT2, "fused"), (DISTILGPT2, "flat")])
def test_models_from_the_hub(start, tmp_path, model_id, runner):
    chosen = {"option.model_id": model_id, "option.runner": runner}
    write_properties(tmp_path / "models/m/serving.properties", CRAMPED | chosen)
    server = start().ready()
    assert f"{runner} runner" in server.log
    check_parity(server, checkpoints.from_hub(model_id))


@pytest.mark.parametrize(
    "name", [name if name == "opt" else pytest.param(name, marks=pytest.mark.slow) for name in SERVED]
)
def test_tiny_models_with_the_weights_in_the_model_directory(start, tmp_path, name):
    directory = write_properties(tmp_path / "models/m/serving.properties", CRAMPED)
    save_tiny(directory, *SERVED[name])
    before = sorted(directory.rglob("*"))
    check_parity(start().ready(), directory)
    assert sorted(directory.rglob("*")) == before


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bloom", "lfm2"])
def test_tiny_models_on_the_fallback_runner(start, tmp_path, name):
    directory = save_tiny(write_properties(tmp_path / "models/m/serving.properties", CRAMPED), *FALLBACK[name])
    server = start().ready()
    assert "fallback runner," in server.log
    check_parity(server, directory, shares_prefixes=False)


@pytest.mark.slow
def test_a_peft_checkpoint_finds_its_base(start, tmp_path):
    base = save_tiny(tmp_path / "base", *SERVED["llama"])
    directory = write_properties(tmp_path / "models/m/serving.properties", CRAMPED)
    save_adapter(
        directory, transformers_model(base), peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    )
    server = start().ready()
    assert "fused runner" in server.log
    check_parity(server, base, peft.PeftModel.from_pretrained(transformers_model(base), directory))


TASKS = [
    "Translate English to German: " + CORPUS[0],
    "What is the capital of France?",
    "Summarize: " + " ".join(CORPUS[:3]),
    "Write a long story about a dog.",
]


def start_flan_t5(start, tmp_path):
    properties = {"option.model_id": FLAN_T5, "option.output_formatter": "jsonlines"}
    write_properties(tmp_path / "models/m/serving.properties", properties)
    path = checkpoints.from_hub(FLAN_T5)
    torch.set_num_threads(1)  # The worker needs the cores.
    return start().ready(), transformers_model(path), transformers.AutoTokenizer.from_pretrained(path)


@pytest.mark.slow
def test_flan_t5_streams_what_generate_gives(start, tmp_path):
    server, model, tokenizer = start_flan_t5(start, tmp_path)
    assert "t5, fallback runner," in server.log
    with ThreadPoolExecutor(len(TASKS)) as pool:
        streams = list(pool.map(lambda task: server.stream(task, 24, repetition_penalty=1.2).read(), TASKS))
    for task, stream in zip(TASKS, streams, strict=True):
        tokens = [record["token"]["id"] for record in stream.records]
        assert_greedy(model, tokenizer.encode(task), tokens, 24, repetition_penalty=1.2)
        text = tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        assert text_of(stream.records) == stream.records[-1]["generated_text"] == text

    refused = server.post(body(TASKS[0], stream=False, details=True, decoder_input_details=True))
    assert refused.is_client_error
    assert "does not predict its prompt" in refused.text


@pytest.mark.slow
def test_an_encoder_decoders_stream_outlives_its_worker(start, tmp_path):
    server, model, tokenizer = start_flan_t5(start, tmp_path)
    (worker,) = server.workers()
    stream = server.stream(TASKS[3], 120, min_new_tokens=120).read(5)
    os.kill(worker["pid"], signal.SIGKILL)
    tokens = [record["token"]["id"] for record in stream.read().records]
    assert server.workers(status="READY")[0]["pid"] != worker["pid"]
    assert_greedy(model, tokenizer.encode(TASKS[3]), tokens, 120, min_new_tokens=120)
