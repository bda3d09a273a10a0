"""What is asked of a server, and what is seen of its answer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LoadRequest:
    prompt: str
    prompt_tokens: int
    new_tokens: int


@dataclass(frozen=True)
class Trace:
    """One answered request. Times are seconds on any one clock; the counts are the server's own."""

    sent_at: float
    token_times: list[float]
    """When each chunk of output came. A server may put several tokens in one."""
    prompt_tokens: int | None
    """None if the server reported no usage. `new_tokens` then counts chunks."""
    new_tokens: int
