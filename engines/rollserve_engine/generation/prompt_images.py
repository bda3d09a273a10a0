"""Puts the tokens that stand for a chat's images into its prompt, and finds them again among its ids."""

from dataclasses import replace
from itertools import islice

from ..protocol.generate import PromptImage, Tokenize
from ..schemas.request import InvalidRequest
from .backend import Backend, Placeholder


def expand_markers(text: str, images: list[PromptImage], backend: Backend) -> tuple[str, list[Placeholder]]:
    if not images:
        return text, []
    if not (encoder := backend.images):
        raise InvalidRequest(f"this model takes no images: {backend.why_no_images}")
    first, *rest = text.split(encoder.marker)
    if len(rest) < len(images):
        raise InvalidRequest(
            f"this model's chat template shows {len(rest)} of the {len(images)} image(s); put them in a user's message"
        )
    if len(rest) > len(images):
        raise InvalidRequest(f"beside an image, a text must not hold {encoder.marker}: the model takes that for one")
    placeholders = list(map(encoder.placeholder, images))
    return first + "".join(one.text + after for one, after in zip(placeholders, rest, strict=True)), placeholders


def locate_images(
    ids: list[int], images: list[PromptImage], placeholders: list[Placeholder], request: Tokenize, backend: Backend
) -> list[PromptImage]:
    """As `Tokenized` has them."""
    if not (images and backend.images):
        return []
    found = [position for position, id in enumerate(ids) if id == backend.images.token_id]
    if len(found) != (wanted := sum(one.tokens for one in placeholders)):
        if len(found) < wanted and request.parameters.truncate:
            raise InvalidRequest(f"`{request.names.truncate}` would cut an image; leave that image out")
        token = backend.tokenizer.decode([backend.images.token_id])
        raise InvalidRequest(f"the prompt has {token} {len(found)} times, and its images need it {wanted} times")
    positions = iter(found)
    return [
        replace(image, data=b"", digest=one.digest, positions=list(islice(positions, one.tokens)), columns=one.columns)
        for image, one in zip(images, placeholders, strict=True)
    ]
