"""Reads the items of `input` into a chat's messages."""

from rollserve_engine.schemas.fields import show

from ..messages import DETAILS
from ..translation import Conversation, Located, entries

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
TEXT_PARTS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}


def is_reference(item: Located) -> bool:
    kind = item.find("type")[1]
    return kind == "item_reference" or (kind is None and item.find("role")[1] is None and bool(item.find("id")[1]))


def read_item(item: Located, conversation: Conversation) -> None:
    match item.one_of("type", None, "message", "reasoning", "function_call", "function_call_output"):
        case "function_call":
            item.refuse("namespace")
            conversation.turn("assistant")
            id, name = item.string("call_id", required=True), item.string("name", required=True)
            conversation.add_call(id, name, item.string("arguments"))
        case "function_call_output":
            item.refuse("namespace")
            conversation.turn("tool", item.string("call_id", required=True))
            _read_content(item, "output", conversation)
        case "reasoning":
            name = "content" if item.find("content")[1] else "summary"
            # One that is only encrypted came from another server, and tells this model nothing.
            for part in entries(f"{item.path}.{name}", item.find(name)[1]):
                conversation.turn("assistant")
                conversation.add_reasoning(part.string("text"))
        case _:
            conversation.turn(ROLES[item.one_of("role", *ROLES)])
            _read_content(item, "content", conversation)


def _read_content(item: Located, name: str, conversation: Conversation) -> None:
    content = item.find(name)[1]
    if isinstance(content, str):
        conversation.add_text(item.string(name))
        return
    if not isinstance(content, list):
        raise item.error(name, f"must be a string or a list of parts, not {show(content)}")
    for part in entries(f"{item.path}.{name}", content):
        if (kind := part.one_of("type", *TEXT_PARTS, "input_image")) in TEXT_PARTS:
            conversation.add_text(part.string(TEXT_PARTS[kind]))
        else:
            part.refuse("file_id")
            url = part.string("image_url", required=True)
            conversation.add_image(part.path, url, part.one_of("detail", None, *DETAILS))
