"""What an encoder-decoder's generation_config.json sets for a request that does not say."""

from dataclasses import dataclass, replace
from typing import Any, Self

from ..protocol.sampling_params import SamplingParams


@dataclass(frozen=True)
class GenerationDefaults:
    """A summarizer or a translator is tuned with these, and without them stops early or repeats itself."""

    max_new_tokens: int | None = None
    min_tokens: int = 0
    no_repeat_ngram_size: int = 0

    @classmethod
    def of_encoder_decoder(cls, config: Any) -> Self:
        """From transformers' `GenerationConfig`, whose `max_length` and `min_length` count the start token."""
        maximum = config.max_new_tokens or (config.max_length and config.max_length - 1)
        if maximum and config.forced_eos_token_id is not None:  # `generate()` spends the last step on it.
            maximum -= 1
        minimum = config.min_new_tokens or max(0, (config.min_length or 0) - 1)
        return cls(maximum or None, minimum, config.no_repeat_ngram_size or 0)

    def apply(self, parameters: SamplingParams) -> SamplingParams:
        if self.max_new_tokens and not parameters.max_tokens_given:
            length = min(self.max_new_tokens, parameters.max_tokens_limit or self.max_new_tokens)
            parameters = replace(parameters, max_new_tokens=length)
        if parameters.constraint:  # It alone decides what may repeat, and where the text may end.
            return parameters
        if self.min_tokens and not (parameters.min_tokens_given or parameters.stop_token_ids):
            parameters = replace(parameters, min_tokens=self.min_tokens)
        if self.no_repeat_ngram_size and parameters.no_repeat_ngram_size is None:
            parameters = replace(parameters, no_repeat_ngram_size=self.no_repeat_ngram_size)
        return parameters
