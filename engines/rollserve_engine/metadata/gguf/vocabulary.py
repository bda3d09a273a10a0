"""What a file says of its tokenizer. The long lists stay in the file until a worker reads them."""

from dataclasses import dataclass

from .contents import Contents
from .header import FLOAT, INTEGERS, STRING, Array, UnsupportedFile, quoted
from .pre_tokenizers import PRE_TOKENIZERS, PreTokenizer

PREFIX, TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
# The values of `tokenizer.ggml.model`. Gemma 4 has SentencePiece's tokens, with merges in place of scores.
BYTE_LEVEL, SENTENCEPIECE, GEMMA4 = "gpt2", "llama", "gemma4"
ROLES = ("bos", "eos", "unknown", "padding", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}


@dataclass(frozen=True)
class Vocabulary:
    tokens: Array
    token_types: Array  # This list and the next three are empty where the file has none.
    scores: Array
    merges: Array
    suppressed: Array  # the ids of tokens that are not to be generated
    pre_tokenizer: PreTokenizer | None  # None for SentencePiece's tokens
    ids: dict[str, int]  # by those of the `ROLES` that have a token
    adds_bos: bool
    adds_eos: bool
    adds_space: bool  # before the text, and after each special token
    strips_after_special_tokens: bool
    chat_templates: dict[str, str]  # by transformers' names for them, such as `default` and `tool_use`


def _pre_tokenizer(contents: Contents, kind: str) -> PreTokenizer | None:
    if kind in ("none", "no_vocab"):
        raise UnsupportedFile(contents.file, "has no tokenizer", "convert the model again with its tokenizer")
    if kind in (SENTENCEPIECE, GEMMA4):
        return None
    if kind != BYTE_LEVEL:
        raise contents.unsupported(f"the tokenizer {quoted(kind)}")
    if (name := contents.text(f"{PREFIX}pre", "") or "default") not in PRE_TOKENIZERS:
        raise contents.unsupported(f"the pre-tokenizer {quoted(name)}")
    return PRE_TOKENIZERS[name]


def _chat_templates(contents: Contents) -> dict[str, str]:
    keys = [key for key in contents.keys if key == TEMPLATE or key.startswith(f"{TEMPLATE}.")]
    texts = {key[len(TEMPLATE) + 1 :] or "default": contents.text(key).removeprefix("\ufeff") for key in keys}
    return {name: text for name, text in texts.items() if text}


def read_vocabulary(contents: Contents, rows: int) -> Vocabulary:
    """`rows` are the embedding's."""
    kind = contents.text(f"{PREFIX}model", "none")
    pre_tokenizer = _pre_tokenizer(contents, kind)
    tokens = contents.array(f"{PREFIX}tokens", (STRING,))
    if not 0 < tokens.count <= rows:
        raise contents.damaged(f"it has {tokens.count:,} tokens, and embeddings for {rows:,}")

    def for_each_token(key: str, kinds: tuple[int, ...]) -> Array:
        array = contents.array(PREFIX + key, kinds, Array(contents.file, 0, kinds[0], 0))
        if array.count not in (0, tokens.count):
            raise contents.damaged(f"it has {tokens.count:,} tokens, and {array.count:,} items in {PREFIX}{key}")
        return array

    for key in contents.keys:
        is_normalizer = key.startswith(f"{PREFIX}normalizer.") or key == f"{PREFIX}remove_extra_whitespaces"
        if is_normalizer and contents.keys[key]:
            raise contents.unsupported(f"the key {quoted(key)}")
    defaults = SENTENCEPIECE_IDS if kind == SENTENCEPIECE else {}
    ids = {role: contents.integer(f"{PREFIX}{role}_token_id", defaults.get(role, tokens.count)) for role in ROLES}
    name = contents.text("general.name", "").lower()
    vocabulary = Vocabulary(
        tokens,
        for_each_token("token_type", INTEGERS),
        for_each_token("scores", (FLOAT, *INTEGERS)),
        Array(contents.file, 0, STRING, 0) if kind == SENTENCEPIECE else contents.array(f"{PREFIX}merges", (STRING,)),
        contents.array(f"{PREFIX}suppress_tokens", INTEGERS, Array(contents.file, 0, INTEGERS[0], 0)),
        pre_tokenizer,
        {role: id for role, id in ids.items() if id < tokens.count},
        # Gemma 4 needs it, though its early files say otherwise. llama.cpp overrules them too.
        adds_bos=kind == GEMMA4 or contents.flag(f"{PREFIX}add_bos_token", not pre_tokenizer or pre_tokenizer.adds_bos),
        adds_eos=contents.flag(f"{PREFIX}add_eos_token", False),
        adds_space=contents.flag(f"{PREFIX}add_space_prefix", True) and kind == SENTENCEPIECE,
        strips_after_special_tokens="phi-3" in name or "phi3" in name,  # No key says so; llama.cpp goes by the name.
        chat_templates=_chat_templates(contents),
    )
    for role, is_added in (("bos", vocabulary.adds_bos), ("eos", vocabulary.adds_eos)):
        if is_added and role not in vocabulary.ids:
            raise contents.damaged(f"it adds a token to every prompt, and {PREFIX}{role}_token_id names none")
    return vocabulary
