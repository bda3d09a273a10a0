"""llama.cpp's tokens, probabilities and greedy text, on files that its own quantizer wrote."""

import functools
import json
import os
import re
import signal

import pytest
import regex
import tokenizers
import torch
import transformers
from click.testing import CliRunner
from gguf import GGMLQuantizationType as Type
from gguf import TokenType

from rollserve.cli import rollserve
from rollserve_engine.metadata.gguf.model import read_model
from rollserve_engine.metadata.gguf.pre_tokenizers import PRE_TOKENIZERS
from rollserve_engine.runners.open_checkpoint import open_checkpoint
from tests.support import llama_cpp
from tests.support.checkpoints import SMOLLM2, VOCABULARY, from_hub, transformers_model
from tests.support.gguf_files import (
    byte_level_keys,
    convert,
    gemma4_keys,
    sentencepiece_keys,
    tiny_configs,
    tiny_model,
    train_sentencepiece,
    with_tokens,
    with_vocabulary,
    write,
)
from tests.support.in_process import load, logits_of
from tests.support.server import json_lines, text_of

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


def test_the_tokens_of_gemma4(tmp_path):
    vocabulary = with_tokens(gemma4_keys(LINES[:5], 600), ADDED) | {"tokenizer.ggml.add_bos_token": False}
    assert_same_tokens(with_vocabulary(tmp_path / "m.gguf", vocabulary), f" {TEXT}{CHAT} a<s> b\n\n\n c")


def test_runs_of_spaces_that_share_one_score(tmp_path):
    """As in the vocabularies of Llama 2 and Mistral."""
    vocabulary = sentencepiece_keys(train_sentencepiece(LINES[:1], 330))
    vocabulary = with_tokens(vocabulary, {"▁" * length: TokenType.NORMAL for length in range(2, 17)})
    text = "".join(f"{' ' * length}{word}" for length in range(1, 40) for word in ("world", "\n"))
    assert_same_tokens(with_vocabulary(tmp_path / "m.gguf", vocabulary), text)


@pytest.mark.parametrize(
    "tokens",
    [
        "<|eot_id|> <|eom_id|> <|end_of_text|> <|im_end|> <|end|> <end_of_turn> <|im_start|> </s> <eos> <EOT>",
        "<|fim_pad|> <|repo_name|> <|file_sep|> <|fim_prefix|> <｜end▁of▁sentence｜> <end_of_utterance>",
        "<|end|> <|return|> <|call|>",
        "<eos> <|turn> <turn|> <|tool_response> <tool_response|>",
    ],
)
def test_the_tokens_that_end_a_text(tmp_path, tokens):
    keys = byte_level_keys(across_words(), len(across_words()))
    file = with_vocabulary(tmp_path / "m.gguf", with_tokens(keys, dict.fromkeys(tokens.split(), TokenType.CONTROL)))
    log = llama_cpp.run("llama-tokenize", "-m", file, "-p", "a").stderr.decode(errors="replace")
    expected = set(map(int, re.findall(r"EOG token\s+= (\d+)", log)))
    assert set(open_checkpoint(str(file), False).generation_config().eos_token_id) == expected


def assert_agrees(file, backend, prompt, kl=0.02, tie=0.5, length=12, alternatives=VOCABULARY):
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


def test_the_probabilities_of_gpt_oss_in_mxfp4(tmp_path):
    file = llama_cpp.quantize(tiny_file(tmp_path, "gpt_oss"), "MXFP4_MOE")
    backend = load(file)
    assert "4 and 8-bit weights (GGUF MXFP4_MOE)" in backend.description
    assert_agrees(file, backend, PROMPT)


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K_M", "Q5_K_M", "IQ4_XS", "IQ3_S"])
def test_the_probabilities_of_each_type(tmp_path, kind):
    file = llama_cpp.quantize(tiny_file(tmp_path, "llama"), kind)
    assert read_model(file).file_type == kind
    assert_agrees(file, load(file), PROMPT)


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    """The first of its three parts, in Q4_K_M."""
    path, directory = from_hub(SMOLLM2), tmp_path_factory.mktemp("smollm2")
    contents = convert(transformers_model(path), transformers.AutoTokenizer.from_pretrained(path), "smollm")
    whole = llama_cpp.quantize(write(directory / "m.gguf", *contents, Type.F16), "Q4_K_M")
    llama_cpp.run("llama-gguf-split", "--split-max-size", "40M", whole, directory / "smollm2")
    return directory / "smollm2-00001-of-00003.gguf"


def test_smollm2s_tokens_and_probabilities(smollm2):
    path, text = from_hub(SMOLLM2), TEXT + CHAT
    assert_same_tokens(smollm2, text)
    backend = load(smollm2)
    assert backend.tokenizer.encode(text) == tokenizers.Tokenizer.from_file(f"{path}/tokenizer.json").encode(text).ids

    chat = {
        "conversation": [{"role": "user", "content": "Explain why the sky is blue."}],
        "add_generation_prompt": True,
    }
    prompt = backend.tokenizer.original.apply_chat_template(**chat, tokenize=False)
    assert prompt == transformers.AutoTokenizer.from_pretrained(path).apply_chat_template(**chat, tokenize=False)
    assert_agrees(smollm2, backend, backend.tokenizer.encode(prompt), length=48, alternatives=40)


def test_smollm2_served(start, smollm2):
    server, question = start("-m", f"m={smollm2}").ready(), "What is the capital of France?"
    assert "(GGUF Q4_K_M)" in server.log

    def chat(**fields):
        document = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": 200}
        return server.post(document | fields, "/v1/chat/completions").raise_for_status()

    (choice,) = chat().json()["choices"]
    assert "Paris" in choice["message"]["content"]
    assert choice["finish_reason"] == "stop"
    chunks = json_lines(chat(stream=True).text.replace("data: [DONE]", ""))
    streamed = "".join(part["delta"].get("content") or "" for chunk in chunks for part in chunk["choices"])
    assert streamed == choice["message"]["content"]
    arguments = ["chat", server.url, "--temperature", "0", "--max-tokens", "200"]
    assert streamed in CliRunner().invoke(rollserve, arguments, question, catch_exceptions=False).output

    schema = {"properties": {"city": {"enum": ["Paris", "Рим"]}}, "required": ["city"], "additionalProperties": False}
    reply = chat(
        response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "object"} | schema}}
    )
    assert json.loads(reply.json()["choices"][0]["message"]["content"]) == {"city": "Paris"}

    (worker,) = server.workers()
    parameters = {"temperature": 0.8, "seed": 3, "ignore_eos": True}
    stream = server.stream("Once upon a time", 120, **parameters).read(5)
    os.kill(worker["pid"], signal.SIGKILL)
    resumed = text_of(stream.read().records)
    assert server.metric("resumptions_total") == 1
    assert resumed == server.generate("Once upon a time", 120, **parameters)
