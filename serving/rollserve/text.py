"""Reads the text files that people save."""

from bs4 import UnicodeDammit


def decode_file(data: bytes) -> str:
    """Editors write UTF-8, Notepad and PowerShell add a byte order mark or write UTF-16, and Java writes Latin-1."""
    return UnicodeDammit(data, user_encodings=["utf-8", "latin-1"]).unicode_markup or ""
