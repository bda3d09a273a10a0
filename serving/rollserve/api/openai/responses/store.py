"""The finished responses that later ones may continue. They are kept in memory, and each key sees only its own."""

import re
import threading
from collections import Counter, OrderedDict
from contextlib import suppress
from dataclasses import dataclass

from ....errors import ClientFault

OVERHEAD = 512  # bytes that an entry takes beside its JSON
ITEM_ID = re.compile("[a-z]+_([0-9a-f]+)([0-9a-f]{4})")

Owner = str | None  # the name of a key


class NotStored(ClientFault):
    status = 404

    def __init__(self, id: str, parameter: str | None = None) -> None:
        super().__init__(
            f"{id[:100]!r} is not stored for this key: it was made with `store` false, deleted, "
            "dropped to make room (response_store_memory_mb), or lost in a restart"
        )
        self.parameter = parameter


@dataclass(frozen=True)
class StoredResponse:
    """One turn, as JSON."""

    previous_id: str | None
    document: bytes  # without its output
    input: bytes
    output: list[bytes]

    @property
    def size(self) -> int:
        return OVERHEAD + len(self.document) + len(self.input) + sum(map(len, self.output))


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It says where the item is, so the store needs no table of items."""
    return f"{prefix}_{response_id.partition('_')[2]}{index:04x}"


class ResponseStore:
    """When it is full, the key that holds most loses what it has used least recently."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._entries: dict[Owner, OrderedDict[str, StoredResponse]] = {}
        self._sizes: Counter[Owner] = Counter()
        self._lock = threading.RLock()  # Long requests are parsed and rendered on threads.

    def get(self, owner: Owner, id: str, parameter: str | None = None) -> StoredResponse:
        with self._lock:
            if id not in (entries := self._entries.get(owner, OrderedDict())):
                raise NotStored(id, parameter)
            entries.move_to_end(id)
            return entries[id]

    def history(self, owner: Owner, id: str | None) -> list[StoredResponse]:
        """The turns up to this one, oldest first. The first is used last, since all the others need it."""
        turns = []
        while id:
            turns.append(self.get(owner, id, "previous_response_id"))
            id = turns[-1].previous_id
        return turns[::-1]

    def item(self, owner: Owner, id: str, parameter: str) -> bytes:
        if place := ITEM_ID.fullmatch(id):
            with suppress(NotStored, IndexError):
                return self.get(owner, f"resp_{place[1]}").output[int(place[2], 16)]
        raise NotStored(id, parameter)

    def put(self, owner: Owner, id: str, response: StoredResponse) -> None:
        if response.size > self.max_bytes:
            return
        with self._lock:
            self._entries.setdefault(owner, OrderedDict())[id] = response
            self._sizes[owner] += response.size
            while self._sizes.total() > self.max_bytes:
                ((largest, _),) = self._sizes.most_common(1)
                self.delete(largest, next(iter(self._entries[largest])))

    def delete(self, owner: Owner, id: str) -> None:
        with self._lock:
            self._sizes[owner] -= self.get(owner, id).size
            del self._entries[owner][id]
