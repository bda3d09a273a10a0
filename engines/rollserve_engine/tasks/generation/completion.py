"""One text as it grows: its sampler, its detokenizer and its stop conditions."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ...generation.detokenizer import Detokenizer
from ...generation.sampler import Sampler
from ...generation.stop_strings import StopStrings
from ...generation.tokenizer import Tokenizer
from ...protocol.sampling_params import SamplingParams
from .options import GenerationOptions


@dataclass(eq=False)
class TokenizedPrompt:
    """A prompt, with all the settings that decide its text."""

    ids: list[int]
    decoder_ids: list[int]  # what the text continues: the same ids, or an encoder-decoder's start token
    parameters: SamplingParams
    options: GenerationOptions
    beam_index: int  # which of a beam search's results it is


class CompletionState:
    def __init__(self, prompt: TokenizedPrompt, tokenizer: Tokenizer, patterns: Sequence[re.Pattern[str]]) -> None:
        self.prompt, self.text, self.finished = prompt, "", False
        parameters = prompt.parameters
        self.sampler = Sampler(parameters, prompt.decoder_ids, {*prompt.options.eos_ids, *parameters.stop_token_ids})
        self._detokenizer = Detokenizer(tokenizer, prompt.decoder_ids, parameters.skip_special_tokens)
        self._stops = StopStrings(parameters.stop, parameters.include_stop)
        self._patterns = patterns
        self._count = 0

    def push(self, token_id: int) -> None:
        parameters = self.prompt.parameters
        self.sampler.accept(token_id)
        self._count += 1
        is_last = shown = True
        if token_id in self.prompt.options.eos_ids:
            shown = not parameters.skip_special_tokens
        elif token_id in parameters.stop_token_ids:
            shown = parameters.include_stop
        else:
            is_last = self._count >= parameters.max_new_tokens
        piece = (self._detokenizer.push(token_id) if shown else "") + (self._detokenizer.flush() if is_last else "")
        may_stop = self._count > parameters.min_tokens
        self.text += self._stops.push(piece, may_stop=may_stop, skipped=self._detokenizer.skipped_text(token_id))
        if (
            is_last
            or self._stops.matched
            or (may_stop and any(pattern.search(self.text) for pattern in self._patterns))
        ):
            self.text += self._stops.flush()
            self.finished = True
