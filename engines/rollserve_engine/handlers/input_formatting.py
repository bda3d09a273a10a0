"""Calls a user's input formatter with whichever of DJL's signatures it was written for."""

import inspect
import json
from collections.abc import Callable
from typing import Any

from ..generation.chat_template import RenderedChat
from ..generation.tokenizer import Tokenizer
from ..protocol.generate import ChatPrompt
from ..schemas.body import PROMPT_FIELDS
from ..schemas.request import InvalidRequest
from .djl.inputs import Input
from .djl.request_io import TextInput


def call_with_accepted(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Keyword arguments that the function does not take are left out."""
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    filled = list(parameters)[: len(args)]
    return function(*args, **{k: v for k, v in kwargs.items() if k not in filled and (takes_any or k in parameters)})


def first_annotation(function: Callable[..., Any]) -> str:
    """By its bare name in lower case; empty if there is none."""
    annotation = next(iter(inspect.signature(function).parameters.values())).annotation
    name = "" if annotation is inspect.Parameter.empty else getattr(annotation, "__name__", str(annotation))
    return name.partition("[")[0].rpartition(".")[2].lower()


class Payload(dict[str, Any]):
    """Both the decoded body and the `Input`, for a formatter that does not say which it takes."""

    def __init__(self, document: dict[str, Any], inputs: Input) -> None:
        super().__init__(document)
        self._inputs = inputs

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_inputs"), name)


def _argument(formatter: Callable[..., Any], inputs: Input) -> Any:
    wanted = first_annotation(formatter)
    if wanted == "input":
        return inputs
    if wanted in ("dict", "mapping"):
        return inputs.get_as_json()
    try:
        document = inputs.get_as_json()
    except (ValueError, RecursionError):
        return inputs
    return Payload(document, inputs) if isinstance(document, dict) else inputs


def document_of(text_input: TextInput) -> dict[str, Any]:
    parameters = {**(text_input.parameters or {}), **(text_input.server_parameters or {})}
    adapters = {"adapters": text_input.adapters} if text_input.adapters else {}
    return {"inputs": text_input.input_text, "parameters": parameters, **adapters}


def format_input(formatter: Callable[..., Any], inputs: Input, **kwargs: Any) -> tuple[dict[str, Any], TextInput]:
    """The formatter's result twice: as a request body, and as the `TextInput` that an output formatter sees."""
    result = call_with_accepted(formatter, _argument(formatter, inputs), **kwargs)
    if isinstance(result, TextInput):
        return document_of(result), result
    if not isinstance(result, dict):
        raise TypeError(f"the input formatter must return a TextInput or a dict, not {type(result).__name__}")
    _refuse_two_prompts(result, inputs)
    return result, text_input_of(result)


def render_chat(tokenizer: Tokenizer, messages: list[dict[str, Any]], **options: Any) -> str:
    """As a chat that meets no formatter is rendered: by the model's template, in the form that it reads."""

    def text_of(content: Any) -> str:
        return "".join(part["text"] for part in content) if isinstance(content, list) else content or ""

    messages = [message | {"content": text_of(message.get("content"))} for message in messages]
    chat = RenderedChat(ChatPrompt(json.dumps(options | {"messages": messages})), tokenizer)
    chat.check(())
    return chat.text


def without_second_bos(document: dict[str, Any], bos: str | None) -> dict[str, Any]:
    """For a chat that a formatter has rendered, with a template that writes the BOS."""
    text = document.get("inputs")
    text = text[0] if isinstance(text, list) and len(text) == 1 else text
    if not (bos and isinstance(text, str) and text.startswith(bos)):
        return document
    return document | {"parameters": {"add_special_tokens": False, **(document.get("parameters") or {})}}


def _refuse_two_prompts(result: dict[str, Any], inputs: Input) -> None:
    """The formatter may have checked one of the client's prompts, and the model would be given the other."""
    kept = [name for name in PROMPT_FIELDS if result.get(name) is not None]
    asked = lenient_json(inputs.get_as_bytes()) if len(kept) > 1 else None
    if isinstance(asked, dict) and len(both := [name for name in kept if asked.get(name) is not None]) > 1:
        raise InvalidRequest(f"the body has both `{both[0]}` and `{both[1]}`; send one of them", both[1])


def from_input_fn(input_fn: Callable[..., Any]) -> Callable[..., Any]:
    """SageMaker's `input_fn` as an input formatter. It gives a body, or just the inputs."""

    def formatter(inputs: Input) -> Any:
        result = input_fn(bytes(inputs.get_as_bytes()), inputs.get_property("content-type") or "application/json")
        return result if isinstance(result, dict | TextInput) else {"inputs": result}

    return formatter


def as_embeddings_request(document: dict[str, Any], inputs: Input) -> dict[str, Any]:
    """On OpenAI's route the reply keeps its shape, though the formatter has given DJL's `inputs`."""
    asked = lenient_json(inputs.get_as_bytes()) if inputs.strict and "inputs" in document else None
    if not (isinstance(asked, dict) and "input" in asked):
        return document
    kept = {name: asked[name] for name in ("model", "encoding_format", "dimensions") if name in asked}
    return kept | (document.get("parameters") or {}) | {"input": document["inputs"]}


def text_input_of(document: Any) -> TextInput:
    """Lenient, since the front end validates the body."""
    document = document if isinstance(document, dict) else {}
    parameters = document.get("parameters")
    parameters = dict(parameters) if isinstance(parameters, dict) else {}
    if document.get("stream") is not None:
        parameters["stream"] = document["stream"]
    text = document.get("inputs", document.get("prompt"))
    return TextInput(input_text=text[0] if isinstance(text, list) and len(text) == 1 else text, parameters=parameters)


def from_parse_input(parsed: Any) -> dict[str, Any]:
    """DJL's `parse_input` gave a tuple that grew with its releases. The texts always came first."""
    texts, *rest = parsed
    if errors := next((item for item in rest if isinstance(item, dict)), None):
        raise ValueError(next(iter(errors.values())))
    lists = (item for item in rest if isinstance(item, list) and item and isinstance(item[0], dict))
    each: list[Any] = next(lists, [{}])
    first, *others = each
    if any(parameters != first for parameters in others):
        raise ValueError("parse_input gave one request's texts different parameters, which is not supported")
    return {"inputs": texts, "parameters": first}


def lenient_json(data: bytes) -> Any:
    try:
        return json.loads(data, strict=False)
    except (ValueError, RecursionError):
        return None
