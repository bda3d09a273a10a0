"""The tokenizer of a GGUF file, against the one that it was written from."""

from types import SimpleNamespace

import pytest
from gguf import TokenType

from rollserve_engine.generation.detokenizer import Detokenizer
from rollserve_engine.generation.tokenizer import Tokenizer
from rollserve_engine.grammars.lark import write_grammar
from rollserve_engine.grammars.matcher import LlguidanceMatcher, Vocabulary
from rollserve_engine.protocol.sampling_params import Constraint
from rollserve_engine.runners.open_checkpoint import open_checkpoint
from rollserve_engine.schemas.chat.formats import Thinking
from tests.support.checkpoints import CORPUS, VOCABULARY, byte_level_tokenizer
from tests.support.gguf_files import (
    byte_level_keys,
    gemma4_keys,
    sentencepiece_keys,
    train_sentencepiece,
    with_tokens,
    with_vocabulary,
)

TEXTS = [*CORPUS, " the  dog\n\n\tsleeps  ", "unseen: ζ 🙂 한국어"]
CONTROL, USER_DEFINED, NORMAL = TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.NORMAL


@pytest.fixture(scope="module")
def sentencepiece():
    return train_sentencepiece(CORPUS)


@pytest.fixture(params=["byte-level", "sentencepiece", "gemma4"])
def keys(request, sentencepiece):
    if request.param == "gemma4":
        return gemma4_keys(CORPUS)
    if request.param == "sentencepiece":
        return sentencepiece_keys(sentencepiece)
    return byte_level_keys(byte_level_tokenizer(), len(byte_level_tokenizer()))


@pytest.fixture
def checkpoint(tmp_path):
    return lambda keys: open_checkpoint(str(with_vocabulary(tmp_path / "m.gguf", keys)), False)


def test_byte_level_tokens_and_the_rows_that_pad_them(checkpoint):
    original = byte_level_tokenizer()
    tokenizer = checkpoint(byte_level_keys(original, VOCABULARY)).open_tokenizer()
    assert tokenizer.get_vocab() == original.get_vocab()
    assert [tokenizer.encode(text) for text in TEXTS] == [original.encode(text) for text in TEXTS]
    assert tokenizer.decode([VOCABULARY - 1]) == ""


@pytest.mark.parametrize("has_scores", [True, False])
def test_sentencepiece_tokens(checkpoint, sentencepiece, has_scores):
    keys = sentencepiece_keys(sentencepiece) | ({} if has_scores else {"tokenizer.ggml.scores": [-1e3] * VOCABULARY})
    tokenizer = checkpoint(keys).open_tokenizer()
    assert [tokenizer.encode(text) for text in TEXTS] == sentencepiece.encode(TEXTS, add_bos=True)


@pytest.mark.parametrize(("bos", "eos"), [(False, False), (True, False), (True, True)])
def test_the_tokens_around_a_prompt(checkpoint, keys, bos, eos):
    added = {"tokenizer.ggml.add_bos_token": bos, "tokenizer.ggml.add_eos_token": eos}
    original = checkpoint(keys | added).open_tokenizer()
    plain = original.encode("the dog", add_special_tokens=False)
    bos |= keys["tokenizer.ggml.model"] == "gemma4"  # whatever its file says
    assert (
        Tokenizer(original).encode("the dog") == [original.bos_token_id] * bos + plain + [original.eos_token_id] * eos
    )


def test_text_streams_back_without_its_control_tokens(checkpoint, keys):
    tokenizer = Tokenizer(checkpoint(with_tokens(keys, {"<|x|>": CONTROL, "<think>": USER_DEFINED})).open_tokenizer())
    for text in TEXTS:
        detokenizer = Detokenizer(tokenizer, [], skip_special_tokens=True)
        ids = tokenizer.encode(f"{text}<|x|><think>")
        assert ids[-2:] == [tokenizer.added_ids["<|x|>"], tokenizer.added_ids["<think>"]]
        assert "".join(map(detokenizer.push, ids)) + detokenizer.flush() == f"{text}<think>"


def test_a_grammar_reads_the_bytes_of_its_tokens(checkpoint, keys):
    opened = checkpoint(keys | {"tokenizer.ggml.add_space_prefix": False})
    tokenizer = Tokenizer(opened.open_tokenizer())
    capacity = SimpleNamespace(vocabulary_size=opened.config.vocab_size, encodes_prompt=False)
    ends = frozenset(opened.generation_config().eos_token_id)
    vocabulary = Vocabulary(SimpleNamespace(tokenizer=tokenizer, capacity=capacity, eos_token_ids=ends))
    grammar = write_grammar(Constraint("choice", choices=["the dog 🙂"]), None, Thinking.CLOSED, vocabulary)
    matcher = LlguidanceMatcher.compile(grammar, vocabulary, "choice")
    assert matcher.copy("").advance(tokenizer.encode("the dog 🙂", add_special_tokens=False)).may_end
    assert matcher.copy("").advance(tokenizer.encode("the fox", add_special_tokens=False)).error


def test_a_turn_ends_at_tokens_that_no_key_names(checkpoint):
    keys = byte_level_keys(byte_level_tokenizer(), len(byte_level_tokenizer()))
    tokens = {"<|eot_id|>": NORMAL, "<|mine|>": CONTROL, "<|other|>": CONTROL, "</s>": NORMAL}
    opened = checkpoint(with_tokens(keys, tokens) | {"tokenizer.ggml.eom_token_id": len(byte_level_tokenizer()) + 1})
    ends = opened.open_tokenizer().convert_ids_to_tokens(opened.generation_config().eos_token_id)
    assert ends == ["<|endoftext|>", "<|mine|>", "<|eot_id|>"]


def test_the_tokens_that_a_file_suppresses(checkpoint, keys):
    assert checkpoint(keys | {"tokenizer.ggml.suppress_tokens": [7, 9]}).generation_config().suppress_tokens == [7, 9]


def test_a_template_for_tools(checkpoint, keys):
    templates = {"tokenizer.chat_template": "plain {{ eos_token }}", "tokenizer.chat_template.tool_use": "with tools"}
    original = checkpoint(keys | templates).open_tokenizer()
    tokenizer, messages = Tokenizer(original), [{"role": "user", "content": "a"}]
    assert tokenizer.apply_chat_template(messages) == f"plain {original.eos_token}"
    assert tokenizer.apply_chat_template(messages, tools=[{"type": "function"}]) == "with tools"
