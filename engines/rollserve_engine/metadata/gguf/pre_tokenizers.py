"""How byte-level BPE cuts a text into words, by the name that a file gives in `tokenizer.ggml.pre`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # Each cuts the pieces that the one before it has left.
    whole_words: bool = False  # A word that is in the vocabulary is one token, whatever the merges would make of it.
    adds_bos: bool = False  # unless the file says otherwise


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _like_gpt4(number: str, letters: str = r"\p{L}") -> tuple[str]:
    return (rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _by_case(number: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_DEEPSEEK_CJK = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\u10d0-\u10ff\x{1d400}-\x{1d7ff}]]+",  # letters with a case, but Georgian and maths
    r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _DEEPSEEK_CJK,
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)

PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
        "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
        "gpt-2 phi-2 mpt olmo jais gigachat mellum trillion granite-docling": PreTokenizer((_GPT2,)),
        "starcoder smollm refact command-r codeshell exaone minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
        "llama-bpe llama3 llama-v3 falcon3 midm-2.0": PreTokenizer(_like_gpt4(_THREE_DIGITS), True, True),
        "dbrx smaug-bpe": PreTokenizer(_like_gpt4(_THREE_DIGITS)),
        "qwen2 deepseek-r1-qwen stablelm2 megrez": PreTokenizer(_like_gpt4(_DIGIT)),
        "qwen35": PreTokenizer(_like_gpt4(_DIGIT, r"\p{L}\p{M}")),
        "tekken pixtral": PreTokenizer(_by_case(_DIGIT), True, True),
        "gpt-4o llama4": PreTokenizer(_by_case(_THREE_DIGITS, f"{_CONTRACTION}?")),
        "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
        "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
        "deepseek-v3": PreTokenizer(_DEEPSEEK_V3),
    }.items()
    for name in names.split()
}
