"""Serves another chat API by restating its body as that of a chat completion.

That body is the one that a user's model.py knows, so no such API goes around a formatter. From there on the request is
like any other chat.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from rollserve_engine.protocol.generate import Tokenized
from rollserve_engine.schemas.chat.request import MAX_MESSAGES, MAX_TOOLS, TOOL_NAME
from rollserve_engine.schemas.fields import Fields, checked_text, show
from rollserve_engine.schemas.json_schema import read_schema
from rollserve_engine.schemas.rendering import Document, Renderer, TokenizedRenderer
from rollserve_engine.schemas.request import GenerationRequest, InvalidRequest, check_characters

from ...errors import InvalidInput
from ...http.body import Body
from ...http.bounded_json import run_parser
from ...http.responses import ModelResponse
from ...models.model import Model
from ...planning.mode import Mode
from ..inference import InferenceRequest, submit
from .parsing import parse_openai

Render = Callable[[GenerationRequest], Renderer]
Choice = TypeVar("Choice", bound=str | None)


class Located(Fields):
    """An object inside a body, whose errors give the whole path to it."""

    def __init__(self, path: str, value: object) -> None:
        super().__init__(f"`{path}`", value)
        self.path = path

    def error(self, name: str, problem: str) -> InvalidRequest:
        return InvalidRequest(f"`{self.path}.{name}` {problem}", f"{self.path}.{name}")

    def child(self, name: str) -> "Located":
        return located(self, name, f"{self.path}.{name}")

    def string(self, name: str, *, required: bool = False) -> str:
        value = self.find(name)[1]
        return "" if value in ("", None) and not required else checked_text(f"{self.path}.{name}", value)

    def one_of(self, name: str, *allowed: Choice) -> Choice:
        """None among `allowed` makes it optional."""
        if (value := self.find(name)[1]) not in allowed:
            names = " or ".join(str(one) for one in allowed if one is not None)
            raise self.error(name, f"is {show(value)}, which is not supported; it must be {names}")
        return allowed[allowed.index(value)]

    def refuse(self, *names: str) -> None:
        for name in names:
            if self.find(name)[1]:
                raise self.error(name, "is not supported")

    def unread(self) -> list[str]:
        return [f"{self.path}.{name}" for name in super().unread()]


def located(holder: Fields, name: str, path: str | None = None) -> Located:
    value = holder.find(name)[1]
    return Located(path or name, {} if value in (None, []) else value)


def entries(path: str, value: object, limit: int = MAX_MESSAGES) -> Iterator[Located]:
    """The objects in a list, which may be absent."""
    if value is not None and not (isinstance(value, list) and len(value) <= limit):
        raise InvalidRequest(f"`{path}` must be a list of at most {limit}, not {show(value)}", path)
    return (Located(f"{path}[{index}]", entry) for index, entry in enumerate(value or ()))


class Conversation:
    """Builds a chat's messages. Neighbours of one role become one message, as many templates demand."""

    def __init__(self, name: str) -> None:
        self.image_names: list[str] = []
        self._name, self._characters = name, 0
        self._messages: list[Document] = []

    def turn(self, role: str, call_id: str = "") -> None:
        """What is added from now on is of this role. Each result of a tool is a message of its own."""
        if role == "tool" or not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": []} | ({"tool_call_id": call_id} if call_id else {}))

    def _add(self, key: str, value: object, text: str) -> None:
        self._characters += len(text)
        check_characters(self._name, self._characters)
        self._messages[-1].setdefault(key, []).append(value)

    def add_text(self, text: str) -> None:
        if text:
            self._add("content", {"type": "text", "text": text}, text)

    def add_image(self, name: str, url: str, detail: str | None = None) -> None:
        if not url[:8].lower().startswith(("data:", "http://", "https://")):
            raise InvalidRequest(f"`{name}` must have a data: URL or an http(s) one", name)
        self.image_names.append(name)
        self._add("content", {"type": "image_url", "image_url": {"url": url, "detail": detail or "auto"}}, "")

    def add_reasoning(self, text: str) -> None:
        if text:
            self._add("reasoning_content", text, text)

    def add_call(self, id: str, name: str, arguments: str) -> None:
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._add("tool_calls", call, arguments)

    def messages(self) -> list[Document]:
        if not self._messages:
            raise InvalidRequest(f"`{self._name}` is required, and must not be empty", self._name)
        return list(map(_joined, self._messages))


def _joined(message: Document) -> Document:
    joined = dict(message)
    if all(part["type"] == "text" for part in message["content"]):
        joined["content"] = "\n".join(part["text"] for part in message["content"])
    if "reasoning_content" in message:
        joined["reasoning_content"] = "\n".join(message["reasoning_content"])
    return joined


def read_tools(body: Fields, read: Callable[[Located], Document]) -> list[Document]:
    """`read` gives a function's fields but for its name, or refuses a tool that is no function."""
    tools = []
    for tool in entries("tools", body.find("tools")[1], MAX_TOOLS):
        function, name = read(tool), tool.find("name")[1]
        if not (isinstance(name, str) and TOOL_NAME.fullmatch(name)):
            raise tool.error("name", f"must be 1 to 128 letters, digits or `_-.:/`, not {show(name)}")
        callers = tool.find("allowed_callers")[1]
        if callers is not None and not (isinstance(callers, list) and "direct" in callers):
            raise tool.error("allowed_callers", "must have direct: no code is run here")
        tool.refuse("defer_loading", "async")
        function = {"name": name, **function, "strict": tool.flag("strict")}
        tools.append({"type": "function", "function": {key: value for key, value in function.items() if value}})
        body.ignored += tool.unread()
    return tools


def hosted_tool(tool: Located) -> InvalidRequest:
    problem = f"is {show(tool.find('type')[1])}, which is not supported: only functions that the client describes are"
    return tool.error("type", problem)


def schema_format(given: Located) -> Document:
    """As `response_format`. It is checked here too, for errors that have its own name."""
    if (schema := given.find("schema")[1]) is None:
        raise given.error("schema", "is required")
    read_schema(f"{given.path}.schema", schema, [])
    return {"type": "json_schema", "json_schema": {"schema": schema}}


@dataclass
class Translation:
    document: Document  # a chat completion's body
    image_names: list[str]
    ignored: list[str]
    names: dict[str, str] = field(default_factory=dict)  # what the client calls some of the document's fields

    @classmethod
    def of(cls, body: Fields, conversation: Conversation, fields: Document, names: dict[str, str]) -> "Translation":
        """What is unread in `body` goes along, to be honoured, refused or named as in any chat."""
        if body.integer("n") not in (None, 1):
            raise InvalidRequest("`n` is not supported above 1", "n")
        body.refuse("logprobs")
        given = {name: value for name, value in fields.items() if value not in (None, [], {})}
        document = body.rest() | given | {"messages": conversation.messages()}
        return cls(document, conversation.image_names, body.ignored, names)

    def _rename(self, text: str) -> str:
        return next((own + text[len(name) :] for name, own in self.names.items() if text.startswith(name)), text)

    def restore_names(self, request: GenerationRequest) -> GenerationRequest:
        """For the errors that are yet to come."""
        request.ignored = [*self.ignored, *map(self._rename, request.ignored)]
        request.names.max_tokens = self._rename(request.names.max_tokens)
        if constraint := request.parameters.constraint:
            constraint.source = self._rename(constraint.source)
        if len(request.images) == len(self.image_names):  # An input formatter may have changed them.
            for image, name in zip(request.images, self.image_names, strict=True):
                image.name = name
        return request


def count_tokens(**fields: str) -> Render:
    def describe(tokenized: Tokenized) -> Document:
        return fields | {"input_tokens": len(tokenized.prompt_ids[0])}

    return partial(TokenizedRenderer, describe=describe)


async def answer(
    model: Model, inference: InferenceRequest, translation: Translation, render: Render, size: int
) -> ModelResponse:
    """`size` is about that of the translation, in bytes."""
    if (plan := (await model.spec()).plan).mode is not Mode.ROLLING:
        raise InvalidInput(
            f"model {model.title} serves {plan.task} in plain mode, at /invocations; this route needs a rolling batch"
        )

    def parse(document: object) -> Renderer:
        request = parse_openai(model, document, is_chat=True).request
        if request.outputs > 1:
            raise InvalidRequest("the model's input formatter asks for several texts, and this route has room for one")
        return render(translation.restore_names(request))

    body = Body(await run_parser(size, lambda: json.dumps(translation.document).encode()))
    await body.document()  # It names the client, and a history must keep to the limits of a body too.
    inference.properties.pop("content-length", None)
    return await submit(model, replace(inference, body=body), parse)
