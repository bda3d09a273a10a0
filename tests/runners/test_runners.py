"""The runners against transformers' own forward, in this process. With a GPU, the same tests run there too."""

import json
import logging
import random

import pytest
import safetensors.torch
import torch

from rollserve_engine.generation.backend import Drafter, LoadError
from rollserve_engine.generation.engine import Engine
from rollserve_engine.kernels.split import SplitKernels
from rollserve_engine.protocol.generate import Failed, Generate, GeneratedToken, Preempted
from rollserve_engine.protocol.sampling_params import SamplingParams
from rollserve_engine.runners import loader
from tests.support import checkpoints
from tests.support.checkpoints import (
    FUSED,
    GPT,
    GROUPED,
    SERVED,
    SHAPE,
    assert_greedy,
    rope,
    save_tiny,
    transformers_model,
)
from tests.support.in_process import DEVICES, load, logits_of, run_staggered, run_steps


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "runner"),
    [(name, "auto") for name in SERVED]
    + [(name, "flat") for name in ("gpt2", "gpt_bigcode", "gpt_neox", "starcoder2", "gemma2", "mixtral", "gpt_oss")],
)
def test_float32_equals_transformers(tmp_path, name, runner, device):
    model = transformers_model(save_tiny(tmp_path, *SERVED[name]))
    backend = load(tmp_path, device=device, runner=runner, prefill_tokens=7, cache_tokens=96)
    assert backend.runner.name == ("fused" if name in FUSED and runner == "auto" else "flat")

    chance = random.Random(0)
    shared = chance.choices(range(1, 400), k=35)
    with torch.inference_mode():
        expected = model(torch.tensor([shared * 2])).logits[0]
    torch.testing.assert_close(logits_of(backend, shared * 2), expected, atol=1e-3, rtol=0)

    prompts = [shared[:cut] + chance.choices(range(1, 400), k=3) for cut in (35, 0, 33, 9, 35, 17)]
    engine = Engine(backend, 4)
    events = run_staggered(engine, prompts, 24)
    assert any(isinstance(event, Preempted) for event in events)
    assert engine.take_status().prefix_hit_tokens > 0
    for index, prompt in enumerate(prompts):
        assert_greedy(
            model, prompt, [e.token_id for e in events if isinstance(e, GeneratedToken) and e.id == index], 24
        )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["qwen2", "gpt2", "gpt_oss", "gemma4_experts", "gemma2", "opt"])
def test_a_model_split_by_layers_over_two_devices(tmp_path, name, device):
    model, ids = transformers_model(save_tiny(tmp_path, *SERVED[name])), list(range(5, 45))
    backend = load(tmp_path, device=device, split_over=["cpu"], prefill_tokens=7, trims_windows=False)
    assert f"split over {device}, cpu" in backend.description
    (cache,) = backend.runner._cache.paged.values()
    assert [(part.device.type, len(part.keys)) for part in cache.parts] == [(device, 1), ("cpu", 1)]
    torch.testing.assert_close(logits_of(backend, ids), model(torch.tensor([ids])).logits[0], atol=1e-3, rtol=0)


def test_split_kernels_fill_their_devices_in_order_and_evenly():
    kernels = SplitKernels([torch.device("cpu"), torch.device("meta")], torch.float32, total_weights=4 * 6)
    assert [kernels.pack([torch.ones(2, 3)]).weight.device.type for _ in range(4)] == ["cpu", "cpu", "meta", "meta"]


def errors_against_float32(path, ids, dtype, **options):
    with torch.inference_mode():
        exact, stock = (
            transformers_model(path, kind)(torch.tensor([ids])).logits[0].float() for kind in (torch.float32, dtype)
        )
    return (logits_of(load(path, **options), ids) - exact).abs(), (stock - exact).abs()


@pytest.mark.parametrize("runner", ["fused", "flat"])
def test_16_bit_error_is_at_most_a_quarter_of_stock_bfloat16s(runner):
    path = checkpoints.from_hub(checkpoints.SMOLLM2)
    ids = checkpoints.transformers.AutoTokenizer.from_pretrained(path).encode(" ".join(checkpoints.CORPUS))
    ours, stock = errors_against_float32(path, ids, torch.bfloat16, runner=runner)
    assert ours.mean() <= stock.mean() / 4
    assert ours.max() <= stock.max() / 4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["qwen3", "gpt2", "gpt_neox", "phi3", "gemma2", "mixtral", "gpt_oss"])
def test_16_bit_checkpoints_stay_16_bit(tmp_path, name, device):
    save_tiny(tmp_path, *SERVED[name], dtype=torch.bfloat16)
    assert "bfloat16 weights" in load(tmp_path, device=device).description
    ours, stock = errors_against_float32(tmp_path, list(range(5, 60)), torch.bfloat16, device=device)
    assert ours.mean() <= stock.mean() * (0.25 if device == "cpu" else 1.5)


@pytest.mark.parametrize(
    ("stored", "asked", "held"),
    [
        (torch.float32, "auto", "float32 weights, float32 cache"),
        (torch.float32, "bf16", "bfloat16 weights"),
        (torch.bfloat16, "fp32", "float32 weights, float32 cache"),
        (torch.bfloat16, "fp16", "bfloat16 weights"),
        (torch.float16, "auto", ", float16 weights"),
    ],
)
def test_precision_follows_the_files_and_not_the_config(tmp_path, stored, asked, held):
    save_tiny(tmp_path, *SERVED["llama"], dtype=stored)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "float16"}))
    assert held in load(tmp_path, dtype=asked).description


def test_a_wrong_fused_runner_steps_down_to_the_flat_one(tmp_path, monkeypatch, caplog):
    model = transformers_model(save_tiny(tmp_path, *SERVED["llama_gelu"]))
    monkeypatch.setattr(loader, "declared_unsupported_reason", lambda config: None)  # as if it missed the activation
    with caplog.at_level(logging.WARNING):
        backend = load(tmp_path)
    assert backend.runner.name == "flat"
    assert "logits differ from transformers'" in caplog.text
    torch.testing.assert_close(
        logits_of(backend, [5, 6, 7]), model(torch.tensor([[5, 6, 7]])).logits[0], atol=1e-3, rtol=0
    )


def test_a_model_that_is_not_causal_is_refused(tmp_path):
    save_tiny(tmp_path, "gemma3_text", GROUPED | {"head_dim": 16, "use_bidirectional_attention": True})
    with pytest.raises(LoadError, match="'gemma3_text' is not supported: its logits differ"):
        load(tmp_path)


def save_longrope(directory):
    factors = {"short_factor": [1.0] * 6, "long_factor": [4.0] * 6, "original_max_position_embeddings": 64}
    options = SHAPE | {"original_max_position_embeddings": 64} | rope("longrope", **factors)
    return transformers_model(save_tiny(directory, "phi3", options))


def test_the_flat_runner_caps_longrope_at_its_original_length(tmp_path, caplog):
    model, ids = save_longrope(tmp_path), list(range(1, 65))
    backend = load(tmp_path, runner="flat")
    assert backend.capacity.max_length == 64
    assert "limited to 64 tokens, not 256" in caplog.text
    torch.testing.assert_close(logits_of(backend, ids), model(torch.tensor([ids])).logits[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("drafts", [False, True])
def test_each_sequence_has_the_longrope_factors_of_its_own_length(tmp_path, drafts):
    """Short, long and growing sequences share steps and prefixes, and one is resumed past the change."""
    model, text = save_longrope(tmp_path), random.Random(0).choices(range(1, 400), k=100)
    backend, prompts, expected = load(tmp_path), [text[:40], text[:56], text, text[:64], text[:65]], []
    assert backend.capacity.max_length == 256
    for prompt in prompts:
        expected.append(tokens := list(prompt))
        for _ in range(16):
            tokens.append(int(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))

    class Oracle(Drafter):
        def propose(self, sequence, sampler, count):
            return expected[sequence.id][len(sequence.tokens) :][:count]

        def release(self, sequence_id):
            pass

    backend.drafters, sampling = [Oracle()] * drafts, SamplingParams(16, ignore_eos=True)
    for ids in ([1], [0, 1, 2, 3, 4]):
        engine = Engine(backend, 8)
        for id in ids:
            engine.add(Generate(id, prompts[id], sampling))
        events = run_steps(engine, 100)
        for id in ids:
            made = [event.token_id for event in events if isinstance(event, GeneratedToken) and event.id == id]
            assert prompts[id] + made == expected[id]
        assert bool(engine.take_status().accepted_draft_tokens) == drafts
    engine.add(Generate(1, prompts[1], sampling, replay=expected[1][56:66]))
    assert [event.token_id for event in run_steps(engine, 100) if isinstance(event, GeneratedToken)] == expected[1][66:]


def test_max_model_len_cannot_pass_a_table_of_positions(tmp_path):
    assert load(save_tiny(tmp_path, "gpt2", GPT), max_length=500).capacity.max_length == 256


def test_the_cache_is_sized_from_free_memory(tmp_path, monkeypatch):
    save_tiny(tmp_path, *SERVED["llama"])
    block_bytes = 16 * 2 * (2 * 12 * 2) * 4
    monkeypatch.setattr("rollserve_engine.backends.huggingface.cache_size.available_memory", lambda: 40 * block_bytes)
    assert load(tmp_path, cache_tokens=None).capacity.blocks == 20
    assert load(tmp_path, cache_tokens=None, memory_share=0.5).capacity.max_length == 10 * 16
    with pytest.raises(LoadError, match="kv_cache_tokens=100000 needs 38 MB"):
        load(tmp_path, cache_tokens=100_000)


def test_damaged_checkpoints_are_refused(tmp_path):
    weights = save_tiny(tmp_path, *SERVED["llama"]) / "model.safetensors"
    tensors = safetensors.torch.load(weights.read_bytes())
    del tensors["model.layers.1.mlp.up_proj.weight"]
    safetensors.torch.save_file(tensors, weights)
    with pytest.raises(LoadError, match=r"lacks 1 weight.*layers\.1\.mlp\.up_proj"):
        load(tmp_path)
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(LoadError, match="damaged or incomplete"):
        load(tmp_path)
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(LoadError, match="tokenizer"):
        load(tmp_path)


def test_a_chunk_that_breaks_the_forward_fails_alone(tmp_path):
    model = transformers_model(save_tiny(tmp_path, "gpt2", GPT))
    engine = Engine(load(tmp_path), 4)
    engine.add(Generate(7, [10**6], SamplingParams(4)))  # an id that admission would have refused
    events = run_staggered(engine, [[1, 2, 3]], 4)
    assert [event.id for event in events if isinstance(event, Failed)] == [7]
    assert_greedy(model, [1, 2, 3], [event.token_id for event in events if isinstance(event, GeneratedToken)], 4)


def test_fixed_point_that_moves_the_logits_steps_down_to_float32(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("rollserve_engine.kernels.cpu.matmul.dot_products.integers_are_faster", lambda target: True)
    directory = save_tiny(tmp_path, *SERVED["llama"])
    assert "in fixed point" in load(directory, dtype="bf16").description
    monkeypatch.setattr("rollserve_engine.kernels.cpu.matmul.fixed_point.WEIGHT_NORM", 10.0)
    description = load(directory, dtype="bf16").description
    assert "fused runner" in description
    assert "fixed point" not in description
    assert "Fixed point is disabled" in caplog.text
