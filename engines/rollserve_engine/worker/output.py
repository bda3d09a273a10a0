"""A worker's output is its log. The front end reads the level off the start of each line."""

import io
import logging
import sys


class EachLineMarked(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(f"{record.levelname} {line}" for line in super().format(record).splitlines())


class Warnings(io.TextIOWrapper):
    """Standard error, for a user's code."""

    _mid_line = False

    def write(self, text: str) -> int:
        for line in io.StringIO(text, newline="\n"):
            super().write(line if self._mid_line else f"WARNING {line}")
            self._mid_line = not line.endswith("\n")
        return len(text)


def start_logging() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(EachLineMarked())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("rollserve_engine").setLevel(logging.INFO)


def log_as_djl_does() -> None:
    logging.root.setLevel(logging.INFO)
    raw = io.FileIO(sys.stderr.fileno(), "w", closefd=False)
    sys.stderr = Warnings(io.BufferedWriter(raw), "utf-8", "backslashreplace", line_buffering=True)
