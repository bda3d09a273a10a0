"""The images of a chat. A message's text has a mark in the place of each, and the files travel beside it."""

import base64
from urllib.parse import unquote_to_bytes

from ...protocol.generate import PromptImage
from ..request import InvalidRequest

MARK = "\ufdd0image\ufdd1"  # Unicode keeps these two for a program's own use.


def as_parts(text: str) -> list[dict[str, str]]:
    """In the form that transformers gives to chat templates."""
    parts = []
    for piece in text.split(MARK):
        parts += [{"type": "image"}, *([{"type": "text", "text": piece}] if piece else [])]
    return parts[1:]


def image_at(name: str, url: str, *, low_detail: bool = False) -> PromptImage:
    """A `data:` URL gives the file. Any other is left for the front end to fetch, if it may."""
    if url[:5].lower() != "data:":
        if not url[:8].lower().startswith(("http://", "https://")):
            raise InvalidRequest(f"`{name}` must have a URL such as data:image/png;base64,..., or an http(s) one", name)
        return PromptImage(name, b"", low_detail, url)
    try:
        # Encoders break their lines, and some use the alphabet that is safe in URLs or leave the padding out.
        text = b"".join(unquote_to_bytes(url.partition(",")[2]).split()).rstrip(b"=")
        return PromptImage(name, base64.b64decode(text + b"=" * (-len(text) % 4), b"-_", validate=True), low_detail)
    except ValueError:
        raise InvalidRequest(f"`{name}` has a data: URL that is not base64", name) from None
