"""Quantized checkpoints, and `option.quantize`, on the Triton kernels."""

import pytest
import torch

from rollserve_engine.runners.probe import deviation
from tests.gpu.loading import IDS, load
from tests.support.checkpoints import SERVED, save_tiny, transformers_model
from tests.support.in_process import logits_of
from tests.support.quantized_checkpoints import answers_of, copy_quantized
from tests.support.widened import dequantized_model, read_as_quantized
from tests.weights.formats.write_fixtures import PROMPT

pytestmark = pytest.mark.slow


def one_layer(path, name):
    family, shape = SERVED[name]
    return save_tiny(path, family, shape | {"num_hidden_layers": 1})


def assert_logits(backend, model, share):
    assert deviation(logits_of(backend, IDS), model(torch.tensor([IDS])).logits[0].detach()) < share


@pytest.mark.parametrize("name", ["awq", "gptq_desc_act", "gptq_experts"])
def test_a_checkpoint_gives_the_logits_of_the_tool_that_wrote_it(tmp_path, triton, name):
    backend = load(copy_quantized(name, tmp_path), dtype="fp16", prefill_tokens=32)
    assert "Triton kernels" in backend.description
    assert "4-bit weights" in backend.description
    assert deviation(logits_of(backend, PROMPT)[-2:], answers_of(name)[0]) < 0.05


@pytest.mark.parametrize(("options", "said"), [({"runner": "flat"}, "flat runner"), ({"lora": True}, "LoRA")])
def test_the_flat_runner_and_adapters_keep_the_codes(tmp_path, triton, monkeypatch, options, said):
    read_as_quantized(monkeypatch)
    backend = load(one_layer(tmp_path, "llama"), **options)
    assert all(words in backend.description for words in (said, "Triton kernels", "8-bit weights (widened)"))
    assert_logits(backend, dequantized_model(tmp_path), 1e-3)


@pytest.mark.parametrize(
    ("quantize", "said", "share"), [("int8", "8-bit weights (int8)", 0.05), ("int4", "and 6-bit weights (int4)", 0.5)]
)
def test_weights_are_rounded_at_load_and_replayed_in_graphs(tmp_path, triton, quantize, said, share):
    backend = load(one_layer(tmp_path, "llama"), cuda_graphs=True, max_batch_size=1, **{quantize: True})
    assert all(words in backend.description for words in (said, "CUDA graphs"))
    assert all(matrix.format.bits for linear in backend.runner.packed.linears for matrix in linear.parts)
    assert_logits(backend, transformers_model(tmp_path), share)


@pytest.mark.parametrize(("rows", "said"), [(1, "one token"), (64, "64 tokens"), (80, "80 tokens")])
def test_a_route_that_the_probe_alone_would_miss_steps_down(tmp_path, triton, monkeypatch, caplog, rows, said):
    from rollserve_engine.kernels.cuda.matrix import Matrix

    def multiply(self, x, out, accumulate):
        """Quicker than the interpreter, and wrong for one size."""
        weight = x.new_empty(self.outputs, self.inputs)
        self.lookup(torch.arange(self.outputs, device=x.device), 0, weight)
        out.copy_(x @ weight.T * (-1 if len(x) == rows else 1) + (out if accumulate else 0))

    read_as_quantized(monkeypatch)
    monkeypatch.setattr(Matrix, "multiply", multiply)
    backend = load(one_layer(tmp_path, "llama"), prefill_tokens=100)
    assert "Triton" not in backend.description
    assert "dequantized from widened" in backend.description
    assert f"in a step of {said}, its logits differ" in caplog.text
    assert_logits(backend, dequantized_model(tmp_path), 1e-3)
