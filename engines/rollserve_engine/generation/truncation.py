"""Finds out that a prompt is too long, or keeps its end, without tokenizing all of it.

Tokenizing megabytes takes a minute and gigabytes.
"""

from collections.abc import Callable

from .tokenizer import Tokenizer

PIECE = 8192  # characters that are tokenized at a time
CUT_MARGIN = 64  # tokens, since cutting a text alters the tokens next to the cut


def characters_holding(
    tokens: int, text: str, encode: Callable[..., list[int]], *, from_end: bool = False
) -> int | None:
    """A number of characters at the text's start that hold more than `tokens` tokens. None if it may all fit."""
    if len(text) <= tokens:
        return None
    count = 0
    for size in range(PIECE, len(text), PIECE):
        start = len(text) - size if from_end else size - PIECE
        count += max(0, len(encode(text[start : start + PIECE], add_special_tokens=False)) - CUT_MARGIN)
        if count > tokens:
            return size
    return None


def keep_end(ids: list[int], count: int, tokenizer: Tokenizer) -> list[int]:
    """The last tokens, `count` in all, after the BOS if there is one: without it many models write nonsense."""
    if len(ids) <= count:
        return ids
    start = tokenizer.start_ids
    kept = start if ids[: len(start)] == start and len(start) < count else []
    return kept + ids[len(kept) - count :]


def encode_end(text: str, count: int, tokenizer: Tokenizer, *, add_special_tokens: bool) -> list[int]:
    """`keep_end` of the text's tokens."""
    size = characters_holding(count, text, tokenizer.encode, from_end=True)
    if size and size + PIECE < len(text):
        text = text[:PIECE] + text[-size:]  # A chat's BOS is in its text.
    return keep_end(tokenizer.encode(text, add_special_tokens=add_special_tokens), count, tokenizer)
