"""A made-up tokenizer of any size, whose tokens are nearly all words."""

from itertools import count, islice, product
from string import ascii_lowercase

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END = "<|endoftext|>"
SPACE = "Ġ"
_FIRST = [END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
FIRST_WORD = len(_FIRST)


def vocabulary(size: int) -> tuple[list[str], list[tuple[str, str]]]:
    """The tokens and the merges. Each word is a shorter word and one more letter."""
    words = (SPACE + "".join(letters) for length in count(1) for letters in product(ascii_lowercase, repeat=length))
    tokens = [*_FIRST, *islice(words, size - FIRST_WORD)]
    return tokens, [(word[:-1], word[-1]) for word in tokens[FIRST_WORD:]]


def build_tokenizer(tokens: list[str], merges: list[tuple[str, str]]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return tokenizer
