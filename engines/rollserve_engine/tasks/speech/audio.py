"""From a sound file to one channel at the model's rate. FFmpeg's libraries do the work, through PyAV."""

from collections.abc import Iterator
from io import BytesIO
from itertools import groupby
from typing import Any

import av
import numpy
from numpy.typing import NDArray

from ...schemas.request import InvalidRequest
from ..progress import report_progress

MAX_SECONDS = 2 * 3600  # A small file can hold days of silence.
FORMATS = "WAV, MP3, FLAC, Ogg, M4A, WebM, AAC or AIFF"
# Other formats, such as playlists, name files and URLs that FFmpeg would open.
OPTIONS = {"format_whitelist": "wav,w64,mp3,flac,ogg,mov,matroska,aac,aiff", "protocol_whitelist": "none"}

Samples = NDArray[numpy.int16]


def decode_audio(name: str, data: bytes, rate: int) -> Samples:
    if not data:
        raise InvalidRequest(f"`{name}` is empty", name)
    samples = bytearray()
    try:
        with av.open(BytesIO(data), "r", options=OPTIONS, metadata_errors="replace") as file:
            if not file.streams.audio:
                raise InvalidRequest(f"`{name}` has no sound track", name)
            for frame in _resampled(_frames(file), rate):
                samples += frame.to_ndarray().tobytes()
                if len(samples) > 2 * MAX_SECONDS * rate:
                    raise InvalidRequest(f"`{name}` is longer than {MAX_SECONDS} s; send it in parts", name)
                report_progress()
    except (av.FFmpegError, ValueError, OSError):
        raise InvalidRequest(f"`{name}` is damaged, or is not a {FORMATS} file", name) from None
    if not samples:
        raise InvalidRequest(f"`{name}` holds no sound", name)
    return numpy.frombuffer(samples, numpy.int16)


def _frames(file: Any) -> Iterator[av.AudioFrame]:
    """A recording that was cut off ends in half a packet, and joined MP3s have a tag between them.

    Two bad packets in a row are damage that would lose words.
    """
    failed = False
    for packet in file.demux(audio=0):
        try:
            yield from packet.decode()
            failed = False
        except av.InvalidDataError:
            if failed and packet.size:
                raise
            failed = True


def _resampled(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[av.AudioFrame]:
    """Files that were joined may change their rate or their channels midway."""
    for _, alike in groupby(frames, lambda frame: (frame.sample_rate, frame.layout.name, frame.format.name)):
        resampler = av.AudioResampler("s16", "mono", rate)
        for frame in alike:
            yield from resampler.resample(frame)
        yield from resampler.resample(None)
