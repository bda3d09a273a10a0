"""A text far past a task's limit is not tokenized whole."""

import pytest

from rollserve_engine.generation.truncation import PIECE
from rollserve_engine.schemas.request import InvalidRequest
from rollserve_engine.tasks.inputs import MAX_TEXT, clip_text

TEXT = "a" + "😀" * (MAX_TEXT - 2) + "z"


class CountingTokenizer:
    characters_read = 0

    def encode(self, text, **options):
        self.characters_read += len(text)
        return list(text.encode())


@pytest.mark.parametrize(
    ("side", "expected"), [("right", TEXT[:PIECE]), ("left", TEXT[-PIECE:])], ids=["right", "left"]
)
def test_enough_is_kept_to_truncate(side, expected):
    tokenizer = CountingTokenizer()
    assert (clip_text("inputs", TEXT, tokenizer, 512, side), tokenizer.characters_read) == (expected, PIECE)


def test_without_truncation_it_is_refused():
    tokenizer = CountingTokenizer()
    with pytest.raises(InvalidRequest, match="`inputs` has more than 512 tokens"):
        clip_text("inputs", TEXT, tokenizer, 512, None)
    assert tokenizer.characters_read == PIECE
    assert clip_text("inputs", TEXT, tokenizer, 4 * MAX_TEXT, None) == TEXT
