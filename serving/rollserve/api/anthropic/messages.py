"""Reads `system` and `messages` into a chat's messages."""

import json

from rollserve_engine.schemas.fields import Fields, checked_text, show
from rollserve_engine.schemas.request import InvalidRequest

from ..openai.translation import Conversation, Located, entries

CONTENT = ("text", "image", "document", "search_result")
BLOCKS = {
    "system": ("text",),
    "user": (*CONTENT, "tool_result"),
    "assistant": (*CONTENT, "thinking", "redacted_thinking", "tool_use"),
}


def read_messages(body: Fields) -> Conversation:
    conversation = Conversation("messages")
    if system := body.find("system")[1]:
        _read_turn("system", "system", system, conversation)
    if not (given := body.find("messages")[1]):
        raise InvalidRequest('`messages` is required, such as [{"role": "user", "content": "Hello"}]', "messages")
    for message in entries("messages", given):
        role = message.one_of("role", *BLOCKS)
        _read_turn(role, f"{message.path}.content", message.find("content")[1], conversation)
    return conversation


def _blocks(path: str, content: object) -> list[Located]:
    if isinstance(content, str):
        return [Located(path, {"type": "text", "text": content and checked_text(path, content)})]
    if not isinstance(content, list):
        raise InvalidRequest(f"`{path}` must be a string or a list of blocks, not {show(content)}", path)
    return list(entries(path, content))


def _read_turn(role: str, path: str, content: object, conversation: Conversation) -> None:
    for block in _blocks(path, content):
        kind = block.one_of("type", *BLOCKS[role])
        block.refuse("toolset_name")
        if kind == "tool_result":
            _read_result(block, conversation)
        elif kind != "redacted_thinking":  # That came from another server, and tells this model nothing.
            conversation.turn(role)
            _read_block(block, conversation)


def _read_result(block: Located, conversation: Conversation) -> None:
    conversation.turn("tool", block.string("tool_use_id", required=True))
    if block.one_of("status", None, "completed", "failed") == "failed" or block.flag("is_error"):
        conversation.add_text("Error:")
    _read_inner(block, conversation)


def _read_inner(holder: Located, conversation: Conversation) -> None:
    for block in _blocks(f"{holder.path}.content", holder.find("content")[1] or ""):
        block.one_of("type", *CONTENT)
        _read_block(block, conversation)


def _read_block(block: Located, conversation: Conversation) -> None:
    match block.find("type")[1]:
        case "text":
            conversation.add_text(block.string("text"))
        case "thinking":
            conversation.add_reasoning(block.string("thinking"))
        case "tool_use":
            id, name = block.string("id", required=True), block.string("name", required=True)
            conversation.add_call(id, name, json.dumps(block.find("input")[1] or {}, ensure_ascii=False))
        case "image":
            _read_image(block, conversation)
        case "document":
            _read_document(block, conversation)
        case "search_result":
            block.child("citations").refuse("enabled")
            conversation.add_text(block.string("title"))
            conversation.add_text(block.string("source"))
            _read_inner(block, conversation)


def _read_image(block: Located, conversation: Conversation) -> None:
    block.child("transformations").one_of("oversized_image", None, "downsize")
    source = block.child("source")
    if source.one_of("type", "base64", "url") == "url":
        conversation.add_image(block.path, source.string("url", required=True))
    elif isinstance(data := source.find("data")[1], str):  # Its own bytes say what kind of file it is.
        conversation.add_image(block.path, f"data:application/octet-stream;base64,{data}")
    else:
        raise source.error("data", f"must be a string of base64, not {show(data)}")


def _read_document(block: Located, conversation: Conversation) -> None:
    block.child("citations").refuse("enabled")
    conversation.add_text(block.string("title"))
    conversation.add_text(block.string("context"))
    source = block.child("source")
    if source.one_of("type", "text", "content") == "text":
        conversation.add_text(source.string("data"))
    else:
        _read_inner(source, conversation)
