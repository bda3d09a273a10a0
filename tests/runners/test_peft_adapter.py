"""PEFT checkpoints, against PEFT's own unmerged forward."""

import json

import peft
import pytest
import safetensors.torch
import torch

from rollserve_engine.generation.backend import LoadError
from rollserve_engine.generation.engine import Engine
from rollserve_engine.runners.peft_adapter import PeftAdapter
from tests.support import checkpoints
from tests.support.checkpoints import FALLBACK, SERVED, assert_greedy, save_adapter, save_tiny, transformers_model
from tests.support.in_process import load, logits_of, run_staggered, tokens_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PROMPTS = [list(range(5, 25)), [9, 8, 7]]
LLAMA = SERVED["llama"]  # with tied embeddings


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM", **options})


@pytest.mark.parametrize(
    ("base", "config", "runner"),
    [
        pytest.param(LLAMA, lora(), "fused", id="lora"),
        pytest.param(LLAMA, lora(use_dora=True, use_rslora=True), "fused", id="dora"),
        pytest.param(LLAMA, lora(target_modules=["lm_head", "q_proj"]), "fused", id="on a tied head"),
        pytest.param(LLAMA, lora(target_modules=["embed_tokens"]), "fused", id="on a tied embedding"),
        pytest.param(LLAMA, lora(modules_to_save=["lm_head", "norm"]), "fused", id="whole modules"),
        pytest.param(LLAMA, lora(trainable_token_indices=[7, 8]), "fused", id="trained tokens"),
        pytest.param(LLAMA, peft.IA3Config(task_type="CAUSAL_LM"), "fused", id="ia3"),
        pytest.param(SERVED["gpt2"], lora(fan_in_fan_out=True), "fused", id="gpt2"),
        pytest.param(SERVED["gptj"], lora(), "flat", id="gptj"),
        pytest.param(FALLBACK["bloom"], lora(), "fallback", id="bloom"),
        pytest.param(FALLBACK["t5"], lora(task_type="SEQ_2_SEQ_LM"), "fallback", id="t5"),
    ],
)
def test_a_merged_adapter_equals_pefts_own(tmp_path, base, config, runner):
    path = save_tiny(tmp_path / "base", *base)
    adapter = save_adapter(tmp_path / "adapter", transformers_model(path), config)
    files = {file: file.read_bytes() for file in tmp_path.glob("*/*")}
    backend = load(path, adapter_path=str(adapter))
    assert backend.runner.name == runner
    assert files == {file: file.read_bytes() for file in tmp_path.glob("*/*")}

    events = run_staggered(Engine(backend, 4), PROMPTS, 12)
    theirs = peft.PeftModel.from_pretrained(transformers_model(path), adapter)
    for index, prompt in enumerate(PROMPTS):
        assert_greedy(theirs, prompt, tokens_of(events, index), 12)
    with pytest.raises(AssertionError):
        assert_greedy(transformers_model(path), PROMPTS[0], tokens_of(events, 0), 12)


def test_a_16_bit_base_is_merged_in_the_precision_asked_for(tmp_path):
    path = save_tiny(tmp_path / "base", *LLAMA, dtype=torch.bfloat16)
    adapter = save_adapter(tmp_path / "adapter", transformers_model(path), lora(use_dora=True))
    assert "bfloat16 weights" in load(path, adapter_path=str(adapter)).description
    with torch.inference_mode():
        expected = peft.PeftModel.from_pretrained(transformers_model(path), adapter)(torch.tensor(PROMPTS[:1])).logits[
            0
        ]
    ours = logits_of(load(path, adapter_path=str(adapter), dtype="fp32"), PROMPTS[0])
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)


def test_an_adapter_brings_its_tokenizer_and_its_added_tokens(tmp_path):
    path = save_tiny(tmp_path / "base", *SERVED["mistral"])
    tokenizer = checkpoints.transformers.AutoTokenizer.from_pretrained(path)
    tokenizer.add_tokens([f"<new{number}>" for number in range(410 - len(tokenizer))])
    model = transformers_model(path)
    model.resize_token_embeddings(410, mean_resizing=False)
    adapter = save_adapter(tmp_path / "adapter", model, lora(), save_embedding_layers=True)
    tokenizer.save_pretrained(adapter)

    backend = load(path, adapter_path=str(adapter))
    prompt = backend.tokenizer.encode("The fox" + tokenizer.decode([409]))
    assert (prompt[-1], backend.capacity.vocabulary_size) == (409, 410)
    assert_greedy(model, prompt, tokens_of(run_staggered(Engine(backend, 4), [prompt], 8), 0), 8)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (peft.PromptTuningConfig(num_virtual_tokens=4, task_type="CAUSAL_LM"), "PROMPT_TUNING .* virtual tokens"),
        (peft.PrefixTuningConfig(num_virtual_tokens=4, task_type="CAUSAL_LM"), "PREFIX_TUNING .* virtual tokens"),
        (lora(alora_invocation_tokens=[5]), "activated LoRA"),
        (lora(task_type="FEATURE_EXTRACTION"), "FEATURE_EXTRACTION, which does not generate text"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(tmp_path, config, reason):
    path = save_tiny(tmp_path / "base", *LLAMA)
    with pytest.raises(LoadError, match=reason):
        load(path, adapter_path=str(save_adapter(tmp_path / "adapter", transformers_model(path), config)))


def test_an_adapter_that_does_not_fit_is_refused(tmp_path):
    path = save_tiny(tmp_path / "base", *LLAMA)
    adapter = save_adapter(tmp_path / "adapter", transformers_model(path), lora())

    def refused(reason, base=path):
        with pytest.raises(LoadError, match=reason):
            load(base, adapter_path=str(adapter))

    refused("does not fit its base model", save_tiny(tmp_path / "other", *SERVED["gpt2"]))
    refused("size mismatch", save_tiny(tmp_path / "wider", *SERVED["llama_biases"]))
    weights = adapter / "adapter_model.safetensors"
    safetensors.torch.save_file(dict(list(safetensors.torch.load(weights.read_bytes()).items())[1:]), weights)
    refused("missing adapter keys")
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "NEW"}))
    refused("cannot be read.*NEW")
    weights.unlink()
    refused("has no adapter_model.safetensors")


def test_a_merge_that_changes_the_logits_is_refused(tmp_path, monkeypatch):
    path = save_tiny(tmp_path / "base", *LLAMA)
    adapter = save_adapter(tmp_path / "adapter", transformers_model(path), lora(target_modules=["lm_head"]))
    monkeypatch.setattr(PeftAdapter, "merge", lambda self, wrapped: wrapped.merge_and_unload())  # without untying
    with pytest.raises(LoadError, match="merging the adapter changes its logits"):
        load(path, adapter_path=str(adapter))
