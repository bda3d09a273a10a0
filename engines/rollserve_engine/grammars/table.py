"""What the worker and its trial process both need of llguidance."""

import re

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

SPECIAL = b"\xff"  # begins a token that is no text
LONGEST_ERROR = 300
# Its messages point into a grammar that the client has never seen, and advise options that it does not have.
ERROR_WRAPPING = re.compile(
    r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\n +\d+ \| .*|<non-verbose/>| Enable '.*", re.DOTALL
)
PLAIN_WORDS = {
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


def build_table(tokens: list[bytes], end_id: int) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Tokens(tokens, end_id)))


def start_matcher(grammar: str, table: LLTokenizer) -> LLMatcher:
    return LLMatcher(table, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))


def error_of(matcher: LLMatcher) -> str:
    text = " ".join(ERROR_WRAPPING.sub("", matcher.get_error()).split())
    for theirs, ours in PLAIN_WORDS.items():
        text = text.replace(theirs, ours)
    half = LONGEST_ERROR // 2  # The cause comes first, or after a quotation.
    return text if len(text) <= LONGEST_ERROR else f"{text[:half]} ... {text[-half:]}"
