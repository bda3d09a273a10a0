"""The fallback runner against transformers' own forward and `generate()`, in this process."""

import functools
import json
import logging
import random
import re
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

from rollserve_engine.generation.backend import LoadError
from rollserve_engine.generation.engine import Engine
from rollserve_engine.protocol.generate import Failed, Generate, GeneratedToken, Preempted, PromptScored
from rollserve_engine.protocol.sampling_params import SamplingParams
from rollserve_engine.runners import flat
from rollserve_engine.runners.fallback import padded_cache
from rollserve_engine.runners.fallback import runner as fallback
from rollserve_engine.runners.fallback.padded_model import PaddedModel
from rollserve_engine.runners.packed_weight import PackedWeight
from tests.support import in_process
from tests.support.checkpoints import FALLBACK, SERVED, assert_greedy, save_tiny, transformers_model
from tests.support.in_process import DEVICES, logits_of, run_staggered, run_steps, tokens_of

QUICK = {"bloom", "falcon", "mpt", "gpt_neo", "llama4_text", "lfm2", "jamba", "t5", "bart", "gemma2"}
FORCED = {name: SERVED[name] for name in ("gemma2", "mistral", "gpt2", "opt", "gpt_oss", "deepseek_v3")}
ALL = FALLBACK | FORCED

load = functools.partial(in_process.load, threads=1)  # Torch's threads crawl when other tests share the cores.


def prompts_of(*lengths):
    chance = random.Random(0)
    return [chance.choices(range(3, 400), k=length) for length in lengths]


def assert_equal_to_transformers(model, prompts, events, length, **options):
    """The tokens, and their log-probabilities too: a tiny model's tokens alone can hide a fault."""
    assert not [event for event in events if isinstance(event, Failed)]
    for index, prompt in enumerate(prompts):
        tokens = tokens_of(events, index)
        assert_greedy(model, prompt, tokens, length, **options)
        with torch.inference_mode():
            if model.config.is_encoder_decoder:
                output = [model.generation_config.decoder_start_token_id, *tokens[:-1]]
                logits = model(torch.tensor([prompt]), decoder_input_ids=torch.tensor([output])).logits[0]
            else:
                logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        ours = [event.logprob for event in events if isinstance(event, GeneratedToken) and event.id == index]
        assert ours == pytest.approx(logits.log_softmax(-1)[range(len(tokens)), tokens].tolist(), abs=2e-3)


@pytest.fixture
def forwards(monkeypatch):
    """The number of rows in each forward, and of tokens in each row."""
    shapes, advance = [], PaddedModel.advance

    def counted(self, group, tokens, *rest):
        shapes.append((len(tokens), len(tokens[0])))
        return advance(self, group, tokens, *rest)

    monkeypatch.setattr(PaddedModel, "advance", counted)
    return shapes


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in ALL]
)
def test_a_rolling_batch_equals_generate(tmp_path, forwards, name, device):
    model = transformers_model(save_tiny(tmp_path, *ALL[name]))
    runner = "fallback" if name in FORCED else "auto"
    backend = load(tmp_path, device=device, runner=runner, prefill_tokens=7, cache_tokens=112)
    assert "fallback runner," in backend.description
    # transformers' Mamba scan starts from nothing whenever it is given several tokens.
    assert backend.runner.continuation == ("tokens" if name in ("mamba", "jamba") else "chunks")
    assert ("torch kernels" in backend.description) == (device == "cuda")

    forwards.clear()
    prompts = prompts_of(29, 1, 15, 8, 30)
    events = run_staggered(Engine(backend, 4), prompts, 20, ignore_eos=True)
    assert any(isinstance(event, Preempted) for event in events)
    assert max(rows for rows, _ in forwards) >= 3
    assert_equal_to_transformers(model, prompts, events, 20, eos_token_id=None)
    assert not backend.runner._sequences


@pytest.mark.parametrize("name", ["bloom", "bart"])
def test_a_batch_that_does_not_change_is_one_forward_and_no_copy(tmp_path, forwards, name):
    model, prompts = transformers_model(save_tiny(tmp_path, *ALL[name])), prompts_of(20, 3, 9)
    backend, length = load(tmp_path), padded_cache.SPARE_TOKENS + 10
    engine = Engine(backend, 4)
    for index, prompt in enumerate(prompts):
        engine.add(Generate(index, prompt, SamplingParams(length, ignore_eos=True)))

    def addresses():
        cache = backend.runner._sequences[0].group.cache
        return [layer.keys.data_ptr() for layer in getattr(cache, "self_attention_cache", cache).layers]

    events, before = run_steps(engine, 2), addresses()
    forwards.clear()
    for _ in range(30):
        events += run_steps(engine, 1)
        assert addresses() == before
    assert forwards == [(3, 1)] * 30
    assert_equal_to_transformers(model, prompts, events + run_steps(engine), length, eos_token_id=None)


def test_short_sequences_are_not_all_padded_to_a_long_one(tmp_path, forwards, monkeypatch):
    monkeypatch.setattr(fallback, "FREE_PADDING", 10)
    model, prompts = transformers_model(save_tiny(tmp_path, *ALL["bloom"])), prompts_of(150, 3, 4, 5)
    backend = load(tmp_path)
    forwards.clear()
    events = run_staggered(Engine(backend, 4), prompts, 12)
    assert (2, 1) in forwards
    assert (4, 1) not in forwards
    assert_equal_to_transformers(model, prompts, events, 12)


@pytest.mark.parametrize("name", ["lfm2", "t5"])
def test_cancelling_one_and_resuming_it_changes_no_text(tmp_path, name):
    save_tiny(tmp_path, *ALL[name])
    engine, prompts = Engine(load(tmp_path, prefill_tokens=7), 4), prompts_of(18, 4)
    parameters = SamplingParams(24, temperature=1.5, seed=3, repetition_penalty=1.3, ignore_eos=True)

    def start():
        for index, prompt in enumerate(prompts):
            engine.add(Generate(index, prompt, parameters))

    start()
    undisturbed = run_steps(engine)
    start()
    events = run_steps(engine, 14)
    engine.cancel(0)
    events += run_steps(engine, 2)
    engine.add(Generate(0, prompts[0], parameters, replay=tokens_of(events, 0)))
    events += run_steps(engine)
    for index in range(2):
        ours, expected = (
            [(e.token_id, e.text) for e in run if isinstance(e, GeneratedToken) and e.id == index]
            for run in (events, undisturbed)
        )
        assert (ours, len(ours)) == (expected, 24)


def test_a_forward_that_fails_halfway_harms_no_other_request(tmp_path):
    model, prompts = transformers_model(save_tiny(tmp_path, *ALL["jamba"])), prompts_of(12, 5)
    backend = load(tmp_path)
    engine = Engine(backend, 4)
    for index, prompt in enumerate(prompts):
        engine.add(Generate(index, prompt, SamplingParams(10)))
    events = run_steps(engine, 3)
    engine.add(Generate(7, [10**6], SamplingParams(4)))  # an id that admission would have refused
    events += run_steps(engine, 2)
    assert [event.id for event in events if isinstance(event, Failed)] == [7]

    def fail_once(*_):
        hook.remove()
        raise RuntimeError

    hook = backend.runner._model._model.model.layers[1].register_forward_pre_hook(fail_once)
    events = [event for event in events if event.id != 7] + run_steps(engine)
    assert_equal_to_transformers(model, prompts, events, 10)


@pytest.mark.parametrize("name", ["mpt", "mamba"])
def test_a_prompt_is_scored_across_its_chunks(tmp_path, name):
    model, (prompt,) = transformers_model(save_tiny(tmp_path, *ALL[name])), prompts_of(22)
    events = run_staggered(Engine(load(tmp_path, prefill_tokens=7), 4), [prompt], 2, score_prompt=True)
    scored = [token for event in events if isinstance(event, PromptScored) for token in event.tokens]
    with torch.inference_mode():
        expected = model(torch.tensor([prompt])).logits[0].log_softmax(-1)[range(21), prompt[1:]]
    assert [token.logprob for token in scored[1:]] == pytest.approx(expected.tolist(), abs=1e-3)


def test_an_encoder_decoders_output_is_a_text_of_its_own(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    settings = (
        save_tiny(tmp_path, "bart", FALLBACK["bart"][1] | {"max_position_embeddings": 32}) / "generation_config.json"
    )
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"forced_bos_token_id": 77, "num_beams": 4}))
    model, backend, prompts = transformers_model(tmp_path), load(tmp_path), prompts_of(32, 6)
    events = run_staggered(Engine(backend, 4), prompts, 100, repetition_penalty=5.0, ignore_eos=True)
    for index, prompt in enumerate(prompts):
        assert tokens_of(events, index)[0] == 77
        assert_greedy(
            model, prompt, tokens_of(events, index), 32, repetition_penalty=5.0, eos_token_id=None, num_beams=1
        )
    (forced,) = (e for e in run_staggered(Engine(backend, 4), prompts[1:], 1) if isinstance(e, GeneratedToken))
    assert (forced.token_id, forced.logprob) == (77, pytest.approx(0, abs=1e-6))
    assert "generation settings num_beams are not applied" in caplog.text
    (failure,) = (
        e for e in run_staggered(Engine(backend, 4), prompts[1:], 2, score_prompt=True) if isinstance(e, Failed)
    )
    assert "cannot score it" in failure.message


@pytest.mark.parametrize("name", ["falcon", "llama4_text", "mamba", "t5"])
def test_16_bit_weights_stay_16_bit_under_float32_arithmetic(tmp_path, monkeypatch, name):
    save_tiny(tmp_path, *ALL[name], dtype=torch.bfloat16)
    monkeypatch.setattr(PackedWeight, "unpack", None)  # Every product must run on the packed weights.
    backend, prompts = load(tmp_path), prompts_of(12, 5)
    assert "fallback runner," in backend.description
    assert "bfloat16 weights, float32 cache" in backend.description
    left = sum(weight.numel() for weight in backend.runner._model._model.parameters())
    model = transformers_model(tmp_path)
    assert left < model.num_parameters() / 10
    assert_equal_to_transformers(model, prompts, run_staggered(Engine(backend, 4), prompts, 8), 8)


@pytest.mark.parametrize("name", ["bloom", "bart"])
def test_a_model_split_by_layers_in_16_bit_arithmetic(tmp_path, name):
    save_tiny(tmp_path, *ALL[name], dtype=torch.bfloat16)
    backend = load(tmp_path, device=DEVICES[-1], split_over=["cpu"])
    assert "fallback runner, torch kernels split over" in backend.description
    assert len(tokens_of(run_staggered(Engine(backend, 4), prompts_of(12, 5), 8, ignore_eos=True), 1)) == 8


def test_a_wrong_flat_runner_steps_down_to_the_fallback(tmp_path, monkeypatch, caplog):
    model, (ids,) = transformers_model(save_tiny(tmp_path, *ALL["lfm2"])), prompts_of(9)
    with pytest.raises(LoadError, match="runner=flat cannot serve this model: its conv layers"):
        load(tmp_path, runner="flat")
    monkeypatch.setattr(
        flat, "unsupported_reason", lambda model: None
    )  # as if the config had not told of the convolutions
    backend = load(tmp_path)
    assert backend.runner.name == "fallback"
    assert "The flat runner is disabled: its logits differ" in caplog.text
    torch.testing.assert_close(logits_of(backend, ids), model(torch.tensor([ids])).logits[0], atol=1e-3, rtol=0)


def test_a_model_that_padding_misleads_runs_unbatched(tmp_path, monkeypatch, caplog, forwards):
    model, prompts = transformers_model(save_tiny(tmp_path, *ALL["bart"])), prompts_of(12, 5, 7)
    monkeypatch.setattr(PaddedModel, "_shift_positions", lambda self, table: None)
    backend = load(tmp_path)
    assert "fallback runner (unbatched)" in backend.description
    assert "A padded batch failed its check: its logits differ" in caplog.text
    forwards.clear()
    assert_equal_to_transformers(model, prompts, run_staggered(Engine(backend, 4), prompts, 8), 8)
    assert {rows for rows, _ in forwards} == {1}


# Past a chunk, it pads its input.
LOCAL_REFORMER = {"hidden_size": 48, "attn_layers": ["local"], "local_attn_chunk_length": 16, "axial_pos_embds": False}
LOCAL_REFORMER |= {"num_attention_heads": 2, "is_decoder": True}


@pytest.mark.parametrize(
    ("model_type", "options", "warning"),
    [
        ("rwkv", {"hidden_size": 48, "num_hidden_layers": 2}, "a forward of its own"),
        ("openai-gpt", {"n_embd": 48, "n_layer": 2, "n_head": 4}, "cache is not used"),
        ("reformer", LOCAL_REFORMER, "cache is not used"),
    ],
)
def test_models_with_a_cache_of_their_own_or_none(tmp_path, caplog, model_type, options, warning):
    model, prompts = transformers_model(save_tiny(tmp_path, model_type, options)), prompts_of(12, 5)
    backend = load(tmp_path, prefill_tokens=7)
    assert warning in caplog.text
    assert_equal_to_transformers(model, prompts, run_staggered(Engine(backend, 4), prompts, 8), 8)


def test_the_fallback_runner_gives_torch_its_threads(tmp_path):
    backend = load(save_tiny(tmp_path, *ALL["bloom"]), threads=2)
    assert torch.get_num_threads() == 2
    backend.set_threads(1)
    assert torch.get_num_threads() == 1


def test_the_cache_is_sized_from_free_memory_and_the_models_own_limit(tmp_path, monkeypatch):
    save_tiny(tmp_path, "mpt", FALLBACK["mpt"][1] | {"max_position_embeddings": None, "max_seq_len": 100})
    block_bytes = 16 * 2 * (2 * 48) * 4 * fallback.CACHE_OVERHEAD
    monkeypatch.setattr("rollserve_engine.backends.huggingface.cache_size.available_memory", lambda: 40 * block_bytes)
    capacity = load(tmp_path, cache_tokens=None).capacity
    assert (capacity.blocks, capacity.max_length) == (20, 100)


def save_with_own_code(directory, monkeypatch, dtype=torch.float32, **fields):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(directory / "modules"))
    monkeypatch.syspath_prepend(directory / "modules")
    monkeypatch.delitem(sys.modules, "transformers_modules", raising=False)
    path = save_tiny(directory / "model", *SERVED["gpt2"])  # for its tokenizer
    shutil.copy(Path(__file__).parents[1] / "support/own_code.py", path)
    classes = {"AutoConfig": "own_code.OwnConfig", "AutoModelForCausalLM": "own_code.OwnForCausalLM"}
    (path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes, **fields}))
    config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=True)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=True).to(dtype).eval()
    safetensors.torch.save_file(model.state_dict(), path / "model.safetensors")
    return path, model.float()


@pytest.mark.parametrize(
    ("quirk", "dtype", "described", "warning"),
    [
        (None, torch.bfloat16, "fallback runner, .* bfloat16 weights", None),
        ("one_token_at_a_time", torch.float32, "fallback runner,", "Each prompt is computed in one piece"),
        ("slightly_off_in_chunks", torch.float32, "fallback runner,", "differ from transformers' by 0."),
        ("weight_arithmetic", torch.bfloat16, "torch kernels on cpu, float32 weights", "Packed weights are disabled"),
    ],
)
def test_a_model_with_code_of_its_own(tmp_path, monkeypatch, caplog, quirk, dtype, described, warning):
    path, model = save_with_own_code(tmp_path, monkeypatch, dtype, quirk=quirk)
    with caplog.at_level(logging.WARNING):
        backend, prompts = load(path, trust_remote_code=True, prefill_tokens=7), prompts_of(20, 5, 9)
    assert re.search(described, backend.description)
    assert warning in caplog.text if warning else "failed its check" not in caplog.text
    assert_equal_to_transformers(model, prompts, run_staggered(Engine(backend, 4), prompts, 8), 8)


def test_code_of_its_own_does_not_run_unless_trusted(tmp_path):
    ran = tmp_path / "ran"
    (tmp_path / "own_code.py").write_text(f"open({str(ran)!r}, 'w')")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "new", "auto_map": {"AutoConfig": "own_code.C"}}))
    with pytest.raises(LoadError, match=r"allow that with option\.trust_remote_code=true"):
        load(tmp_path)
    assert not ran.exists()
