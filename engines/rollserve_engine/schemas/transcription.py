"""OpenAI's transcriptions: the fields that shape the reply, and the reply in each format."""

import html
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass

from .fields import Fields, show
from .rendering import Document
from .request import InvalidRequest

TIMED_FORMATS = ("verbose_json", "srt", "vtt")
NO_EFFECT = ("model", "model_name", "model_version", "user", "priority")


@dataclass(frozen=True)
class Segment:
    """A phrase. The last four measures are those of the window that it was heard in."""

    seek: int  # the window's first frame
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


def whole_text(segments: Iterable[Segment]) -> str:
    return "".join(segment.text for segment in segments).strip()


def _cue(segment: Segment, point: str, text: str) -> str:
    """A blank line would end the cue."""

    def clock(seconds: float) -> str:
        whole, thousandths = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}\n{' '.join(text.split())}\n\n"


def _srt(segments: Sequence[Segment]) -> str:
    return "".join(f"{n}\n{_cue(one, ',', one.text.replace('-->', '->'))}" for n, one in enumerate(segments, 1))


def _vtt(segments: Sequence[Segment]) -> str:
    return "WEBVTT\n\n" + "".join(_cue(one, ".", html.escape(one.text, quote=False)) for one in segments)


TEXT_FORMATS: dict[str, tuple[str, Callable[[Sequence[Segment]], str]]] = {
    "text": ("text/plain; charset=utf-8", lambda segments: f"{whole_text(segments)}\n"),
    "srt": ("text/plain; charset=utf-8", _srt),
    "vtt": ("text/vtt; charset=utf-8", _vtt),
}
FORMATS = ("json", "verbose_json", *TEXT_FORMATS)


def read_format(form: Fields) -> str:
    form.find(*NO_EFFECT)
    style = form.text("response_format") or "json"
    if style not in FORMATS:
        message = f"`response_format` must be one of {', '.join(FORMATS)}, not {show(style)}"
        raise InvalidRequest(message, "response_format")
    if form.flag("stream") and style in TIMED_FORMATS:
        raise InvalidRequest(f"`stream` cannot go with the `response_format` {style}", "stream")
    name, units = form.find("timestamp_granularities")
    if any(unit != "segment" for unit in (units if isinstance(units, list) else [units or "segment"])):
        raise InvalidRequest(f"`{name}` may only be segment: words are not timed", name)
    if form.find("chunking_strategy")[1] not in (None, "auto"):
        raise InvalidRequest("`chunking_strategy` may only be auto", "chunking_strategy")
    return style


def brief(segments: Sequence[Segment], seconds: float) -> Document:
    return {"text": whole_text(segments), "usage": {"type": "duration", "seconds": math.ceil(seconds)}}


def details(segments: Sequence[Segment], seconds: float, language: str, *, translated: bool) -> Document:
    """What `verbose_json` adds."""
    return {
        "task": "translate" if translated else "transcribe",
        "language": "english" if translated else language,
        "duration": seconds,
        "segments": [{"id": id, **asdict(segment)} for id, segment in enumerate(segments)],
    }


def events(segments: Iterable[Segment]) -> Iterator[str]:
    """The deltas join to the whole text."""
    text = ""
    for segment in segments:
        delta = (text + segment.text).strip()[len(text) :]
        text += delta
        yield f"data: {json.dumps({'type': 'transcript.text.delta', 'delta': delta})}\n\n"
    yield f"data: {json.dumps({'type': 'transcript.text.done', 'text': text})}\n\n"
