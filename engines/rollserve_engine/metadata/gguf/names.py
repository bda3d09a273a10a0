"""The names of GGUF files. A large model is split as `name-00001-of-00003.gguf`, and so on."""

import re

SUFFIX = ".gguf"
_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>(?!0{5})\d{5})(?P<suffix>\.gguf)", re.IGNORECASE | re.DOTALL)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(SUFFIX)


def part_names(name: str) -> list[str]:
    """All parts of the model that this file belongs to, in order. A folder in `name` is kept."""
    if not (part := _PART.fullmatch(name)):
        return [name]
    numbers = range(1, int(part["count"]) + 1)
    return [f"{part['stem']}-{number:05}-of-{part['count']}{part['suffix']}" for number in numbers]


def stem(name: str) -> str:
    """Without the suffix and the part's number, so that all parts of a model have the same."""
    if part := _PART.fullmatch(name):
        return part["stem"]
    return name[: -len(SUFFIX)] if is_gguf(name) else name
