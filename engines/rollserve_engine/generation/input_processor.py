"""Tokenizes and checks a request before it may queue, so that nothing in it can fail a shared step."""

import json
from contextlib import suppress

from ..protocol.generate import ChatPrompt, Tokenize, Tokenized
from ..protocol.sampling_params import SamplingParams
from .backend import Backend, Capacity
from .tokenizer import Tokenizer

TRUNCATION_MARGIN = 64  # tokens, since cutting a text alters the tokens next to the cut


class InvalidPrompt(Exception):
    pass


def tokenize_request(request: Tokenize, backend: Backend) -> Tokenized:
    parameters, tokenizer, capacity = request.parameters, backend.tokenizer, backend.capacity
    _check_ids("stop_token_ids", parameters.stop_token_ids, capacity)
    _check_ids("logit_bias", [entry.token_id for entry in parameters.logit_bias], capacity)
    check_length = _check_encoder_decoder_length if capacity.encodes_prompt else _check_length
    answer = Tokenized(request.id, [], [])
    for index, prompt in enumerate(request.prompts):
        name = f"prompt {index}" if len(request.prompts) > 1 else "the prompt"
        if isinstance(prompt, ChatPrompt):  # A template writes its own special tokens.
            ids = _encode(name, _render_chat(prompt, tokenizer), parameters, backend, add_special_tokens=False)
        elif isinstance(prompt, str):
            ids = _encode(name, prompt, parameters, backend, add_special_tokens=True)
        else:
            ids = prompt
        if parameters.truncate:
            ids = ids[-parameters.truncate :]
        if not ids:
            raise InvalidPrompt(f"{name} has no tokens")
        check_length(name, len(ids), parameters, capacity.max_length)
        _check_ids(name, ids, capacity)
        answer.prompt_ids.append(ids)
        answer.prompt_texts.append(tokenizer.decode(ids) if isinstance(prompt, list) else None)
    return answer


def _render_chat(chat: ChatPrompt, tokenizer: Tokenizer) -> str:
    if not tokenizer.has_chat_template:
        raise InvalidPrompt(
            "this model has no chat template: give it one with option.chat_template, or send plain text"
        )
    arguments = json.loads(chat.document)
    try:
        text = tokenizer.apply_chat_template(**arguments)
    except Exception as error:  # Templates raise to say what is wrong with a conversation.
        raise InvalidPrompt(f"the chat template cannot render these messages: {error}") from error
    text_without_tools = None
    if arguments.pop("tools", None):
        with suppress(Exception):  # A template that fails without them does not ignore them.
            text_without_tools = tokenizer.apply_chat_template(**arguments)
    if text == text_without_tools:
        raise InvalidPrompt(
            "this model's chat template ignores `tools`, so the model would not hear of them: "
            "give it one that describes them with option.chat_template, or use `response_format`"
        )
    return text


def _encode(name: str, text: str, parameters: SamplingParams, backend: Backend, add_special_tokens: bool) -> list[int]:
    # Tokenizing megabytes takes seconds and gigabytes, and a text this long cannot fit anyway.
    max_length, longest_token = backend.capacity.max_length, backend.tokenizer.longest_token
    if len(text) > max_length * longest_token and not parameters.truncate:
        raise InvalidPrompt(
            f"{name} has {len(text)} characters, which is at least {len(text) // longest_token} tokens, "
            f"but the model's context holds {max_length}; shorten it, or set `truncate`"
        )
    if parameters.truncate:
        text = text[-(min(parameters.truncate, max_length) + TRUNCATION_MARGIN) * longest_token :]
    return backend.tokenizer.encode(text, add_special_tokens=add_special_tokens)


def _check_length(name: str, length: int, parameters: SamplingParams, max_length: int) -> None:
    if length + min(parameters.max_new_tokens, 1) > max_length:
        raise InvalidPrompt(
            f"{name} has {length} tokens, but the model's context holds {max_length}, output included; "
            "shorten it, or set `truncate`"
        )
    if parameters.must_fit and length + parameters.max_new_tokens > max_length:
        raise InvalidPrompt(
            f"{name} has {length} tokens and {parameters.max_new_tokens} more were asked for, "
            f"but the model's context holds {max_length}"
        )


def _check_encoder_decoder_length(name: str, length: int, parameters: SamplingParams, max_length: int) -> None:
    """An encoder-decoder's prompt and output each have the whole length."""
    if parameters.score_prompt:
        raise InvalidPrompt(
            "an encoder-decoder does not predict its prompt, so it cannot score it; "
            "leave out `decoder_input_details`, or `echo` with `logprobs`"
        )
    if length > max_length:
        raise InvalidPrompt(
            f"{name} has {length} tokens, but the model's encoder takes {max_length}; shorten it, or set `truncate`"
        )
    if parameters.must_fit and parameters.max_new_tokens > max_length:
        raise InvalidPrompt(
            f"{parameters.max_new_tokens} tokens were asked for, but the model's decoder holds {max_length}"
        )


def _check_ids(name: str, ids: list[int], capacity: Capacity) -> None:
    size = capacity.vocabulary_size
    if outside := [id for id in ids if not 0 <= id < size]:
        raise InvalidPrompt(f"{name} holds the token id {outside[0]}, but the model's ids run from 0 to {size - 1}")
