"""Reads the text files that people save."""

import logging

from bs4 import UnicodeDammit

# It warns of replaced characters in an empty file. With Latin-1 among the encodings, none is ever replaced.
logging.getLogger("bs4.dammit").setLevel(logging.ERROR)


def decode_file(data: bytes) -> str:
    """Editors write UTF-8, Notepad and PowerShell add a byte order mark or write UTF-16, and Java writes Latin-1."""
    return UnicodeDammit(data, user_encodings=["utf-8", "latin-1"]).unicode_markup or ""
