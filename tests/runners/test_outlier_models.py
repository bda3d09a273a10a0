"""Models with activations of thousands of times the median, on the first token and on delimiters alone."""

import logging

import pytest
import tokenizers
import torch
import transformers

from rollserve_engine.runners.probe import LENGTH, Probe
from tests.support.checkpoints import (
    CORPUS,
    SERVED,
    VOCABULARY,
    byte_level_tokenizer,
    save_tiny,
    transformers_model,
)
from tests.support.in_process import load, logits_of

SHAPE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
CHANNEL = 37
MATMUL = "rollserve_engine.kernels.cpu.matmul"


def before_attention(layer, factor):
    layer.input_layernorm.weight[CHANNEL] *= factor
    for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj):
        projection.weight[:, CHANNEL] /= factor


def before_mlp(layer, factor):
    layer.post_attention_layernorm.weight[CHANNEL] *= factor
    for projection in (layer.mlp.gate_proj, layer.mlp.up_proj):
        projection.weight[:, CHANNEL] /= factor


def inside_mlp(layer, factor):
    layer.mlp.up_proj.weight[CHANNEL] *= factor
    layer.mlp.down_proj.weight[:, CHANNEL] /= factor


def in_values(layer, factor):
    layer.self_attn.v_proj.weight[CHANNEL] *= factor
    layer.self_attn.o_proj.weight[:, CHANNEL] /= factor


def everywhere(layer, factor):
    for place in (before_attention, before_mlp, inside_mlp, in_values):
        place(layer, factor)


def save_llama(directory, place, factor):
    """The factor is moved from some weights to others, so the model is the same for any factor."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, max_position_embeddings=256, initializer_range=0.05, **SHAPE
    )
    model, tokenizer = transformers.LlamaForCausalLM(config).requires_grad_(False), byte_level_tokenizer()
    embedding = model.model.embed_tokens.weight
    embedding[:, CHANNEL] = 0
    embedding[[ids()[0], *(tokenizer.encode(mark)[0] for mark in ".,\n")], CHANNEL] = 0.2
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight[CHANNEL] = layer.mlp.down_proj.weight[CHANNEL] = 0
        place(layer, factor)
    if place is everywhere:
        model.model.norm.weight[CHANNEL] *= factor
        model.lm_head.weight[:, CHANNEL] /= factor
    model.bfloat16().save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def ids():
    return byte_level_tokenizer().encode("\n".join(CORPUS[:3]))


def stock_logits(directory, dtype):
    with torch.inference_mode():
        return transformers_model(directory, dtype)(torch.tensor([ids()])).logits[0].float()


def error(logits, directory):
    """The mean error of the log-probabilities."""
    return (logits.log_softmax(1) - stock_logits(directory, torch.float32).log_softmax(1)).abs().mean()


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.fixture(autouse=True)
def _fixed_point_on_any_processor(monkeypatch):
    monkeypatch.setattr(f"{MATMUL}.dot_products.integers_are_faster", lambda target: True)


@pytest.fixture
def _no_float_columns(monkeypatch):
    monkeypatch.setattr(f"{MATMUL}.outliers.max_float_columns", lambda inputs: 0)
    monkeypatch.setattr("rollserve_engine.kernels.cpu.memory._scratch", {})


CASES = [
    (before_attention, 1_500, "fused"),
    (before_attention, 12_000, "fused"),
    (everywhere, 12_000, "fused"),
    (everywhere, 1_500, "flat"),
]


@pytest.mark.parametrize(("place", "factor", "runner"), CASES)
def test_16_bits_stay_in_fixed_point_and_beat_bfloat16(tmp_path, caplog, place, factor, runner):
    backend = load(save_llama(tmp_path, place, factor), runner=runner)
    assert "in fixed point" in backend.description
    assert not warnings(caplog)
    assert error(logits_of(backend, ids()), tmp_path) < error(stock_logits(tmp_path, torch.bfloat16), tmp_path) / 4


@pytest.mark.parametrize(("place", "factor", "runner"), CASES)
def test_int8_is_no_worse_than_without_the_outlier(tmp_path, caplog, place, factor, runner):
    without, with_outlier = (
        error(logits_of(load(directory, int8=True, runner=runner), ids()), directory)
        for directory in (save_llama(tmp_path / str(each), place, each) for each in (1, factor))
    )
    assert with_outlier < 1.05 * without  # Other weights round otherwise, by chance.
    assert not warnings(caplog)


@pytest.mark.usefixtures("_no_float_columns")
def test_the_probe_sees_an_error_on_delimiters_and_steps_down(tmp_path, caplog):
    backend = load(save_llama(tmp_path, before_attention, 12_000))
    assert "fused runner" in backend.description
    assert "Fixed point is disabled" in warnings(caplog)[0]
    assert error(logits_of(backend, ids()), tmp_path) < error(stock_logits(tmp_path, torch.bfloat16), tmp_path) / 4


@pytest.mark.usefixtures("_no_float_columns")
def test_int8_that_is_wrong_on_delimiters_warns(tmp_path, caplog):
    load(save_llama(tmp_path, before_attention, 1_500), int8=True)
    (warning,) = warnings(caplog)
    assert "inexact on some tokens" in warning
    assert "option.quantize" in warning


def test_values_beyond_float16_get_a_float32_cache(tmp_path):
    backend = load(save_llama(tmp_path, in_values, 100_000))
    assert "in fixed point, bfloat16 weights, float32 cache" in backend.description
    assert error(logits_of(backend, ids()), tmp_path) < error(stock_logits(tmp_path, torch.bfloat16), tmp_path) / 4


def test_outliers_do_not_turn_adapters_off(tmp_path):
    assert "LoRA" in load(save_llama(tmp_path, before_attention, 12_000), lora=True).description


def test_the_probe_reads_delimiters_and_only_ids_that_the_model_has(tmp_path):
    @torch.inference_mode()
    def prompts(tokenizer):
        return Probe(model, torch.float32, lambda progress: None, tokenizer).prompts

    model, tokenizer = transformers_model(save_tiny(tmp_path, *SERVED["llama"])), byte_level_tokenizer()
    assert {tokenizer.encode(mark)[0] for mark in ".,\n"} <= set(prompts(tokenizer)[0])

    letters = tokenizers.Tokenizer(tokenizers.models.WordLevel({"A": 0, "C": 1, "<s>": 2}))  # It has no unknown token.
    assert prompts(transformers.PreTrainedTokenizerFast(tokenizer_object=letters, bos_token="<s>"))[1][0] == 2

    model.resize_token_embeddings(20)
    assert [(len(prompt), max(prompt) < 20) for prompt in prompts(tokenizer)] == [(LENGTH, True)] * 2
