"""Prompts for a given tokenizer: random words of an exact length, and natural text from Python's documentation."""

import re
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer

from benchmarks.checkpoint import ModelFolder
from benchmarks.workspace import BenchmarkError
from rollserve.client.workloads import BenchRequest, WordList

# Byte-level BPE marks the start of a word with "Ġ", SentencePiece with "▁".
_WHOLE_WORD = re.compile("[Ġ▁]([a-z]{3,})")
_MIN_WORDS = 1000


def load_vocabulary(tokenizer_file: Path) -> WordList:
    """The words that are one token each."""
    tokenizer = Tokenizer.from_file(str(tokenizer_file))

    def length(text: str) -> int:
        return len(tokenizer.encode(text).ids)

    added = length(" the") - 1
    matches = (_WHOLE_WORD.fullmatch(token) for token in sorted(tokenizer.get_vocab()))
    candidates = (f" {match[1]}" for match in matches if match)
    words = tuple(word for word in candidates if length(word * 2) == added + 2)
    if len(words) < _MIN_WORDS:
        raise BenchmarkError(f"{tokenizer_file} has too few one-token words to write prompts with")
    return WordList(words, added)


PASSAGES = ("execmodel", "objects", "exceptions")
QUESTIONS = (
    "Why is the sky blue, and why are sunsets red?",
    "Give me some advice for my first week in a new job.",
    "Write a short story about a lighthouse keeper.",
    "How do I make a good loaf of bread at home?",
    "Explain what inflation is to a ten-year-old.",
    "What should I see on a weekend in Rome?",
    "Why did the steam engine matter so much?",
    "Write a polite email that asks my landlord to fix the heating.",
    "What is the difference between a virus and a bacterium?",
)
PASSAGE_WORDS, EDITED_TOKENS = 130, 128
SCORED_PASSAGES, SCORED_TOKENS = ("assignment", "class", "execmodel"), 256
COMPARED_PASSAGES, COMPARED_TOKENS = ("objects", "execmodel", "import", "calls"), 512


def _requests(checkpoint: ModelFolder, prompts: list[str], new_tokens: int) -> list[BenchRequest]:
    tokenizer = Tokenizer.from_file(str(checkpoint.tokenizer_file))
    return [BenchRequest(prompt, len(tokenizer.encode(prompt).ids), new_tokens) for prompt in prompts]


def _turn(question: str, opening: str = "") -> str:
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{opening}"


def editing(checkpoint: ModelFolder) -> list[BenchRequest]:
    """The answer is begun for the model, since a small one may otherwise talk about the passage instead."""
    passages = [topics[name].split()[12 : 12 + PASSAGE_WORDS] for name in PASSAGES]
    asked = "Correct the grammar of this text, and change nothing else:\n\n"
    prompts = [_turn(asked + " ".join(words), " ".join(words[:3])) for words in passages]
    return _requests(checkpoint, prompts, EDITED_TOKENS)


def chat(checkpoint: ModelFolder, new_tokens: int) -> list[BenchRequest]:
    return _requests(checkpoint, [_turn(question) for question in QUESTIONS], new_tokens)


def passages_to_score(
    checkpoint: ModelFolder, names: Sequence[str] = SCORED_PASSAGES, tokens: int = SCORED_TOKENS
) -> list[list[int]]:
    tokenizer = Tokenizer.from_file(str(checkpoint.tokenizer_file))
    return [tokenizer.encode(topics[name]).ids[:tokens] for name in names]
