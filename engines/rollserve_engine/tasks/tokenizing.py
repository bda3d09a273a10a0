"""Answers `/tokenize` and `/detokenize` with a task's tokenizer."""

from typing import Any

from ..schemas.fields import Fields
from ..schemas.request import InvalidRequest
from ..schemas.tokenizing import TokenizeRequest, read_ids
from .base import Task
from .inputs import check_token_ids


def answer(task: Task, route: str, document: Any) -> Any:
    body, tokenizer = Fields("the body", document), task.tokenizer
    if tokenizer is None:
        raise InvalidRequest("this model has no tokenizer", "model")
    if route == "/detokenize":
        check_token_ids("tokens", ids := read_ids(body), len(tokenizer))
        return {"prompt": tokenizer.decode(ids, clean_up_tokenization_spaces=False)}
    if body.find("messages")[1] is not None:
        raise InvalidRequest("`messages` needs a model that runs a rolling batch; send a `prompt`", "messages")
    asked = TokenizeRequest.read(body)
    encoding = tokenizer(
        asked.text, add_special_tokens=asked.add_special_tokens, return_offsets_mapping=tokenizer.is_fast, verbose=False
    )
    ids = encoding["input_ids"]
    pieces = tokenizer.convert_ids_to_tokens(ids) if asked.with_pieces else []
    return asked.reply(ids, pieces, encoding.get("offset_mapping"), task.token_limit)
