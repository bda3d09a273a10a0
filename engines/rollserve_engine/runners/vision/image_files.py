"""Decodes the image files that clients send, within stated limits."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image, ImageOps, UnidentifiedImageError

from ...schemas.request import InvalidRequest

MAX_PIXELS = 64_000_000
MAX_ASPECT = 100  # A processor scales the short side up, and the long one with it.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")  # Not all that Pillow reads: for EPS it would run Ghostscript.


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise InvalidRequest(f"`{name}` is not an image in one of the formats {', '.join(FORMATS)}", name) from None
    except Image.DecompressionBombError:
        raise InvalidRequest(f"`{name}` has too many pixels; the limit is {MAX_PIXELS} in all", name) from None
    except (OSError, ValueError, SyntaxError) as error:
        raise InvalidRequest(f"`{name}` cannot be decoded: {error}", name) from None


def open_image(name: str, file: bytes | Image.Image) -> Image.Image:
    """`name` is the request's field. The size is checked before any pixel is read."""
    with _explained(name):
        image = file if isinstance(file, Image.Image) else Image.open(io.BytesIO(file), formats=FORMATS)
        if image.format not in (None, "MPO", *FORMATS):  # MPO is a JPEG from a camera.
            raise UnidentifiedImageError
        width, height = image.size
        if width * height > MAX_PIXELS:
            raise InvalidRequest(f"`{name}` has {width} by {height} pixels; the limit is {MAX_PIXELS} in all", name)
        if not 0 < max(width, height) <= MAX_ASPECT * min(width, height):
            problem = f"`{name}` is {width} by {height}: one side is over {MAX_ASPECT} times the other"
            raise InvalidRequest(problem, name)
        image.load()
    return image


def as_seen(name: str, file: bytes) -> Image.Image:
    """In RGB, as a viewer shows it: upright, and on white where it is transparent."""
    with _explained(name):
        image = ImageOps.exif_transpose(open_image(name, file))
        if image.mode.startswith("I;16"):  # Converting would clip its values, and not scale them.
            image = image.convert("I").point(lambda value: value / 256)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
