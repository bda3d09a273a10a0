"""Whom a request is served for."""

import json
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Client:
    """Requests with the same `name` have one share of a model. The default is the server itself."""

    name: bytes = b""
    priority: int = 0  # lower is sooner
    prefix_group: str | None = None  # a named key's
    count: Callable[[int, int], None] = lambda prompt_tokens, generated_tokens: None
    session: str | None = None  # the id of the request's stateful session

    def salted(self, cache_salt: str) -> str:
        """The group and the request's own salt, written so that no salt can pass for another group's."""
        return json.dumps([self.prefix_group, cache_salt]) if self.prefix_group or cache_salt else ""


SERVER = Client()
