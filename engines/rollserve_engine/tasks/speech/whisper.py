"""Whisper hears 30 s at a time. Its timestamps say where the last whole phrase ended, and so where to go on."""

import copy
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import WhisperTimeStampLogitsProcessor

from ...schemas.transcription import Segment
from ..progress import report_progress
from .audio import Samples

# OpenAI's rule: a window is silent if the model says that it has no speech, and is unsure of the words too.
NO_SPEECH, UNSURE = 0.6, -1.0
QUIET = 8  # of 32,768. The model makes up a word for digital silence, and is sure of it.
SHORTEST = 0.1  # seconds that are worth a further window


@dataclass
class Decoding:
    """Of one recording."""

    language: str | None  # The first window that is heard sets it, if the request does not.
    translates: bool
    prompt: str
    temperature: float
    timestamps: bool
    noise: torch.Generator


class Whisper:
    def __init__(self, model: Any, tokenizer: Any, extractor: Any) -> None:
        self._model, self._tokenizer, self._extractor = model, tokenizer, extractor
        self.rate: int = extractor.sampling_rate
        self._ids: dict[str, int] = tokenizer.get_added_vocab()
        # Older checkpoints' generation configs do not name these tokens.
        self._config = config = copy.copy(model.generation_config)
        config.no_timestamps_token_id, config.eos_token_id = self._ids["<|notimestamps|>"], tokenizer.eos_token_id
        self._start, self._first_time = self._ids["<|startoftranscript|>"], config.no_timestamps_token_id + 1
        self._tick: int = extractor.n_samples // model.config.max_source_positions  # samples between two timestamps
        multilingual = getattr(config, "is_multilingual", model.config.vocab_size >= 51865)
        between = range(self._start + 1, self._ids["<|translate|>"]) if multilingual else ()
        self.languages: dict[str, int] = {tokenizer.convert_ids_to_tokens(id).strip("<|>"): id for id in between}

    def transcribe(self, samples: Samples, decoding: Decoding) -> Iterator[Segment]:
        size, seek = self._extractor.n_samples, 0
        timed, prompt = decoding.timestamps or len(samples) > size, decoding.prompt
        while not seek or len(samples) - seek >= SHORTEST * self.rate:
            window = samples[seek : seek + size]
            segments, heard = self._hear(window, seek, decoding, prompt, timed)
            yield from segments
            seek, prompt = seek + heard, "" if segments else prompt

    @torch.inference_mode()
    def _hear(
        self, window: Samples, seek: int, decoding: Decoding, prompt: str, timed: bool
    ) -> tuple[list[Segment], int]:
        """The window's whole phrases, and how many of its samples they cover."""
        report_progress()
        if window.min() >= -QUIET and window.max() <= QUIET:
            return [], len(window)
        model = self._model
        features = self._extractor(window / 32768, sampling_rate=self.rate, return_tensors="pt").input_features
        encoded = model.get_encoder()(features.to(model.device, model.dtype))
        first, _ = self._step(encoded, [self._start], None)
        no_speech = float(first.softmax(-1)[self._config.no_timestamps_token_id - 1])
        language = decoding.language or max(self.languages, key=lambda code: first[self.languages[code]].item())
        tokens, logprob = self._decode(encoded, self._opening(language, decoding, prompt, timed), decoding, timed)
        if no_speech > NO_SPEECH and logprob < UNSURE:
            return [], len(window)
        decoding.language = language

        phrases, heard = self._split(tokens, len(window))
        text = self._text(tokens).encode()
        measures = decoding.temperature, logprob, len(text) / len(zlib.compress(text)), no_speech
        frame = seek // self._extractor.hop_length
        segments = [
            Segment(frame, (seek + start) / self.rate, (seek + end) / self.rate, self._text(own), own, *measures)
            for start, end, own in phrases
        ]
        return [segment for segment in segments if segment.text.strip()], heard

    def _opening(self, language: str, decoding: Decoding, prompt: str, timed: bool) -> list[int]:
        ids = [self._start]
        if self.languages:
            ids += [self.languages[language], self._ids["<|translate|>" if decoding.translates else "<|transcribe|>"]]
        if not timed:
            ids.append(self._config.no_timestamps_token_id)
        if not prompt:
            return ids
        spelled = self._tokenizer.encode(f" {prompt.strip()}", add_special_tokens=False, verbose=False)
        words = [id for id in spelled if id < self._config.eos_token_id]  # A prompt is text, and gives no orders.
        return [self._ids["<|startofprev|>"], *words[1 - self._model.config.max_target_positions // 2 :], *ids]

    def _step(self, encoded: Any, ids: list[int], cache: Any) -> tuple[Tensor, Any]:
        inputs = torch.tensor([ids], device=self._model.device)
        output = self._model(encoder_outputs=encoded, decoder_input_ids=inputs, cache=cache, use_cache=True)
        return output.logits[0, -1].float().cpu(), output.cache

    def _decode(self, encoded: Any, opening: list[int], decoding: Decoding, timed: bool) -> tuple[list[int], float]:
        """The tokens, and their mean log-probability."""
        config, cache, total = self._config, None, 0.0
        rules: Any = WhisperTimeStampLogitsProcessor(config, len(opening))
        suppressed = torch.tensor(config.suppress_tokens or [], dtype=torch.long)
        tokens: list[int] = []
        while len(opening) + len(tokens) < self._model.config.max_target_positions:
            logits, cache = self._step(encoded, tokens[-1:] or opening, cache)
            logits[suppressed] = -torch.inf
            if not tokens:
                logits[list(config.begin_suppress_tokens or ())] = -torch.inf
            if timed:
                logits = rules(torch.tensor([opening + tokens]), logits[None])[0]
            if decoding.temperature:
                weights = ((logits - logits.max()).double() / decoding.temperature).softmax(-1)
                token = int(torch.multinomial(weights, 1, generator=decoding.noise))
            else:
                token = int(logits.argmax())
            total += float(logits.log_softmax(-1)[token])
            if token == config.eos_token_id:
                break
            tokens.append(token)
            report_progress()
        return tokens, total / (len(tokens) + 1)

    def _split(self, tokens: list[int], length: int) -> tuple[list[tuple[int, int, list[int]]], int]:
        """Two timestamps in a row end one phrase and start the next. One alone at the end says that silence follows."""
        is_time = [token >= self._first_time for token in tokens]

        def time(index: int, default: int) -> int:
            return min((tokens[index] - self._first_time) * self._tick, length) if is_time[index] else default

        ends = [index for index in range(1, len(tokens)) if is_time[index - 1] and is_time[index]]
        # A last phrase that the window has cut is heard again in the next.
        heard = time(ends[-1] - 1, length) if ends and is_time[-2:] != [False, True] else length
        if tokens and heard in (0, length):
            ends.append(len(tokens))
        spans = zip([0, *ends], ends, strict=False)
        return [(time(start, 0), time(end - 1, length), tokens[start:end]) for start, end in spans], heard or length

    def _text(self, tokens: list[int]) -> str:
        words = [token for token in tokens if token < self._config.eos_token_id]
        return str(self._tokenizer.decode(words, clean_up_tokenization_spaces=False))
