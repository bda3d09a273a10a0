"""Tells a model's own token ids from another tokenizer's, which would give vectors that mean nothing."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from ...schemas.request import InvalidRequest
from ..inputs import check_token_ids

SAMPLED_INPUTS, SAMPLED_IDS = 32, 512
EDGE = 4  # ids at each end of a chunk, which may have been cut inside a word or a character
ADVICE = "send text instead. LangChain's OpenAIEmbeddings sends OpenAI's ids unless check_embedding_ctx_length=False"


def check_own_ids(inputs: Mapping[str, list[int]], tokenizer: Any, vocabulary_size: int) -> None:
    """A request comes from one tokenizer, so its inputs are judged together."""
    for name, ids in inputs.items():
        try:
            check_token_ids(name, ids, vocabulary_size)
        except InvalidRequest as error:
            raise InvalidRequest(f"{error}; {ADVICE}", "input") from None
    sample = list(islice(inputs.values(), SAMPLED_INPUTS))
    foreign = [ids for ids in sample if not _looks_own(ids, tokenizer)]
    if 2 * sum(map(len, foreign)) > sum(map(len, sample)):
        raise InvalidRequest(f"`input` holds token ids that this model's tokenizer did not make; {ADVICE}", "input")


def _looks_own(ids: list[int], tokenizer: Any) -> bool:
    """A tokenizer's own ids survive being decoded and encoded again. Arbitrary ones seldom do."""
    frame = tokenizer.encode("")
    if len(frame) > 1 and (ids[0], ids[-1]) == (frame[0], frame[-1]):
        return True
    ids = ids[:SAMPLED_IDS]
    text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    again = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    inner = ids[EDGE:-EDGE] if len(ids) > 4 * EDGE else ids
    if any(again[start : start + len(inner)] == inner for start in range(len(again))):
        return True
    # The unknown token's text is not the one that it stood for, so what surrounds it may be split in another way.
    return tokenizer.unk_token_id in ids
