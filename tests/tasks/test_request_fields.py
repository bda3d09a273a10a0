"""A task gives the model what was sent, or refuses by name: token ids, vLLM's fields and adapters."""

import base64
import random

import numpy
import peft
import pytest
import transformers

from rollserve_engine.generation.backend import LoadError
from rollserve_engine.tasks.encoder.token_ids import _looks_own
from tests.support.checkpoints import CORPUS, GROUPED, byte_level_tokenizer, save_tiny, sentencepiece_tokenizer
from tests.support.task_checkpoints import (
    LONG,
    TEXTS,
    ask,
    assert_fails_alone,
    body,
    close_to,
    load,
    run,
    save_head,
    word_pieces,
)

LANGCHAIN = "check_embedding_ctx_length=False"
MINILM_AND_GPT2 = ("sentence-transformers/all-MiniLM-L6-v2", "openai-community/gpt2")


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_head(tmp_path_factory.mktemp("encoder"), "")


@pytest.fixture(scope="module")
def task(encoder):
    return load(encoder)


def ids_read(task, document):
    seen = []
    with task.model.get_input_embeddings().register_forward_pre_hook(lambda _, given: seen.append(given[0][0])):
        (result,) = run(task, document)
    assert not isinstance(result, Exception), result
    return seen[0].tolist()


def embedding(task, **fields):
    return run(task, {"input": TEXTS[0], **fields})[0]["data"][0]["embedding"]


def test_another_tokenizers_ids_are_refused_with_langchains_setting(tmp_path):
    task = load(save_head(tmp_path / "m", "", tokenizer=byte_level_tokenizer()))
    foreign = sentencepiece_tokenizer(tmp_path)(CORPUS[:3])["input_ids"]
    for ids in (foreign, foreign[0] * 20, [9906, 1917]):  # in range, too long, and out of range
        assert_fails_alone(task, {"input": TEXTS}, {"input": ids}, LANGCHAIN)


@pytest.mark.parametrize("special", [True, False])
def test_the_models_own_ids_are_read_as_they_are(task, special):
    for text in [*TEXTS, "a 龘 dog"]:
        ids = task.tokenizer.encode(text, add_special_tokens=special)
        assert ids_read(task, {"input": ids}) == ids


def test_chunks_of_own_ids_may_be_cut_anywhere(tmp_path):
    for tokenizer in (word_pieces(), byte_level_tokenizer(), sentencepiece_tokenizer(tmp_path)):
        ids = tokenizer.encode(" ".join(CORPUS[:3]) + " zebu " + LONG, add_special_tokens=False, verbose=False)
        assert all(_looks_own(ids[start : start + 30], tokenizer) for start in range(len(ids) - 30))


@pytest.mark.slow
def test_minilm_tells_its_ids_from_gpt2s():
    own, other = map(transformers.AutoTokenizer.from_pretrained, MINILM_AND_GPT2)
    words, choose = " ".join(CORPUS[:3]).split(), random.Random(0)
    for text in (" ".join(choose.choices(words, k=count)) for count in range(5, 200)):
        assert _looks_own(own.encode(text, add_special_tokens=False), own)
        ids = other.encode(text)
        assert max(ids) >= len(own) or not _looks_own(ids, own)


def test_truncation_keeps_the_side_that_is_asked_for_and_the_special_tokens(task):
    ids = task.tokenizer.encode(LONG, verbose=False)
    for given in (LONG, ids):
        assert ids_read(task, {"input": given, "truncate_prompt_tokens": 9}) == ids[:8] + ids[-1:]
        assert ids_read(task, {"input": given, "truncate_prompt_tokens": 9, "truncation_side": "left"}) == [
            ids[0],
            *ids[-8:],
        ]
        for fields in ({"truncate_prompt_tokens": -1}, {"truncation": True}):
            assert ids_read(task, {"input": given, **fields}) == ids[:63] + ids[-1:]


def test_add_special_tokens_is_honoured_or_refused(task, encoder, tmp_path):
    bare = task.tokenizer.encode(TEXTS[0], add_special_tokens=False)
    assert ids_read(task, {"input": TEXTS[0], "add_special_tokens": False}) == bare
    features = load(encoder, task="feature-extraction")
    assert ids_read(features, body(TEXTS[0], tokenize_kwargs={"add_special_tokens": False})) == bare
    tagger = load(save_head(tmp_path, "ForTokenClassification"))
    assert_fails_alone(tagger, body("a"), body("a", add_special_tokens=False), "`add_special_tokens` cannot be false")


def test_plain_generation_keeps_bos_unless_told_not_to(tmp_path):
    tokenizer = sentencepiece_tokenizer(tmp_path)
    tokenizer.add_bos_token = True
    task, ids = load(save_tiny(tmp_path, "llama", GROUPED, tokenizer=tokenizer)), tokenizer.encode(TEXTS[1])
    assert ids[0] == tokenizer.bos_token_id
    assert ids_read(task, body(TEXTS[1], max_new_tokens=1, truncate=4)) == [ids[0], *ids[-3:]]
    assert ids_read(task, body(TEXTS[1], max_new_tokens=1, add_special_tokens=False)) == ids[1:]


def test_vllms_fields_shape_the_vector(task):
    vector = numpy.array(embedding(task))
    assert embedding(task, request_id="r", priority=0, cache_salt="s", padding="max_length") == vector.tolist()
    assert embedding(task, use_activation=True) == close_to((vector / numpy.linalg.norm(vector)).tolist())
    packed = embedding(task, encoding_format="base64", embed_dtype="float16", endianness="big")
    assert numpy.frombuffer(base64.b64decode(packed), ">f2") == pytest.approx(vector, abs=1e-2)


def test_an_embeddings_options_may_stand_beside_its_inputs(task):
    assert run(task, {"inputs": "a", "normalize": True}) == [ask(task, "a", normalize=True)] != [ask(task, "a")]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"messages": [{"role": "user", "content": "a"}]}, "`messages` is not supported"),
        ({"input": "a", "chat_template": "{{ x }}"}, '"chat_template" is not a parameter'),
        ({"input": "a", "mm_processor_kwargs": {"a": 1}}, '"mm_processor_kwargs" is not a parameter'),
        ({"input": "a", "embed_dtype": "fp8_e4m3"}, "`embed_dtype` must be float32 or float16"),
        ({"input": "a", "encoding_format": "bytes"}, "`encoding_format` must be"),
        ({"input": "a", "truncate_prompt_tokens": 2}, "`truncate_prompt_tokens` must be a whole number of at least 3"),
        ({"input": "a", "truncation_side": "middle"}, "`truncation_side` must be one of left, right"),
        ({"inputs": "a", "prompt_name": "query"}, 'no prompt named "query"'),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(bad, message, task):
    assert_fails_alone(task, {"input": "a"}, bad, message)


def save_adapter(model, path, targets):
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    peft.get_peft_model(model, config).save_pretrained(path)
    return str(path)


def test_an_adapter_whose_weights_would_be_left_out_is_refused(encoder, tmp_path):
    # Under a head, the same layers have other names.
    adapter = save_adapter(transformers.AutoModelForMaskedLM.from_pretrained(encoder), tmp_path / "a", ["query"])
    with pytest.raises(LoadError, match=r"does not fit its base model: found unexpected .*bert\.encoder\.layer\.0"):
        load(encoder, adapter_path=adapter)
    classifier = save_head(tmp_path / "classifier", "ForSequenceClassification")
    adapter = save_adapter(transformers.AutoModel.from_pretrained(encoder), tmp_path / "b", ["query"])
    with pytest.raises(LoadError, match="does not fit its base model"):
        load(classifier, adapter_path=adapter)


def test_an_adapter_may_lack_the_pooler_which_no_embedding_reads(encoder, task, tmp_path):
    model = transformers.AutoModel.from_pretrained(encoder, add_pooling_layer=False)
    adapted = load(encoder, adapter_path=save_adapter(model, tmp_path, ["dense"]))
    expected = model(**word_pieces()(TEXTS[0], return_tensors="pt")).last_hidden_state.mean(1).tolist()
    assert ask(adapted, TEXTS[0]) == close_to(expected) != ask(task, TEXTS[0])
