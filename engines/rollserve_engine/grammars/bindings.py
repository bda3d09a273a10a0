"""The calls into llguidance that the worker and its dry-run process share. It must not import torch."""

import re

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

SPECIAL = b"\xff"  # begins a token that is no text
MAX_ERROR_LENGTH = 300
# Its messages point into a grammar that the client has never seen, and advise options that it does not have.
ERROR_WRAPPING = re.compile(
    r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\n +\d+ \| .*|<non-verbose/>| Enable '.*", re.DOTALL
)
REWORDINGS = {
    "Unimplemented keys": "these keywords are not supported",
    "oneOf constraints are not supported.": "`oneOf` needs branches that plainly exclude one another; use `anyOf`",
    "NoExtensionBias": "no token of this model can come next, so it cannot be satisfied",
    "lexer error": "it is too complex",
}


class _Tokens:
    bos_token_id = None

    def __init__(self, tokens: list[bytes], end_id: int) -> None:
        self.tokens, self.eos_token_id = tokens, end_id

    def __call__(self, text: bytes) -> list[int]:
        """llguidance tokenizes only to force tokens, which our grammars turn off."""
        return []


def build_ll_tokenizer(tokens: list[bytes], end_id: int) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Tokens(tokens, end_id)))


def start_matcher(grammar: str, ll_tokenizer: LLTokenizer) -> LLMatcher:
    return LLMatcher(ll_tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))


def error_of(matcher: LLMatcher) -> str:
    text = " ".join(ERROR_WRAPPING.sub("", matcher.get_error()).split())
    for theirs, ours in REWORDINGS.items():
        text = text.replace(theirs, ours)
    half = MAX_ERROR_LENGTH // 2  # The cause comes first, or after a quotation.
    return text if len(text) <= MAX_ERROR_LENGTH else f"{text[:half]} ... {text[-half:]}"
