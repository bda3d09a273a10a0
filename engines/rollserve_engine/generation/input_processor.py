"""Tokenizes and checks a request before it may queue, so that nothing in it can fail a shared step."""

from ..protocol.generate import ChatPrompt, FieldNames, PromptImage, Tokenize, Tokenized
from ..protocol.sampling_params import TRUNCATE_TO_FIT, SamplingParams
from ..schemas.request import InvalidRequest
from .backend import Backend, Capacity
from .bad_sequences import BadSequences
from .chat_template import RenderedChat, TemplateError
from .prompt_images import expand_markers, locate_images
from .truncation import characters_holding, encode_end, keep_end


class InvalidPrompt(Exception):
    pass


class PromptTooLong(InvalidPrompt):
    pass


def tokenize_request(request: Tokenize, backend: Backend) -> Tokenized:
    parameters, capacity = request.parameters, backend.capacity
    _check_ids("stop_token_ids", parameters.stop_token_ids, capacity)
    _check_ids("logit_bias", [entry.token_id for entry in parameters.logit_bias], capacity)
    if capacity.encodes_prompt:
        _check_encoder_decoder(parameters, request.names, capacity)
    if parameters.bad_sequences:
        _prepare_bad_sequences(parameters, backend)
    answer = Tokenized(request.id, [], [])
    for index, prompt in enumerate(request.prompts):
        name = f"prompt {index}" if len(request.prompts) > 1 else "the prompt"
        if isinstance(prompt, ChatPrompt):
            ids, answer.images = _tokenize_chat(name, prompt, request, backend)
        else:
            ids = _encode(name, prompt, request, backend, add_special_tokens=parameters.add_special_tokens is not False)
        answer.prompt_ids.append(ids)
        answer.prompt_texts.append(backend.tokenizer.decode(ids) if isinstance(prompt, list) else None)
    if request.with_pieces:
        answer.pieces = backend.tokenizer.pieces(answer.prompt_ids[0])
        if isinstance(text := request.prompts[0], str):
            special = parameters.add_special_tokens is not False
            answer.offsets = backend.tokenizer.offsets(text, add_special_tokens=special)
    return answer


def _prepare_bad_sequences(parameters: SamplingParams, backend: Backend) -> None:
    """Searches the vocabulary here, so that the step loop finds the result cached."""
    if not (backend.tokenizer.token_bytes.known or all(map(str.isascii, parameters.bad_sequences))):
        raise InvalidPrompt(
            "`bad_sequences` must be ASCII for this model: "
            "other text needs a byte-level or SentencePiece tokenizer in tokenizer.json"
        )
    BadSequences(parameters, backend.tokenizer, backend.capacity.vocabulary_size)


def _tokenize_chat(
    name: str, prompt: ChatPrompt, request: Tokenize, backend: Backend
) -> tuple[list[int], list[PromptImage]]:
    special = bool(request.parameters.add_special_tokens)  # A template writes its own.
    try:
        chat = RenderedChat(prompt, backend.tokenizer)
        text, placeholders = expand_markers(chat.text, prompt.images, backend)
        ids = _encode(name, text, request, backend, add_special_tokens=special) if text else []
        chat.check(prompt.required)  # It renders again, so a chat that is too long is refused first.
        images = locate_images(ids, prompt.images, placeholders, request, backend)
    except (TemplateError, InvalidRequest) as error:
        raise InvalidPrompt(str(error)) from error
    if not ids:
        raise InvalidPrompt(f"{name} has no tokens")
    return ids, images


def _encode(
    name: str, prompt: str | list[int], request: Tokenize, backend: Backend, *, add_special_tokens: bool
) -> list[int]:
    parameters, tokenizer, capacity = request.parameters, backend.tokenizer, backend.capacity
    # An encoder-decoder's prompt and output each have the whole length.
    room = capacity.max_length - (0 if capacity.encodes_prompt else min(parameters.max_new_tokens, 1))
    reserved = parameters.max_new_tokens if parameters.must_fit and not capacity.encodes_prompt else 0
    kept = parameters.truncate
    if kept == TRUNCATE_TO_FIT:
        kept = max(1, min(room, capacity.max_length - reserved))

    if isinstance(prompt, list):
        ids = keep_end(prompt, kept, tokenizer) if kept else prompt
    elif kept and kept <= room:
        ids = encode_end(prompt, kept, tokenizer, add_special_tokens=add_special_tokens)
    elif not request.only_tokenize and characters_holding(room, prompt, tokenizer.encode):
        raise _too_long(f"{name} has more than {room} tokens", request, capacity)
    else:
        ids = tokenizer.encode(prompt, add_special_tokens=add_special_tokens)

    if request.only_tokenize:
        _check_ids(name, ids, capacity)
        return ids
    if not (ids or request.only_tokenize):
        raise InvalidPrompt(f"{name} has no tokens")
    if len(ids) > room:
        raise _too_long(f"{name} has {len(ids)} tokens", request, capacity)
    if len(ids) + reserved > capacity.max_length:
        raise PromptTooLong(
            f"{name} has {len(ids)} tokens and {reserved} more were asked for, "
            f"but the model's context holds {capacity.max_length}; shorten it, or lower `{request.names.max_tokens}`"
        )
    _check_ids(name, ids, capacity)
    return ids


def _too_long(size: str, request: Tokenize, capacity: Capacity) -> PromptTooLong:
    length = capacity.max_length
    limit = f"encoder takes {length}" if capacity.encodes_prompt else f"context holds {length}, output included"
    verb = "lower" if request.parameters.truncate else "set"
    return PromptTooLong(f"{size}, but the model's {limit}; shorten it, or {verb} `{request.names.truncate}`")


def _check_encoder_decoder(parameters: SamplingParams, names: FieldNames, capacity: Capacity) -> None:
    if parameters.score_prompt:
        raise InvalidPrompt(
            f"an encoder-decoder does not predict its prompt, so it cannot score it; leave out `{names.score_prompt}`"
        )
    if parameters.must_fit and parameters.max_new_tokens > capacity.max_length:
        raise InvalidPrompt(
            f"{parameters.max_new_tokens} tokens were asked for, but the model's decoder holds {capacity.max_length}; "
            f"lower `{names.max_tokens}`"
        )


def _check_ids(name: str, ids: list[int], capacity: Capacity) -> None:
    size = capacity.vocabulary_size
    if outside := [id for id in ids if not 0 <= id < size]:
        raise InvalidPrompt(f"{name} holds the token id {outside[0]}, but the model's ids run from 0 to {size - 1}")
