"""A batch's input file: JSON Lines, or the same requests as a program indents them."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from rollserve_engine.schemas.body import read_lines

from ...config.properties import ConfigError

NOT_BLANK = re.compile(r"\S")
ARRAY_OF_OBJECTS = re.compile(rb"\s*\[\s*\{")


class RequestsFile:
    """JSON Lines are read as they are needed. Any other JSON is held in memory."""

    def __init__(self, path: Path) -> None:
        """Raises ConfigError for indented JSON that does not parse, which as lines would be so many failures."""
        self.path = path
        self._start = list(islice(read_lines(path.open("rb")), 2))
        self._records = self._parse() if len(self._start) == 2 and _opens_a_document(*self._start) else None

    @property
    def is_indented(self) -> bool:
        return self._records is not None

    def lines(self, own_handler: bool) -> Iterator[bytes]:
        """One for each request. To a user's handler, an array that is on one line is one request."""
        records = self._records
        if len(self._start) == 1 and ARRAY_OF_OBJECTS.match(self._start[0]) and not own_handler:
            records = self._parse()
        if records is None:
            return read_lines(self.path.open("rb"))
        return (json.dumps(record).encode() for record in records)

    def _parse(self) -> list[Any]:
        """An array's items, or the documents that follow one another, as `jq` prints them."""
        data, documents, end = self.path.read_bytes(), [], 0
        try:
            text = data.decode(json.detect_encoding(data))
            while found := NOT_BLANK.search(text, end):
                document, end = json.JSONDecoder().raw_decode(text, found.start())
                documents.append(document)
        except (ValueError, RecursionError) as error:
            problem = f"{self.path} is not JSON Lines but one JSON document, and that is not valid: {error}"
            raise ConfigError(problem, "correct it, or put one request on each line") from None
        return documents[0] if len(documents) == 1 and isinstance(documents[0], list) else documents


def _opens_a_document(first: bytes, second: bytes) -> bool:
    """A first line that is merely broken does not: the next is not indented, and no comma leads to it."""
    start = first.strip()
    goes_on = start == b"[" or second[:1].isspace() or (start.startswith(b"[") and start.endswith(b","))
    return goes_on and start.startswith((b"[", b"{")) and start.endswith((b"[", b"{", b","))
