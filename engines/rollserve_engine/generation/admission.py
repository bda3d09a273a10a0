"""Tokenizes and checks a request before it may queue, so that nothing in it can fail a shared step."""

from ..protocol.messages import Parameters, Tokenize, Tokenized
from .backend import Backend


class Refused(Exception):
    pass


def admit(request: Tokenize, backend: Backend) -> Tokenized:
    parameters = request.parameters
    _check_ids("stop_token_ids", parameters.stop_token_ids, backend)
    _check_ids("logit_bias", [entry.token_id for entry in parameters.logit_bias], backend)
    answer = Tokenized(request.id, [], [])
    for index, prompt in enumerate(request.prompts):
        name = f"prompt {index}" if len(request.prompts) > 1 else "the prompt"
        ids = _encode(name, prompt, parameters, backend) if isinstance(prompt, str) else prompt
        if parameters.truncate:
            ids = ids[-parameters.truncate :]
        _check_length(name, len(ids), parameters, backend.capacity.max_length)
        _check_ids(name, ids, backend)
        answer.prompt_ids.append(ids)
        answer.prompt_texts.append(None if isinstance(prompt, str) else backend.tokenizer.decode(ids))
    return answer


def _encode(name: str, text: str, parameters: Parameters, backend: Backend) -> list[int]:
    # Tokenizing megabytes takes seconds and gigabytes, and a text this long cannot fit anyway.
    max_length, longest_token = backend.capacity.max_length, backend.tokenizer.longest_token
    if len(text) > max_length * longest_token:
        if not parameters.truncate:
            raise Refused(
                f"{name} has {len(text)} characters, which is at least {len(text) // longest_token} tokens, "
                f"but the model's context holds {max_length}; shorten it, or set `truncate`"
            )
        text = text[-max_length * longest_token :]
    return backend.tokenizer.encode(text)


def _check_length(name: str, length: int, parameters: Parameters, max_length: int) -> None:
    if length == 0:
        raise Refused(f"{name} has no tokens")
    if length >= max_length:
        raise Refused(
            f"{name} has {length} tokens, but the model's context holds {max_length}, output included; "
            "shorten it, or set `truncate`"
        )
    if parameters.must_fit and length + parameters.max_new_tokens > max_length:
        raise Refused(
            f"{name} has {length} tokens and {parameters.max_new_tokens} more were asked for, "
            f"but the model's context holds {max_length}"
        )


def _check_ids(name: str, ids: list[int], backend: Backend) -> None:
    size = backend.capacity.vocabulary_size
    if outside := [id for id in ids if not 0 <= id < size]:
        raise Refused(f"{name} holds the token id {outside[0]}, but the model's ids run from 0 to {size - 1}")
