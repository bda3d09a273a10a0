"""llama.cpp's tokens, probabilities and greedy text, on files that its own quantizer wrote."""

import functools
import re

import pytest
import regex
import tokenizers
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from gguf import TokenType

from rollserve_engine.metadata.gguf.model import read_model
from rollserve_engine.metadata.gguf.pre_tokenizers import PRE_TOKENIZERS
from rollserve_engine.runners.open_checkpoint import open_checkpoint
from tests.support import llama_cpp
from tests.support.checkpoints import SMOLLM2, VOCABULARY, from_hub, transformers_model
from tests.support.gguf_files import (
    byte_level_keys,
    convert,
    sentencepiece_keys,
    tiny_configs,
    tiny_model,
    train_sentencepiece,
    with_tokens,
    with_vocabulary,
    write,
)
from tests.support.in_process import load, logits_of

pytestmark = pytest.mark.slow

LINES = [
    "Hello, world! It's 2024; we're told they'VE paid $1,234,567.89 (12345678 cents), and I'll say so.",
    "  two spaces,\ttabs\t\tand trailing   \n\n\n   \r\n def f(x):\n        return x**2 // 3  # camelCaseHTTPServer\n",
    "https://example.com/a/b?c=d&e=~f^g|h `code` <tag>...!!!\n/\n a_b-c",
    "naïve café déjà vu — Übergröße, İstanbul; e\u0301 combining. Привет, мир! Γειά σου κόσμε. გამარჯობა",
    "你好，世界。日本語のテキストとカタカナ123です。안녕하세요 세계 ＡＢＣ１２３",
    "مرحبا بالعالم ١٢٣ שלום עולם नमस्ते दुनिया १२३ สวัสดีชาวโลก தமிழ்",
    "🙂 👩‍👩‍👧 🇫🇷 ½ Ⅷ x² ∑ 𝐀𝐁 \u00a0no-break\u2003em\u200bzero \x01 ‘quoted’ 'tis ''s",
]
TEXT = "\n".join(LINES) + "  "
ADDED = {"<|im_start|>": TokenType.CONTROL, "<|im_end|>": TokenType.CONTROL, "<think>": TokenType.USER_DEFINED}
CHAT = "<|im_start|>user\nHi <think> there<think>\n<|im_end|> <|im_end|>\n<|im_start|>"


def ours(file):
    return open_checkpoint(str(file), False).open_tokenizer()


def assert_same_tokens(file, text):
    tokenizer = ours(file)
    expected = llama_cpp.tokenize(file, text)
    assert [tokenizer.decode([id]) for id in tokenizer.encode(text)] == [tokenizer.decode([id]) for id in expected]
    assert tokenizer.encode(text) == expected


@functools.cache
def across_words():
    """Its merges join any neighbours in `TEXT`, so that a text that is cut elsewhere gives other tokens."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    options = {"initial_alphabet": tokenizers.pre_tokenizers.ByteLevel.alphabet(), "special_tokens": ["<|endoftext|>"]}
    pieces = [TEXT[at : at + length] for length in (1, 2, 3) for at in range(len(TEXT))]
    tokenizer.train_from_iterator(pieces, tokenizers.trainers.BpeTrainer(show_progress=False, **options))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>")


# llama.cpp's regular expressions only approximate these models' own on some characters. We follow the models.
APPROXIMATED = {
    **dict.fromkeys(("tekken", "gpt-4o", "llama4"), r"\p{M}"),
    **dict.fromkeys(("deepseek-llm", "deepseek-coder"), "\u2003"),
    "deepseek-v3": "~",
}


@pytest.mark.parametrize("name", sorted(PRE_TOKENIZERS.keys() - {"pixtral"}))  # Older releases take it for Llama 3's.
def test_the_tokens_of_each_pre_tokenizer(tmp_path, name):
    keys = with_tokens(byte_level_keys(across_words(), len(across_words()), name), ADDED)
    text = regex.sub(APPROXIMATED[name], "", TEXT) if name in APPROXIMATED else TEXT
    assert_same_tokens(with_vocabulary(tmp_path / "m.gguf", keys), text + CHAT + text)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"tokenizer.ggml.add_space_prefix": False},
        {"tokenizer.ggml.add_bos_token": False},
        {"general.name": "Phi-3 Mini"},
    ],
    ids=str,
)
def test_the_tokens_of_sentencepiece(tmp_path, keys):
    vocabulary = sentencepiece_keys(train_sentencepiece(LINES[:5], 600))
    vocabulary = with_tokens(vocabulary, ADDED | {"<|endoftext|>": TokenType.CONTROL})
    file = with_vocabulary(tmp_path / "m.gguf", vocabulary | keys)
    assert_same_tokens(file, f"{TEXT}{CHAT} a</s> b<s> c<|endoftext|> d<unk>")


@pytest.mark.parametrize(
    "tokens",
    [
        "<|eot_id|> <|eom_id|> <|end_of_text|> <|im_end|> <|end|> <end_of_turn> <|im_start|> </s> <eos> <EOT>",
        "<|fim_pad|> <|repo_name|> <|file_sep|> <|fim_prefix|> <｜end▁of▁sentence｜> <end_of_utterance>",
        "<|end|> <|return|> <|call|>",
    ],
)
def test_the_tokens_that_end_a_text(tmp_path, tokens):
    keys = byte_level_keys(across_words(), len(across_words()))
    file = with_vocabulary(tmp_path / "m.gguf", with_tokens(keys, dict.fromkeys(tokens.split(), TokenType.CONTROL)))
    log = llama_cpp.run("llama-tokenize", "-m", file, "-p", "a").stderr.decode(errors="replace")
    expected = set(map(int, re.findall(r"EOG token\s+= (\d+)", log)))
    assert set(open_checkpoint(str(file), False).generation_config().eos_token_id) == expected


def assert_agrees(file, backend, prompt, kl=0.01, tie=0.3, length=12, alternatives=VOCABULARY):
    """Along llama.cpp's greedy text. The default limits allow for both sides' rounding of activations to 8 bits."""
    with llama_cpp.serve(file, 256) as server:
        steps = server.greedy(prompt, length, alternatives)
    tokens = [token for token, _ in steps]
    assert len(tokens) == length
    rows = logits_of(backend, prompt + tokens[:-1])[len(prompt) - 1 :]
    divergences = []
    for row, (token, best) in zip(rows, steps, strict=True):
        theirs, mine = torch.tensor(list(best.values())).log_softmax(0), row[list(best)].log_softmax(0)
        divergences.append((theirs.exp() * (theirs - mine)).sum())
        assert row.max() - row[token] < tie
    print(
        sum(divergences) / length,
        (rows.argmax(1) == torch.tensor(tokens)).sum(),
        (rows.amax(1) - rows[range(length), tokens]).max(),
    )
    assert sum(divergences) / length < kl


PROMPT = list(range(5, 380, 9))
# llama.cpp leaves out these two's sliding window, so there it would be no judge.
ARCHITECTURES = [name for name in tiny_configs(256) if name not in ("mistral", "phi3")]


def tiny_file(directory, name):
    """Its tokens are whole characters, for llama-server reports no step that ends inside one."""
    keys, tensors = convert(tiny_model(name, 256))
    keys["tokenizer.ggml.tokens"] = ["<|endoftext|>", "Ċ", *(f"t{id}" for id in range(2, VOCABULARY))]
    keys |= {"tokenizer.ggml.token_type": [3] + [1] * (VOCABULARY - 1), "tokenizer.ggml.merges": ["t 1"]}
    return write(directory / "m.gguf", keys, tensors)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_probabilities_of_each_architecture(tmp_path, name):
    dense = tiny_file(tmp_path, name)
    assert_agrees(dense, load(dense), PROMPT, kl=1e-5, tie=0.01)
    file = llama_cpp.quantize(dense, "Q4_K_M")
    assert_agrees(file, load(file), PROMPT)


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K_M", "Q5_K_M", "IQ4_XS", "IQ3_S"])
def test_the_probabilities_of_each_type(tmp_path, kind):
    file = llama_cpp.quantize(tiny_file(tmp_path, "llama"), kind)
    assert read_model(file).file_type == kind
    assert_agrees(file, load(file), PROMPT)


def test_smollm2_in_parts(tmp_path):
    path = from_hub(SMOLLM2)
    original = transformers.AutoTokenizer.from_pretrained(path)
    dense = write(tmp_path / "m.gguf", *convert(transformers_model(path), original, "smollm"), Type.F16)
    llama_cpp.run("llama-gguf-split", "--split-max-size", "40M", llama_cpp.quantize(dense, "Q4_K_M"), tmp_path / "part")
    file = tmp_path / "part-00001-of-00003.gguf"
    text = (TEXT + CHAT).replace("\x01", "")
    assert_same_tokens(file, text)
    backend = load(file)
    assert backend.tokenizer.encode(text) == original.encode(text)

    messages = [{"role": "user", "content": "Explain why the sky is blue."}]
    prompt = backend.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert prompt == original.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert_agrees(file, backend, backend.tokenizer.encode(prompt), length=48, alternatives=40)
