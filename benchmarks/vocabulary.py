"""A tokenizer's one-token words, from which prompts of an exact length are written."""

import re
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks.errors import BenchmarkError
from rollserve.client.workloads import WordList

# Byte-level BPE marks the start of a word with "Ġ", SentencePiece with "▁".
_WHOLE_WORD = re.compile("[Ġ▁]([a-z]{3,})")
_FEWEST_WORDS = 1000


def load_vocabulary(tokenizer_file: Path) -> WordList:
    tokenizer = Tokenizer.from_file(str(tokenizer_file))

    def length(text: str) -> int:
        return len(tokenizer.encode(text).ids)

    added = length(" the") - 1
    matches = (_WHOLE_WORD.fullmatch(token) for token in sorted(tokenizer.get_vocab()))
    candidates = (f" {match[1]}" for match in matches if match)
    words = tuple(word for word in candidates if length(word * 2) == added + 2)
    if len(words) < _FEWEST_WORDS:
        raise BenchmarkError(f"{tokenizer_file} has too few one-token words to write prompts with")
    return WordList(words, added)
