"""Checks a request's images against its model's settings, and fetches those that it names by a URL."""

import asyncio
from collections.abc import Collection
from functools import partial
from urllib.parse import urlsplit

from rollserve_engine.protocol.generate import PromptImage
from rollserve_engine.schemas.request import GenerationRequest

from ..artifacts.sources.web import read_into_memory
from ..errors import InvalidInput, LoadFailed
from ..planning.spec import ModelSpec
from ..threads import in_thread
from ..urls import origin

MAX_FILE_BYTES = 20_000_000
FETCH_SECONDS = 10


def _require_listed(name: str, domains: Collection[str], url: str) -> bool:
    try:
        _, host, port = origin(url)
        is_plain = url.isprintable() and "\\" not in urlsplit(url).netloc  # Parsers differ on the host of any other.
    except ValueError:
        host, is_plain = None, False
    if not (host and is_plain):
        raise InvalidInput(f"`{name}` has a malformed URL", name)
    if not {host, f"{host}:{port}"} & {domain.lower() for domain in domains}:
        problem = f"`{name}` is on {host[:255]}, which option.allowed_media_domains does not list"
        raise InvalidInput(f"{problem}; send the image itself, in a data: URL", name)
    return True


async def _fetch(image: PromptImage, domains: Collection[str]) -> None:
    permit = partial(_require_listed, image.name, domains)
    try:
        async with asyncio.timeout(FETCH_SECONDS):
            image.data = await in_thread(partial(read_into_memory, image.url, MAX_FILE_BYTES, FETCH_SECONDS, permit))
    except TimeoutError:
        raise InvalidInput(f"`{image.name}` did not arrive within {FETCH_SECONDS} s", image.name) from None
    except LoadFailed as error:
        raise InvalidInput(f"`{image.name}`: {error}", image.name) from None
    image.url = ""


async def load_images(spec: ModelSpec, request: GenerationRequest) -> None:
    images, settings = request.images, spec.settings
    if spec.why_no_images:
        raise InvalidInput(f"this model takes no images: {spec.why_no_images}", images[0].name)
    if len(images) > settings.max_images:
        problem = f"the chat has {len(images)} images, and option.limit_mm_per_prompt allows {settings.max_images}"
        raise InvalidInput(problem, "messages")
    remote = [image for image in images if image.url]
    for image in remote:
        if spec.offline:
            raise InvalidInput(f"`{image.name}` is not fetched: the server is offline (DJL_OFFLINE)", image.name)
        _require_listed(image.name, settings.allowed_media_domains, image.url)
    await asyncio.gather(*(_fetch(image, settings.allowed_media_domains) for image in remote))
