"""What is asked of a contender, and what is seen of its answer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Request:
    prompt: str
    prompt_tokens: int
    new_tokens: int


@dataclass(frozen=True)
class Trace:
    """One answered request. Times are seconds on any one clock; the counts are the contender's own."""

    sent_at: float
    token_times: list[float]
    prompt_tokens: int
    new_tokens: int
