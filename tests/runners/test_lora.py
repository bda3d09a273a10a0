"""Adapters that are chosen per request, against PEFT's own unmerged forward."""

import json
import os
import shutil
import threading
from itertools import count
from queue import SimpleQueue

import peft
import pytest
import safetensors.torch
import torch

from rollserve_engine.generation.backend import LoadError
from rollserve_engine.generation.engine import Engine
from rollserve_engine.generation.sequence import Chunk
from rollserve_engine.kernels.cpu.matmul.low_rank import CpuLowRank
from rollserve_engine.kernels.reference import TorchKernels
from rollserve_engine.metadata.lora import CONFIG_FILE, WEIGHT_FILES, digest_of, lora_unsupported_reason
from rollserve_engine.protocol.control import AdapterTable
from rollserve_engine.protocol.generate import Cancel, Failed, Generate
from rollserve_engine.protocol.sampling_params import LoraRequest, SamplingParams, TokenBias
from rollserve_engine.runners import loader as loading
from rollserve_engine.runners.base import flatten
from rollserve_engine.runners.probe import deviation
from rollserve_engine.worker.adapter_cache import AdapterCache
from tests.runners.test_peft_adapter import lora
from tests.support.checkpoints import FALLBACK, SERVED, assert_greedy, save_adapter, save_tiny, transformers_model
from tests.support.in_process import load, run_steps, tokens_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft")

PROMPT = list(range(5, 45))
LENGTH = 10
VARIED = {"repetition_penalty": 3.0}  # A tiny model would say one token over and over, with any adapter.
UNEVEN = {
    "target_modules": ["k_proj", "v_proj", "up_proj", "down_proj", "qkv_proj"],
    "layers_to_transform": [1],
    "rank_pattern": {"v_proj": 7},
    "alpha_pattern": {"layers.1.mlp.up_proj": 20},
    "use_rslora": True,
}
ENDS = {"target_modules": ["embed_tokens", "lm_head", "o_proj"]}
ids = count(1)


def registered(folder):
    weights = next(folder / name for name in WEIGHT_FILES if (folder / name).exists())
    digest = digest_of([(folder / CONFIG_FILE).read_bytes(), weights.read_bytes()])
    return LoraRequest(next(ids), folder.name, [str(folder)], digest)


def held(backend, folder):
    adapter = registered(folder)
    backend.adapters.held[adapter.id] = backend.adapters.read(adapter)
    return adapter


def check_mixed_batch(backend, path, folders):
    """All have one prompt, so a prefix that crossed from one to another would show."""
    adapters = [held(backend, folder) for folder in folders]
    engine, events, widest = Engine(backend, 8), [], 0
    jobs = [None, *adapters, adapters[0]]
    for index, adapter in enumerate(jobs):
        engine.add(Generate(index, PROMPT, SamplingParams(LENGTH, adapter=adapter, ignore_eos=True, **VARIED)))
        events += run_steps(engine, 1)
        widest = max(widest, len(engine.scheduler.running))
    events += run_steps(engine)
    assert widest == len(jobs)
    assert engine.take_status().prefix_hit_tokens == 32  # of the first adapter's second job alone
    for index, adapter in enumerate(jobs):
        model = transformers_model(path)
        model = peft.PeftModel.from_pretrained(model, adapter.folders[0]) if adapter else model
        assert_greedy(model, PROMPT, tokens_of(events, index), LENGTH, eos_token_id=None, **VARIED)
    assert len({tuple(tokens_of(events, index)) for index in range(len(jobs))}) == len(jobs) - 1


def adapters_of(path, *options):
    return [save_adapter(path / f"a{i}", transformers_model(path), lora(**given)) for i, given in enumerate(options)]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    path = save_tiny(tmp_path_factory.mktemp("llama"), *SERVED["llama"])
    return path, adapters_of(path, {}, UNEVEN, ENDS)


@pytest.fixture(scope="module")
def backend(llama):
    return load(llama[0], lora=True, max_batch_size=8)


@pytest.mark.parametrize("runner", ["fused", "flat"])
@pytest.mark.parametrize("kernels", ["compiled", "torch"])
def test_a_mixed_batch_gives_pefts_tokens(llama, monkeypatch, runner, kernels):
    if kernels == "torch":
        monkeypatch.setattr(loading, "make_kernels", lambda device, dtype, *_, **__: TorchKernels(device, dtype))
    backend = load(llama[0], lora=True, runner=runner, max_batch_size=8)
    assert f"{runner} runner" in backend.description
    check_mixed_batch(backend, *llama)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt2", [{"fan_in_fan_out": True}, {"target_modules": ["c_attn", "wte"], "fan_in_fan_out": True}]),
        *(
            pytest.param(name, [{}, UNEVEN, ENDS], marks=pytest.mark.slow)
            for name in ("llama_biases", "qwen3", "gemma3_text", "phi3")
        ),
        pytest.param("mixtral", [{"target_modules": ["q_proj"]}, ENDS], marks=pytest.mark.slow),
    ],
)
def test_other_architectures(tmp_path, name, options):
    path = save_tiny(tmp_path, *SERVED[name])
    check_mixed_batch(load(path, lora=True, max_batch_size=8), path, adapters_of(path, *options))


@pytest.mark.slow
@pytest.mark.parametrize("name", SERVED)
def test_every_paged_architecture_passes_the_trial(tmp_path, name):
    backend = load(save_tiny(tmp_path, *SERVED[name]), lora=True)
    assert backend.adapters, backend.why_no_adapters


@torch.inference_mode()
def logits_of(backend, adapter=None):
    chunk = Chunk(0, PROMPT, 0, [0, 1, 2], len(PROMPT), adapter.id if adapter else 0)
    return backend.runner.forward(flatten([chunk], backend.runner.kernels.device)).clone()


@pytest.mark.parametrize("options", [{"int8": True}, pytest.param({"dtype": "bf16"}, marks=pytest.mark.slow)])
def test_small_weights_take_adapters(llama, options):
    path, (folder, *_) = llama
    backend = load(path, lora=True, **options)
    with torch.inference_mode():
        expected = peft.PeftModel.from_pretrained(transformers_model(path), folder)(torch.tensor([PROMPT])).logits[0]
    assert deviation(logits_of(backend, held(backend, folder)), expected) < 0.15
    assert deviation(logits_of(backend), expected) > 0.7


def test_the_base_models_logits_are_as_without_lora(llama, backend):
    assert torch.equal(logits_of(backend), logits_of(load(llama[0])))


def test_speculation_changes_no_token(llama, backend):
    adapter, texts = held(backend, llama[1][0]), []
    for drafts in (backend.drafters, ()):
        engine = Engine(backend, 8)
        engine._speculator._drafters = drafts
        # With few tokens to choose from, the text soon repeats itself.
        parameters = SamplingParams(60, adapter=adapter, logit_bias=[TokenBias(id, 100) for id in (7, 8)])
        engine.add(Generate(0, PROMPT, parameters))
        texts.append(tokens_of(run_steps(engine), 0))
        assert bool(engine.take_status().accepted_draft_tokens) == bool(drafts)
    assert texts[0] == texts[1]


def test_what_cannot_apply_adapters_says_so(llama, tmp_path, monkeypatch):
    fallback = load(save_tiny(tmp_path, *FALLBACK["bloom"]), lora=True)
    assert fallback.adapters is None
    assert "fallback runner" in fallback.why_no_adapters

    monkeypatch.setattr(CpuLowRank, "choose", lambda self, groups: None)
    broken = load(llama[0], lora=True)
    assert broken.adapters is None
    assert "with a trial adapter the fused runner's logits differ" in broken.why_no_adapters


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"use_dora": True}, "use_dora=true"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"trainable_token_indices": [5]}, "trainable_token_indices"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ({"a_feature_of_next_year": 1}, "a_feature_of_next_year"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"r": "4"}, "whole number"),
        ({"lora_alpha": None}, "not a number"),
        ({"rank_pattern": {"q_proj": 32}}, "rank of 32 is above option.max_lora_rank=16"),
    ],
)
def test_a_config_that_is_not_computed_is_refused_by_name(llama, change, words):
    config = json.loads((llama[1][0] / CONFIG_FILE).read_text())
    assert lora_unsupported_reason(config, 16) is None
    assert words in lora_unsupported_reason(config | change, 16)


Q = "base_model.model.model.layers.1.self_attn.q_proj.lora_A.weight"
EMBEDDING = "base_model.model.model.embed_tokens.base_layer.weight"


@pytest.mark.parametrize(
    ("source", "config", "tensors", "words"),
    [
        (0, {"r": 8}, {}, r"shape \[4, 48\], where .* \[8, 48\]"),
        (0, {}, {Q: torch.ones(4, 64)}, r"q_proj.lora_A.weight has the shape \[4, 64\]"),
        (0, {}, {Q: None}, "lacks model.layers.1.self_attn.q_proj.lora_A"),
        (0, {}, {Q: torch.full((4, 48), torch.nan)}, "not finite"),
        (0, {}, {Q.replace(".1.", ".2."): torch.ones(4, 48)}, "such as model.layers.2.self_attn"),
        (0, {"target_modules": ["q_proj"]}, {}, "such as model.layers.0.mlp.down_proj"),
        (2, {}, {EMBEDDING: torch.ones(400, 48)}, "embed_tokens that is not the base model's"),
        (2, {}, {EMBEDDING: torch.ones(401, 48)}, "embed_tokens that is not the base model's"),
    ],
)
def test_weights_that_do_not_fit_are_refused_by_name(llama, backend, tmp_path, source, config, tensors, words):
    folder = shutil.copytree(llama[1][source], tmp_path / "a")
    (folder / CONFIG_FILE).write_text(json.dumps(json.loads((folder / CONFIG_FILE).read_text()) | config))
    changed = safetensors.torch.load((folder / WEIGHT_FILES[0]).read_bytes()) | tensors
    safetensors.torch.save_file({k: v for k, v in changed.items() if v is not None}, folder / WEIGHT_FILES[0])
    with pytest.raises(LoadError, match=words):
        held(backend, folder)


def test_a_pickle_gives_tensors_and_runs_nothing(llama, backend, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = shutil.copytree(llama[1][0], tmp_path / "a")
    expected = logits_of(backend, held(backend, folder))
    tensors = safetensors.torch.load((folder / WEIGHT_FILES[0]).read_bytes())
    (folder / WEIGHT_FILES[0]).unlink()
    torch.save(tensors, folder / WEIGHT_FILES[1])
    earlier = held(backend, folder)
    assert torch.equal(logits_of(backend, earlier), expected)

    torch.save(tensors | {Q: Marker()}, folder / WEIGHT_FILES[1])
    with pytest.raises(LoadError, match="holds more than tensors"):
        held(backend, folder)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(LoadError, match="have changed since it was registered"):
        backend.adapters.read(earlier)


def test_the_adapter_cache_reads_beside_the_steps_and_keeps_to_its_limit(llama, backend, monkeypatch):
    backend.adapters.held.clear()
    engine, inbox, sent, may_read = Engine(backend, 8), SimpleQueue(), [], threading.Event()
    read = backend.adapters.read
    monkeypatch.setattr(backend.adapters, "read", lambda adapter: may_read.wait() and read(adapter))

    def apply(message):
        if not cache.take(message):
            engine.add(message)

    def job(id, adapter):
        return Generate(id, PROMPT, SamplingParams(2, adapter=adapter, ignore_eos=True))

    cache = AdapterCache(engine, 2, inbox.put, apply, sent.extend)
    pinned, second, third = map(registered, llama[1])
    missing = LoraRequest(next(ids), "gone", [str(llama[0] / "gone")], "")
    apply(AdapterTable([pinned.id, second.id, third.id], [pinned.id], [pinned]))
    for message in (job(0, None), job(1, second), job(2, second), job(3, third), job(4, missing), Cancel(2)):
        apply(message)
    assert len(tokens_of(run_steps(engine), 0)) == 2

    may_read.set()
    for _ in range(4):
        apply(inbox.get(timeout=60))
    assert set(engine.jobs) == {1, 3}
    assert [(type(event), event.id) for event in sent] == [(Failed, 4)]
    assert len(backend.adapters.held) == 3  # Two are in use.
    run_steps(engine)
    cache.evict_and_preload()
    assert set(backend.adapters.held) == {pinned.id, third.id}

    apply(job(5, third))
    apply(AdapterTable([], [], []))
    assert set(backend.adapters.held) == {third.id}
    assert len(tokens_of(run_steps(engine), 5)) == 2
    cache.evict_and_preload()
    assert not backend.adapters.held


def test_under_int4_an_adapters_copy_of_the_embedding_is_compared_with_the_checkpoints(llama):
    folder = llama[1][2]
    assert EMBEDDING in safetensors.torch.load_file(folder / WEIGHT_FILES[0])
    backend = load(llama[0], lora=True, int4=True, threads=1)
    adapters = [None, held(backend, folder)]
    engine = Engine(backend, 2)
    for index, adapter in enumerate(adapters):
        engine.add(Generate(index, PROMPT, SamplingParams(LENGTH, adapter=adapter, ignore_eos=True, **VARIED)))
    events = run_steps(engine)
    assert tokens_of(events, 0) != tokens_of(events, 1)
