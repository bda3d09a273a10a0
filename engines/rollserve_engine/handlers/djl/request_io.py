"""What a user's input formatter makes, and what the output formatter is shown."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Token:
    id: int
    text: str
    log_prob: float | None = None
    special_token: bool | None = None
    error_msg: str | None = None
    request_id: int | None = None

    def as_dict(self) -> dict[str, Any]:
        extras = {"special_token": self.special_token, "error_msg": self.error_msg}
        return {"id": self.id, "text": self.text, "log_prob": self.log_prob} | {k: v for k, v in extras.items() if v}

    def as_tgi_dict(self) -> dict[str, Any]:
        return {"id": self.id, "text": self.text, "logprob": self.log_prob, "special": bool(self.special_token)}


@dataclass
class OutputSequence:
    tokens: list[Token] = field(default_factory=list)
    top_tokens: list[list[Token]] = field(default_factory=list)
    cumulative_log_prob: float = 0.0
    finish_reason: str | None = None
    stop_reason: str | None = None
    gives_index: bool = True  # DJL 0.32 added it to what `get_next_token` returns
    _taken: int = 0
    _top_taken: int = 0

    def has_next_token(self) -> bool:
        return self._taken < len(self.tokens)

    def get_next_token(self) -> tuple[Any, ...]:
        """The token, its index, and whether it is the first and the last."""
        token, index = None, self._taken
        if self.has_next_token():
            token, self._taken = self.tokens[index], index + 1
        ends = (index == 0 and token is not None, bool(token and self.finish_reason and not self.has_next_token()))
        return (token, index, *ends) if self.gives_index else (token, *ends)

    def has_next_top_tokens(self) -> bool:
        return self._top_taken < len(self.top_tokens)

    def get_next_top_tokens(self) -> list[Token] | None:
        if not self.has_next_top_tokens():
            return None
        self._top_taken += 1
        return self.top_tokens[self._top_taken - 1]

    def get_last_token(self) -> Token | None:
        return self.tokens[-1] if self.tokens and self.finish_reason else None


@dataclass
class RequestInput:
    request_id: int | None = None
    client_request_id: str | None = None
    output_formatter: Any = None
    parameters: dict[str, Any] = field(default_factory=dict)
    server_parameters: dict[str, Any] = field(default_factory=dict)
    tgi_compat: bool = False


@dataclass
class TextInput(RequestInput):
    input_text: Any = None
    adapters: Any = None
    tokenizer: Any = None
    input_ids: list[int] = field(default_factory=list)  # set for the output formatter

    def prompt_tokens_length(self) -> int:
        return len(self.tokenizer.encode(self.input_text))


@dataclass
class RequestOutput:
    request_id: int
    input: Any
    finished: bool = False


@dataclass
class TextGenerationOutput(RequestOutput):
    sequences: dict[int, OutputSequence] = field(default_factory=lambda: {0: OutputSequence()})
    best_sequence_index: int = 0
    prompt_tokens_details: list[Token] = field(default_factory=list)
    other_sequences_indices: list[int] = field(default_factory=list)

    def get_tokens_as_dict(self, sequence_index: int = 0) -> list[dict[str, Any]]:
        return self._as_dicts(self.sequences[sequence_index].tokens)

    def get_prompt_tokens_as_dict(self) -> list[dict[str, Any]]:
        return self._as_dicts(self.prompt_tokens_details)

    def get_top_tokens_as_dict(self, sequence_index: int = 0) -> list[list[dict[str, Any]]]:
        return [self._as_dicts(tokens) for tokens in self.sequences[sequence_index].top_tokens]

    def _as_dicts(self, tokens: list[Token]) -> list[dict[str, Any]]:
        return [token.as_tgi_dict() if self.input.tgi_compat else token.as_dict() for token in tokens]
