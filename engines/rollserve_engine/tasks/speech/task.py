"""The task `automatic-speech-recognition`, in the forms of transformers' pipeline and of OpenAI."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from ...generation.backend import LoadError
from ...schemas import transcription
from ...schemas.fields import Fields, show
from ...schemas.request import InvalidRequest
from ...schemas.transcription import Segment
from ..base import Task, TaskRequest, TypedStream, TypedText
from ..checkpoint import TaskCheckpoint
from ..inputs import by_name, open_body, read_choice, read_file, read_text, reject_unread
from .audio import Samples, decode_audio
from .whisper import Decoding, Whisper

MAX_FILES = 64
MAX_PROMPT = 20_000  # characters. Only the last 223 tokens are read.
NESTED = ("generate_kwargs", "generation_parameters")  # where transformers and huggingface_hub put the language


class SpeechRecognition(Task):
    takes_files = True

    def __init__(self, name: str, checkpoint: TaskCheckpoint) -> None:
        self.name, self.tokenizer = name, checkpoint.files.open_tokenizer()
        extractor = checkpoint.files.from_pretrained("preprocessor_config.json", transformers.AutoFeatureExtractor)
        self.model = checkpoint.open_for_task(name, transformers.AutoModelForSpeechSeq2Seq)
        try:
            self._whisper = Whisper(self.model, self.tokenizer, extractor)
        except KeyError as error:
            raise LoadError(f"the tokenizer lacks Whisper's token {error}") from None
        self._language = getattr(self.model.generation_config, "language", None)  # A fine-tuned model may have one.

    def run(self, requests: Sequence[TaskRequest]) -> list[Any]:
        results: list[Any] = []
        for request in requests:
            try:
                answer = self._answer_openai if _is_upload(request.document) else self._answer_inputs
                results.append(answer(request.document))
            except Exception as error:
                results.append(error)
        return results

    def stream(self, request: TaskRequest) -> TypedStream | None:
        if not (_is_upload(request.document) and Fields("the form", request.document).flag("stream")):
            return None
        _, samples, decoding = self._read_upload(request.document)
        return TypedStream("text/event-stream", transcription.events(self._whisper.transcribe(samples, decoding)))

    def _samples(self, name: str, entry: object) -> Samples:
        return decode_audio(name, read_file(name, entry, "a sound file"), self._whisper.rate)

    def _read_upload(self, document: Any) -> tuple[str, Samples, Decoding]:
        form = Fields("the form", document)
        style = transcription.read_format(form)
        decoding = self._read_decoding(form, timestamps=style in transcription.TIMED_FORMATS)
        file = form.find("file")
        reject_unread(form, "a transcription")
        return style, self._samples(*file), decoding

    def _answer_openai(self, document: Any) -> Any:
        style, samples, decoding = self._read_upload(document)
        segments, seconds = list(self._whisper.transcribe(samples, decoding)), len(samples) / self._whisper.rate
        if style in transcription.TEXT_FORMATS:
            content_type, write = transcription.TEXT_FORMATS[style]
            return TypedText(content_type, write(segments))
        reply = transcription.brief(segments, seconds)
        if style == "verbose_json":
            language = LANGUAGES.get(decoding.language or "", "unknown")
            reply |= transcription.details(segments, seconds, language, translated=decoding.translates)
        return reply

    def _answer_inputs(self, document: Any) -> Any:
        entries, parameters = open_body(document, self.name, MAX_FILES)
        given = dict(document.get("parameters") or {})
        for name in NESTED:
            parameters.nested(name)  # It must be an object.
            given |= given.pop(name, None) or {}
        parameters = Fields("`parameters`", given)
        if Fields("the body", document).flag("stream") or parameters.flag("stream"):
            raise InvalidRequest("a transcript is streamed only from /v1/audio/transcriptions", "stream")
        timed = bool(parameters.flag("return_timestamps"))
        decodings = [self._read_decoding(parameters, timestamps=timed) for _ in entries]
        reject_unread(parameters, self.name)
        results = [
            _as_pipeline(self._whisper.transcribe(self._samples(*file), decoding), timed)
            for file, decoding in zip(by_name(entries).items(), decodings, strict=True)
        ]
        return results if isinstance(document["inputs"], list) else results[0]

    def _read_decoding(self, fields: Fields, *, timestamps: bool) -> Decoding:
        translates = read_choice(fields, "task", ("transcribe", "translate")) == "translate"
        if translates and not self._whisper.languages:
            raise InvalidRequest("this model knows only English, and cannot translate", "task")
        noise, seed = torch.Generator(), fields.integer("seed")
        noise.manual_seed((noise.seed() if seed is None else seed) % 2**63)
        prompt = read_text("prompt", fields.find("prompt")[1] or "", MAX_PROMPT)
        temperature = fields.number("temperature", 0.0, maximum=2)
        return Decoding(self._read_language(fields), translates, prompt, temperature, timestamps, noise)

    def _read_language(self, fields: Fields) -> str | None:
        """A code, a locale such as `en-US`, or a name in English."""
        known, given = self._whisper.languages, fields.text("language")
        name = (given or self._language or "auto").strip("<|> ").lower()
        if name == "auto":
            return None if known else "en"
        code = TO_LANGUAGE_CODE.get(name) or re.split("[-_]", name)[0]
        code = {"nb": "no", "jv": "jw"}.get(code, code)  # Whisper's codes for these are not ISO's.
        if code not in (known or ("en",)):
            choices = "the ISO 639-1 code of one of the model's languages" if known else "en for this model"
            raise InvalidRequest(f"`language` must be {choices}, not {show(given or name)}", "language")
        return code


def _is_upload(document: Any) -> bool:
    return isinstance(document, dict) and "file" in document


def _as_pipeline(found: Iterator[Segment], timed: bool) -> dict[str, Any]:
    segments = list(found)
    chunks = [{"timestamp": [segment.start, segment.end], "text": segment.text} for segment in segments]
    return {"text": "".join(segment.text for segment in segments)} | ({"chunks": chunks} if timed else {})
