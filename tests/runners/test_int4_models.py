"""`option.quantize=int4` and the 8-bit cache, under each runner."""

import re

import pytest
import safetensors.torch
import torch

from rollserve_engine.generation.engine import Engine
from rollserve_engine.protocol.generate import GeneratedToken
from rollserve_engine.runners.probe import deviation
from tests.support.checkpoints import FALLBACK, SERVED, save_tiny, transformers_model
from tests.support.in_process import load, logits_of, run_staggered

IDS = list(range(5, 45))


def error_of(backend, directory):
    return deviation(logits_of(backend, IDS), transformers_model(directory)(torch.tensor([IDS])).logits[0].detach())


@pytest.mark.parametrize(
    ("name", "runner"),
    [("qwen2", "fused"), ("gpt2", "fused"), ("gpt_oss", "fused"), ("mixtral", "flat"), ("bloom", "fallback")],
)
def test_each_runner_computes_with_the_rounded_weights(tmp_path, caplog, name, runner):
    caplog.set_level("INFO", "rollserve_engine")
    backend = load(save_tiny(tmp_path, *(SERVED | FALLBACK)[name]), int4=True, runner=runner, threads=1)
    assert "4, 5 and 6-bit weights (int4)" in backend.description
    from_rounded = float(re.search(r"logits are within ([\d.]+)%", caplog.text)[1]) / 100
    assert 0 < from_rounded < error_of(backend, tmp_path) / 2


@pytest.mark.parametrize("runner", ["fused", "flat"])
def test_an_8_bit_cache_takes_a_byte_for_each_value(tmp_path, runner):
    backend = load(save_tiny(tmp_path, *SERVED["qwen3"]), int8_cache=True, runner=runner, threads=1)
    assert backend.description.endswith("int8 cache")
    assert backend.runner.cache_bytes().per_token == 2 * 2 * 2 * (16 + 4)
    assert 1e-4 < error_of(backend, tmp_path) < 0.06


def test_a_model_that_8_bits_would_spoil_keeps_its_cache_and_says_so(tmp_path, caplog):
    file = save_tiny(tmp_path, *SERVED["qwen2"]) / "model.safetensors"
    weights = safetensors.torch.load_file(file)
    for name, weight in weights.items():  # As in Qwen2.5: a large bias on a slowly turning channel of the keys.
        if name.endswith("k_proj.bias"):
            weight[5::12] = 1000
    file.write_bytes(safetensors.torch.save(weights, {"format": "pt"}))
    backend = load(tmp_path, int8_cache=True, threads=1)
    assert "option.kv_cache_dtype is not applied" in caplog.text
    assert error_of(backend, tmp_path) < 0.01


@pytest.mark.parametrize("name", ["llama", "gemma4_experts"])
def test_the_bits_are_the_same_alone_and_among_others_with_speculation_preemption_and_a_shared_prefix(tmp_path, name):
    kind, options = SERVED[name]
    directory = save_tiny(tmp_path, kind, options | {"tie_word_embeddings": True})  # It then repeats itself.
    prompts = [[7, 8, 9] * 11 + [10 + index] * index for index in range(4)]
    sampling = {"temperature": 0.3, "seed": 1, "ignore_eos": True}

    def generate(backend, prompts):
        engine = Engine(backend, 4)
        events = [
            event for event in run_staggered(engine, prompts, 30, **sampling) if isinstance(event, GeneratedToken)
        ]
        return [[(e.token_id, e.logprob) for e in events if e.id == index] for index in range(len(prompts))], engine

    quiet = load(directory, int4=True, int8_cache=True, speculative_length=0, threads=1)
    busy = load(directory, int4=True, int8_cache=True, cache_tokens=128, prefill_tokens=24)
    together, engine = generate(busy, prompts)
    assert together == [generate(quiet, [prompt])[0][0] for prompt in prompts]
    status = engine.take_status()
    assert status.prefix_hit_tokens
    assert status.draft_tokens
