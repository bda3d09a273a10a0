"""Embedding models and cross-encoders on packed weights, against transformers' own forward."""

import pytest

from rollserve_engine.kernels.cpu.jit.target import host_target
from rollserve_engine.kernels.cpu.matmul.dot_products import integers_are_faster
from rollserve_engine.tasks import load_task
from rollserve_engine.tasks.packed import forward, layers
from tests.support.task_checkpoints import BERT, LONG, TEXTS, Forwards, ask, body, close_to, load, run, save_head

slow = pytest.mark.slow
DISTILBERT = {"dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 4, "max_position_embeddings": 64}
SPECIAL = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
DECODER = BERT | SPECIAL | {"num_key_value_heads": 2, "head_dim": 8}
MODERN = BERT | SPECIAL | {"local_attention": 8, "cls_token_id": 2, "sep_token_id": 3}
INPUTS = [*TEXTS, LONG, "", "The [PAD] dog"]


def packed(directory, **properties):
    return load_task({"model_id": str(directory), **properties}, packed=True)


@pytest.mark.parametrize(
    ("model_type", "shape", "embeds_flat", "scores_flat"),
    [
        ("bert", BERT, True, True),
        ("xlm-roberta", BERT | SPECIAL, True, True),
        ("mpnet", BERT | SPECIAL, False, False),
        pytest.param("distilbert", DISTILBERT, True, True, marks=slow),
        pytest.param("electra", BERT | {"embedding_size": 16}, True, True, marks=slow),
        pytest.param("deberta-v2", BERT | {"pooler_hidden_size": 32}, False, False, marks=slow),
        pytest.param("modernbert", MODERN, False, False, marks=slow),
        pytest.param("qwen3", DECODER, True, False, marks=slow),
    ],
)
def test_results_equal_those_of_transformers(tmp_path, model_type, shape, embeds_flat, scores_flat):
    embedder = save_head(tmp_path / "embedder", "", model_type, shape)
    scorer = save_head(tmp_path / "scorer", "ForSequenceClassification", model_type, shape, labels=["score"])
    pairs = [{"text": TEXTS[0], "text_pair": text} for text in INPUTS]
    for folder, inputs, flat in ((embedder, INPUTS, embeds_flat), (scorer, pairs, scores_flat)):
        task, expected = packed(folder), ask(load(folder), inputs, truncation=True)
        assert task.description.endswith("without padding" if flat else "with padding")
        assert ask(task, inputs, truncation=True) == close_to(expected, 0.02)
        assert ask(packed(folder, dtype="fp32"), inputs, truncation=True) == close_to(expected)


def test_requests_share_forwards_by_a_budget_of_tokens_and_do_not_change_one_another(tmp_path, monkeypatch):
    task = packed(save_head(tmp_path, ""))
    alone = [ask(task, text) for text in INPUTS]
    with Forwards(task.model) as forwards:
        assert run(task, *map(body, INPUTS)) == alone
    assert len(forwards) == 1

    monkeypatch.setattr(forward, "FLAT_TOKENS", 130)
    with Forwards(task.model) as forwards:
        assert ask(task, [LONG] * 5) == ask(task, LONG) * 5
    assert len(forwards) == 3 + 1


def test_a_forward_that_disagrees_steps_down(tmp_path, monkeypatch, caplog):
    expected = close_to(ask(load(save_head(tmp_path, "")), INPUTS))
    monkeypatch.setattr(forward.PackedForward, "_positions", lambda self, ids: ids * 0)
    task = packed(tmp_path, dtype="fp32")
    assert task.description.endswith("with padding")
    assert ask(task, INPUTS) == expected

    if integers_are_faster(host_target()):
        monkeypatch.setattr(forward, "ROUNDED", 0)
        assert "kernels, with padding" in packed(tmp_path).description

    monkeypatch.setattr(layers, "_gelu", lambda *arguments: arguments[-1])
    task = packed(tmp_path)
    assert task.description.endswith("float32 on cpu")
    assert "differ from those of transformers" in caplog.text
    assert ask(task, INPUTS) == expected
