"""Embeddings against sentence-transformers' own, and OpenAI's form of them."""

import base64
import json
import shutil

import numpy
import pytest
import torch
from openai.types import CreateEmbeddingResponse
from sentence_transformers import SentenceTransformer

from rollserve_engine.generation.backend import LoadError
from rollserve_engine.tasks.encoder.sentence_modules import OLDER_FLAGS
from tests.support.checkpoints import GROUPED, byte_level_tokenizer
from tests.support.task_checkpoints import (
    LONG,
    TEXTS,
    Forwards,
    ask,
    assert_fails_alone,
    body,
    close_to,
    load,
    run,
    save_head,
)

INPUTS = [*TEXTS, LONG, "", "  THE Dog "]
PROMPTS = {"prompts": {"query": "the sea: ", "other": "A server "}, "default_prompt_name": "query"}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_head(tmp_path_factory.mktemp("encoder"), "")


def write(file, document):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(document))


def with_modules(encoder, path, *, flags=("mean_tokens",), after=(), pooling=None, text=None, model=None):
    """In the layout of sentence-transformers 2, which most checkpoints have."""
    shutil.copytree(encoder, path, dirs_exist_ok=True)
    modules = [
        {"idx": n, "name": str(n), "path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(["Transformer", "Pooling", *after])
    ]
    write(path / "modules.json", modules)
    modes = {f"pooling_mode_{flag}": flag in flags for flag in OLDER_FLAGS}
    write(path / "1_Pooling/config.json", {"word_embedding_dimension": 32} | modes | (pooling or {}))
    write(path / "sentence_bert_config.json", {"max_seq_length": 24} | (text or {}))
    write(path / "config_sentence_transformers.json", model or {})
    for folder in (path / module["path"] for module in modules if module["type"].endswith("Dense")):
        shape = {"in_features": 32, "out_features": 12, "bias": True}
        write(folder / "config.json", shape | {"activation_function": "torch.nn.modules.activation.Tanh"})
        weights = torch.randn(12, 33, generator=torch.Generator().manual_seed(0)) / 4
        torch.save({"linear.weight": weights[:, 1:], "linear.bias": weights[:, 0]}, folder / "pytorch_model.bin")
    return path


def theirs(path, inputs=INPUTS, **options):
    return close_to(SentenceTransformer(str(path), device="cpu").encode(inputs, **options).tolist())


@pytest.mark.parametrize(
    "layout",
    [
        {"after": ["Normalize"]},
        {"flags": OLDER_FLAGS},
        {"flags": ["cls_token"], "after": ["Normalize", "Dense"]},
        {"after": ["Dense", "Normalize"], "text": {"do_lower_case": True}},
        {"model": PROMPTS | {"truncate_dim": 9}, "after": ["Normalize"]},
        {"model": PROMPTS, "flags": OLDER_FLAGS[1:5], "pooling": {"include_prompt": False}},
    ],
)
def test_vectors_follow_the_modules(layout, encoder, tmp_path):
    path = with_modules(encoder, tmp_path / "older", **layout)
    inputs = [text for text in INPUTS if text]
    expected = theirs(path, inputs)
    assert ask(load(path), inputs) == expected

    SentenceTransformer(str(path), device="cpu").save(str(tmp_path / "newer"), create_model_card=False)
    assert ask(load(tmp_path / "newer"), inputs) == theirs(tmp_path / "newer", inputs)


@pytest.mark.parametrize(
    ("head", "model_type", "shape"),
    [
        ("ForMaskedLM", "bert", None),  # It has no pooler.
        ("ForCausalLM", "llama", GROUPED | {"max_position_embeddings": 64}),
        ("ForTextEncoding", "t5", {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}),
    ],
)
def test_a_checkpoint_without_modules_gets_sentence_transformers_defaults(head, model_type, shape, tmp_path):
    path = save_head(tmp_path, head, *(model_type, shape) if shape else ())
    assert ask(load(path, task="text-embedding"), INPUTS) == theirs(path)


def test_modules_make_an_embedding_model_of_any_architecture(tmp_path):
    base = save_head(tmp_path / "base", "ForCausalLM", "llama", GROUPED, tokenizer=byte_level_tokenizer())
    assert load(with_modules(base, tmp_path / "m")).description.startswith("text-embedding with LlamaModel")


def test_options_and_parameters_change_the_pooling(encoder, tmp_path):
    path = with_modules(encoder, tmp_path / "m", model=PROMPTS)
    assert ask(load(path), TEXTS, prompt_name="other", normalize=True) == theirs(
        path, TEXTS, prompt_name="other", normalize_embeddings=True
    )
    by_class = with_modules(encoder, tmp_path / "cls", flags=["cls_token"], after=["Normalize"])
    assert ask(load(encoder, pooling="cls", normalize="true"), TEXTS) == theirs(by_class, TEXTS)
    assert ask(load(by_class, task="feature-extraction", async_mode="true"), TEXTS) == theirs(by_class, TEXTS)


def test_modules_that_cannot_be_followed_fail_the_load(encoder, tmp_path):
    with pytest.raises(LoadError, match=r"not built in, sentence_transformers\.models\.LSTM"):
        load(with_modules(encoder, tmp_path / "a", after=["LSTM"]))
    with pytest.raises(LoadError, match="the pooling 'median' is not known"):
        load(encoder, pooling="median")
    shutil.rmtree(with_modules(encoder, tmp_path / "b") / "1_Pooling")
    with pytest.raises(LoadError, match=r"needs 1_Pooling/config\.json"):
        load(tmp_path / "b")


@pytest.fixture(scope="module")
def task(encoder, tmp_path_factory):
    return load(with_modules(encoder, tmp_path_factory.mktemp("m"), after=["Normalize"]))


def test_openais_forms_share_a_forward_and_give_the_same_vectors(task):
    vectors, ids = ask(task, TEXTS), task.tokenizer(TEXTS)["input_ids"]
    inputs = [(TEXTS, 4), (TEXTS[0], 1), (ids, 4), (ids[0], 1)]
    with Forwards(task.model) as forwards:
        replies = run(task, *({"model": "m", "input": input, "user": "u"} for input, _ in inputs))

    assert forwards == [10]
    for reply, (_, count) in zip(replies, inputs, strict=True):
        tokens = sum(map(len, ids[:count]))
        assert CreateEmbeddingResponse.model_validate(reply, strict=True).model_dump() == {
            "object": "list",
            "model": "m",
            "data": [{"object": "embedding", "index": n, "embedding": close_to(vectors[n])} for n in range(count)],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }


def test_fewer_dimensions_are_normalised_again_and_base64_is_little_endian_float32(task):
    head = numpy.array(ask(task, TEXTS[0])[0][:5])
    (reply,) = run(task, {"input": TEXTS[0], "dimensions": 5, "encoding_format": "base64"})
    vector = numpy.frombuffer(base64.b64decode(reply["data"][0]["embedding"]), "<f4")
    assert vector == pytest.approx(head / numpy.linalg.norm(head), abs=1e-6)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"model": "m"}, "`input` is required"),
        ({"input": []}, "`input` is required"),
        ({"input": ""}, "non-empty string"),
        ({"input": ["a", 1]}, "non-empty string, not 1"),
        ({"input": [1, "a"]}, "list of token ids"),
        ({"input": [True]}, "list of token ids"),
        ({"input": [[1], []]}, "no token ids at index 1"),
        ({"input": [5, 100_000]}, "token id 100000, but the model's ids run from 0 to"),
        ({"input": [-1]}, "token id -1"),
        ({"input": [5] * 25}, "25 tokens, but the model reads at most 24"),
        ({"input": LONG, "truncation": False}, "182 tokens"),
        ({"input": ["a"] * 2049}, "limit is 2048"),
        ({"input": "a", "dimensions": 33}, "from 1 to 32"),
        ({"input": "a", "encoding_format": "int8"}, "float or base64"),
        ({"input": "a", "dimension": 3}, '"dimension" is not a parameter'),
        (body("a", prompt_name="query"), 'no prompt named "query"; it has none'),
    ],
)
def test_a_bad_request_fails_alone(bad, message, task):
    assert_fails_alone(task, {"input": TEXTS}, bad, message)
