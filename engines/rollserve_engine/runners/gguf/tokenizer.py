"""Builds a transformers tokenizer that cuts a text as llama.cpp does with the same file."""

from typing import Any

import tokenizers
import transformers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from ...metadata.gguf.pre_tokenizers import PreTokenizer
from ...metadata.gguf.vocabulary import Vocabulary
from .tokens import Tokens, TokenType

SPACE = "\u2581"  # as SentencePiece writes it
SPECIAL_TYPES = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.UNUSED)
NEVER_STRIP = ("<unk>", "<s>", "<|endoftext|>")
ATTRIBUTES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}


def _listed_merges(vocabulary: Vocabulary, tokens: Tokens) -> list[tuple[str, str]]:
    ids, pairs = tokens.ids, (merge.partition(" ") for merge in vocabulary.merges.read())
    return [(left, right) for left, _, right in pairs if left in ids and right in ids and left + right in ids]


def _byte_level(vocabulary: Vocabulary, tokens: Tokens, pre_tokenizer: PreTokenizer) -> tokenizers.Tokenizer:
    merges = _listed_merges(vocabulary, tokens)
    tokenizer = tokenizers.Tokenizer(models.BPE(tokens.ids, merges, ignore_merges=pre_tokenizer.whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre_tokenizer.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _merges_by_score(tokens: Tokens, scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token with the best score, and of equals the leftmost."""
    if len(set(scores)) < 2:  # A file that was converted from a tokenizer.json has no real ones. The order tells.
        scores = [-id for id in range(len(tokens.texts))]
    merges = [
        (-scores[id], -cut, text[:cut], text[cut:])
        for id, text in enumerate(tokens.texts)
        if tokens.types[id] == TokenType.NORMAL
        for cut in range(1, len(text))
        if text[:cut] in tokens.ids and text[cut:] in tokens.ids
    ]
    return [(left, right) for _, _, left, right in sorted(merges)]


def _sentencepiece(vocabulary: Vocabulary, tokens: Tokens) -> tokenizers.Tokenizer:
    is_gemma4 = bool(vocabulary.merges.count)
    merges = _listed_merges(vocabulary, tokens) if is_gemma4 else _merges_by_score(tokens, vocabulary.scores.read())
    unknown = tokens.texts[vocabulary.ids["unknown"]] if "unknown" in vocabulary.ids else None
    tokenizer = tokenizers.Tokenizer(models.BPE(tokens.ids, merges, unk_token=unknown, byte_fallback=True))
    if is_gemma4:
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    encoding: list[Any] = [normalizers.Replace(" ", SPACE)]
    decoding: list[Any] = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if vocabulary.adds_space:
        encoding.append(normalizers.Prepend(SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
    return tokenizer


def _added_tokens(vocabulary: Vocabulary, tokens: Tokens) -> dict[int, AddedToken]:
    """Those that are found in a text before it is cut into words."""
    strips = vocabulary.strips_after_special_tokens
    return {
        id: AddedToken(text, special=kind in SPECIAL_TYPES, normalized=False, rstrip=strips and text not in NEVER_STRIP)
        for id, (text, kind) in enumerate(zip(tokens.texts, tokens.types, strict=True))
        if kind in SPECIAL_TYPES or kind == TokenType.USER_DEFINED
    }


def _post_processor(vocabulary: Vocabulary, tokens: Tokens) -> processors.TemplateProcessing:
    before, after = ["bos"] * vocabulary.adds_bos, ["eos"] * vocabulary.adds_eos
    ids = {role: vocabulary.ids[role] for role in (*before, *after)}
    special = [{"id": role, "ids": [id], "tokens": [tokens.texts[id]]} for role, id in ids.items()]
    return processors.TemplateProcessing(single=[*before, "$A", *after], special_tokens=special)


def build_tokenizer(vocabulary: Vocabulary, tokens: Tokens) -> Any:
    if vocabulary.pre_tokenizer:
        tokenizer = _byte_level(vocabulary, tokens, vocabulary.pre_tokenizer)
    else:
        tokenizer = _sentencepiece(vocabulary, tokens)
    added = _added_tokens(vocabulary, tokens)
    tokenizer.add_tokens(list(added.values()))
    tokenizer.post_processor = _post_processor(vocabulary, tokens)
    named = {
        ATTRIBUTES[role]: added[id]
        for role, id in vocabulary.ids.items()
        if role in ATTRIBUTES and tokens.types[id] in SPECIAL_TYPES
    }
    templates = vocabulary.chat_templates
    template = templates if templates.keys() - {"default"} else templates.get("default")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=template, clean_up_tokenization_spaces=False, **named
    )
