"""Pictures as cameras and editors save them."""

import random
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from rollserve_engine.runners.vision.image_files import as_seen
from rollserve_engine.schemas.request import InvalidRequest
from tests.support.vision import as_file, picture

ORIGINAL = picture(0, (112, 80))
GREY = ORIGINAL.convert("L")
HOLE = (0, 0, 32, 32)


def turned(format, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return as_file(ORIGINAL.transpose(Image.Transpose.ROTATE_90), format, exif=exif, **options)


def with_hole(image, colour):
    (image := image.copy()).paste(colour, HOLE)
    return image


ON_WHITE, PALETTE = with_hole(ORIGINAL, "white"), ORIGINAL.quantize(64)
BLACK = with_hole(ORIGINAL, "black").quantize(64).getpixel((0, 0))
FILES = {
    "a photo on its side": (turned("JPEG", quality=100, subsampling=0), ORIGINAL),
    "WebP on its side": (turned("WEBP", lossless=True), ORIGINAL),
    "CMYK": (as_file(ORIGINAL.convert("CMYK"), "JPEG", quality=100), ORIGINAL),
    "a palette": (as_file(PALETTE, "GIF"), ORIGINAL),
    "alpha": (as_file(with_hole(ORIGINAL.convert("RGBA"), (0, 0, 0, 0))), ON_WHITE),
    "a palette with a hole": (as_file(with_hole(ORIGINAL, "black").quantize(64), transparency=BLACK), ON_WHITE),
    "grey with alpha": (as_file(with_hole(GREY.convert("LA"), (0, 0))), with_hole(GREY, 255)),
    "16 bits": (as_file(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY),
    "an animation": (as_file(ORIGINAL, "WEBP", lossless=True, save_all=True, append_images=[ON_WHITE]), ORIGINAL),
}


@pytest.mark.parametrize(("file", "expected"), FILES.values(), ids=FILES)
def test_a_file_looks_as_it_does_in_a_viewer(file, expected):
    seen = as_seen("image", file)
    assert seen.mode == "RGB"
    assert np.abs(np.asarray(seen).astype(int) - np.asarray(expected.convert("RGB"))).max() <= 3


def claiming(width, height):
    file, header = as_file(ORIGINAL), b"IHDR" + struct.pack(">II5B", width, height, 8, 2, 0, 0, 0)
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"", "is not an image"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "is not an image"),
        (as_file(ORIGINAL, "EPS"), "is not an image"),
        (as_file(ORIGINAL, "JPEG")[:-300], "cannot be decoded"),
        (claiming(9000, 9000), "has 9000 by 9000 pixels"),
        (claiming(100_000, 100_000), "has too many pixels"),
        (claiming(5000, 2), "one side is over 100 times"),
    ],
    ids=range(7),
)
def test_a_file_that_cannot_be_used_is_refused_with_its_cause(file, cause):
    with pytest.raises(InvalidRequest, match=cause):
        as_seen("image", file)


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_is_read_or_refused():
    chance, refused = random.Random(0), 0
    for file, _ in [*FILES.values(), (turned("TIFF"), None), (turned("PNG"), None)] * 60:
        damaged = bytearray(file)
        for _ in range(3):
            damaged[chance.randrange(min(len(file), 120))] = chance.randrange(256)
        try:
            assert as_seen("image", bytes(damaged)).mode == "RGB"
        except InvalidRequest:
            refused += 1
    assert refused > 100
