"""int8 weights under each runner."""

import pytest
import torch
import transformers

from rollserve_engine.runners.probe import deviation
from tests.support import checkpoints
from tests.support.in_process import load, logits_of


@pytest.mark.parametrize(
    ("name", "runner"),
    [
        ("qwen2", "fused"),
        ("gpt2", "fused"),
        ("gpt2", "flat"),
        ("qwen3_moe", "fused"),
        ("mixtral", "flat"),
        ("opt", "fallback"),
    ],
)
def test_logits_move_a_little(tmp_path, name, runner):
    directory, ids = checkpoints.save_tiny(tmp_path, *checkpoints.SERVED[name]), list(range(5, 45))
    backend = load(directory, int8=True, runner=runner, threads=1)
    assert "int8 weights" in backend.description
    assert (
        1e-4
        < deviation(
            logits_of(backend, ids), checkpoints.transformers_model(directory)(torch.tensor([ids])).logits[0].detach()
        )
        < 0.15
    )


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "limit"), [("int8", 1.02), ("int4", 1.3)])
def test_the_perplexity_of_smollm2_rises_little(precision, limit):
    from pydoc_data.topics import topics

    directory = checkpoints.from_hub(checkpoints.SMOLLM2)
    tokenizer, losses = transformers.AutoTokenizer.from_pretrained(directory), []
    texts = [tokenizer.encode(topics[name])[:256] for name in ("assignment", "class", "execmodel")]
    for quantized in (False, True):
        backend = load(directory, **{precision: quantized})
        each = [torch.nn.functional.cross_entropy(logits_of(backend, ids)[:-1], torch.tensor(ids[1:])) for ids in texts]
        losses.append(torch.stack(each).mean())
    assert (losses[1] - losses[0]).exp() < limit
