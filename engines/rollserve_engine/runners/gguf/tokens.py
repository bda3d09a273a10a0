"""A GGUF file's tokens: which are special, and which end a text."""

from dataclasses import dataclass
from enum import IntEnum

from ...metadata.files import DamagedFile
from ...metadata.gguf.header import quoted
from ...metadata.gguf.vocabulary import Vocabulary


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# A file names one or two of the tokens that end a turn. llama.cpp knows the others by their text, whatever their type.
END_TOKENS = frozenset(
    {
        *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<end_of_utterance>"),
        *("<|endoftext|>", "<|end_of_text|>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "<EOT>", "_<EOT>", "[EOT]"),
        *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
        *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<reponame>"),
        *("<|file_sep|>", "<eos>", "<turn|>", "<|tool_response>"),
    }
)
# These end a text only as control tokens. In Qwen's and Gemma's vocabularies `</s>` is a piece of HTML.
END_CONTROL_TOKENS = frozenset({"</s>", "[EOS]", "<PAD>", "[PAD]", "<REPO>"})
# In a chat format that has one of these pairs, `<|end|>` closes a message and the turn goes on.
MESSAGE_END, TURN_ENDS = "<|end|>", ({"<|return|>", "<|call|>"}, {"<|calls|>", "<|flush|>"})


@dataclass(frozen=True)
class Tokens:
    texts: list[str]
    types: list[int]
    ids: dict[str, int]
    end_ids: list[int]  # the end-of-text token first


def _end_ids(vocabulary: Vocabulary, ids: dict[str, int], types: list[int]) -> list[int]:
    texts = END_TOKENS & ids.keys()
    if any(pair <= texts for pair in TURN_ENDS):
        texts -= {MESSAGE_END}
    texts |= {text for text in END_CONTROL_TOKENS & ids.keys() if types[ids[text]] == TokenType.CONTROL}
    named = [vocabulary.ids[role] for role in END_ROLES if role in vocabulary.ids]
    return list(dict.fromkeys([*named, *sorted(ids[text] for text in texts)]))


def read_tokens(vocabulary: Vocabulary) -> Tokens:
    stored = vocabulary.tokens.read()
    stored_types = vocabulary.token_types.read() or [TokenType.NORMAL] * len(stored)
    texts = [text or f"[EMPTY_{id}]" for id, text in enumerate(stored)]
    types = [kind if text else TokenType.UNUSED for text, kind in zip(stored, stored_types, strict=True)]
    # The converter makes up tokens for the rows that pad an embedding. They stand for nothing.
    while len(types) > max(vocabulary.ids.values(), default=0) + 1 and types[-1] == TokenType.UNUSED:
        del texts[-1], types[-1]
    ids = {text: id for id, text in enumerate(texts)}
    if len(ids) < len(texts):
        twice = next(text for id, text in enumerate(texts) if ids[text] != id)
        cause = f"is damaged: its vocabulary has the token {quoted(twice)} twice"
        raise DamagedFile(vocabulary.tokens.file, cause, "download or convert it again")
    end_ids = _end_ids(vocabulary, ids, types)
    for id in (*end_ids, *(id for role, id in vocabulary.ids.items() if role == "bos")):
        types[id] = TokenType.CONTROL
    return Tokens(texts, types, ids, end_ids)
