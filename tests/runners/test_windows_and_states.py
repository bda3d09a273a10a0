"""Sliding windows and recurrent state, through the back end and the engine."""

import random

import pytest
import torch

from rollserve_engine.generation.engine import Engine
from rollserve_engine.protocol.generate import Failed, Generate, GeneratedToken, Preempted
from rollserve_engine.protocol.sampling_params import SamplingParams
from tests.support.checkpoints import FUSED, assert_greedy, save_tiny, transformers_model
from tests.support.in_process import load, run_staggered, run_steps, tokens_of

TEXT = random.Random(0).choices(range(1, 400), k=200)
AVAILABLE_MEMORY = "rollserve_engine.backends.huggingface.cache_size.available_memory"


def answer(engine, prompt, length=12):
    engine.add(Generate(0, prompt, SamplingParams(length, ignore_eos=True)))
    return tokens_of(run_steps(engine), 0), engine.take_status().prefix_hit_tokens


@pytest.mark.parametrize(
    ("name", "runner"), [("gemma4_shared_keys", "fused"), ("mistral", "fused"), ("gemma2", "flat")]
)
def test_a_conversation_outgrows_the_blocks_of_its_windows(tmp_path, name, runner):
    model = transformers_model(save_tiny(tmp_path, *FUSED[name]))
    backend = load(tmp_path, runner=runner, max_batch_size=1, prefill_tokens=20)
    assert backend.capacity.window_blocks * 16 < len(TEXT) / 2
    engine = Engine(backend, 1)
    first, _ = answer(engine, TEXT)
    second, reused = answer(engine, TEXT + first + [5, 6])
    assert reused == 208
    assert_greedy(model, TEXT, first, 12, eos_token_id=None)
    assert_greedy(model, TEXT + first + [5, 6], second, 12, eos_token_id=None)


@pytest.mark.parametrize("name", ["mistral", "qwen3_next"])
def test_sequences_that_take_turns_beside_a_light_client_keep_their_texts(tmp_path, name):
    save_tiny(tmp_path, *FUSED[name])
    backend = load(tmp_path, max_batch_size=17, cache_tokens=2048)

    def run(light):
        engine = Engine(backend, 17)
        for id in range(17):
            parameters = SamplingParams(12, seed=id, temperature=1, ignore_eos=True)
            engine.add(Generate(id, TEXT[id : id + 9], parameters, client=int(id == light)))
        first_step = run_steps(engine, 1)
        events = first_step + run_steps(engine)
        return [tokens_of(events, id) for id in range(17)], [id for id in range(17) if tokens_of(first_step, id)]

    (alone, all_first), (shared, few_first) = run(None), run(16)
    assert (shared, len(all_first), few_first) == (alone, 17, [0, 16])


def test_windows_leave_their_memory_to_a_longer_context(tmp_path, monkeypatch):
    layers = {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]}
    save_tiny(tmp_path, "gemma3_text", FUSED["gemma3_text"][1] | layers | {"max_position_embeddings": 4096})
    layer_block = 16 * 2 * 2 * 16 * 4
    monkeypatch.setattr(AVAILABLE_MEMORY, lambda: 2 * 240 * layer_block)
    options = {"cache_tokens": None, "prefill_tokens": 20}
    assert load(tmp_path, trims_windows=False, **options).capacity.max_length == 40 * 16
    capacity = load(tmp_path, **options).capacity
    assert (capacity.max_length, capacity.window_blocks) == ((240 - 5 * 15) * 16, 15)


@pytest.mark.parametrize("name", ["qwen3_next", "qwen3_5_text"])
def test_a_hybrids_next_turn_starts_where_the_last_one_ended(tmp_path, name):
    model = transformers_model(save_tiny(tmp_path, *FUSED[name]))
    engine = Engine(load(tmp_path), 4)
    first, _ = answer(engine, TEXT)
    for prompt, expected in ((TEXT + first + [5, 6], 208), ([*TEXT[:-2], 5, 6, 7], 192)):
        tokens, reused = answer(engine, prompt)
        assert reused == expected
        assert_greedy(model, prompt, tokens, 12, eos_token_id=None)


@pytest.mark.parametrize("precision", [{}, {"int8": True}, {"int4": True}], ids=["16", "8", "4"])
@pytest.mark.parametrize("name", ["qwen3_next", "qwen3_5_text", "gemma4_shared_keys"])
def test_the_same_bits_alone_under_load_and_after_a_crash(tmp_path, name, precision):
    def tokens(events, id):
        return [(one.token_id, one.logprob) for one in events if isinstance(one, GeneratedToken) and one.id == id]

    save_tiny(tmp_path, FUSED[name][0], FUSED[name][1] | {"hidden_size": 64}, dtype=torch.bfloat16)
    backend = load(tmp_path, cache_tokens=128, prefill_tokens=13, **precision)
    assert backend.runner.name == "fused"
    prompts, sampling = [TEXT[:cut] for cut in (70, 5, 50, 70, 33)], {"temperature": 1.0, "seed": 3, "ignore_eos": True}
    busy = run_staggered(Engine(backend, 4), prompts, 30, **sampling)
    assert any(isinstance(event, Preempted) for event in busy)
    for id, prompt in enumerate(prompts):
        alone = tokens(run_staggered(Engine(backend, 1, prefix_caching=False), [prompt], 30, **sampling), 0)
        assert tokens(busy, id) == alone
    resumed = Engine(backend, 1)
    resumed.add(Generate(0, prompts[-1], SamplingParams(30, **sampling), replay=[token for token, _ in alone[:20]]))
    assert tokens(run_steps(resumed), 0) == alone[20:]


def test_a_step_that_fails_halfway_is_not_run_again_on_the_changed_state(tmp_path, monkeypatch):
    backend = load(save_tiny(tmp_path, *FUSED["qwen3_next"]))
    engine, expected = Engine(backend, 4), answer(Engine(backend, 4), TEXT[:40])[0]
    for id in range(2):
        engine.add(Generate(id, TEXT[id:40], SamplingParams(30, ignore_eos=True)))
    run_steps(engine, 3)

    def fail_once():
        monkeypatch.undo()
        raise RuntimeError

    monkeypatch.setattr(backend.runner, "_after_attention", fail_once)
    assert [type(event) for event in run_steps(engine)] == [Failed, Failed]
    assert answer(engine, TEXT[:40])[0] == expected


def test_a_hybrid_says_why_it_does_not_speculate(tmp_path, caplog):
    assert not load(save_tiny(tmp_path, *FUSED["qwen3_5_text"]), speculative_length=4).capacity.draft_length
    assert "Speculation is off: recurrent state cannot go back" in caplog.text
