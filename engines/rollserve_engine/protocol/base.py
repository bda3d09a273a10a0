"""The base of all messages. They travel as JSON, so fields hold only numbers, strings, bytes, lists and messages."""

MESSAGE_TYPES: dict[str, type] = {}


class Message:
    def __init_subclass__(cls) -> None:
        MESSAGE_TYPES[cls.__name__] = cls
