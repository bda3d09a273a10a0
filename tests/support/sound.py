"""Speech to test with, in any format."""

import io
from pathlib import Path

import av
import numpy

# Nine sentences, spoken by Piper's voice en_US-ljspeech-medium, whose recordings are in the public domain.
STORY = (Path(__file__).parents[1] / "tasks/fixtures/lighthouse.ogg").read_bytes()
RATE = 16000


def write_sound(samples, container="wav", codec="pcm_s16le", rate=RATE, layout="mono"):
    """`samples` are 16-bit, at 16 kHz."""
    frame = av.AudioFrame.from_ndarray(numpy.array(samples, numpy.int16)[None], format="s16", layout="mono")
    frame.sample_rate, frame.pts = RATE, 0
    with av.open(file := io.BytesIO(), "w", format=container) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout)
        output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return file.getvalue()
