"""Calls an unmodified transformers model on rows that are padded on the left."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..base import decoder_start

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


@dataclass(eq=False)
class PaddedBatch:
    """The cached state of a group of sequences that share a forward. Each list has an entry per row."""

    lengths: list[int]  # of what the decoder has seen
    encoded_lengths: list[int]
    encoded: Tensor | None = None  # the encoder's output
    cache: Any = None
    stacked: bool = False  # Its cache was built by `padded_cache.stack`.


class PaddedModel:
    def __init__(self, model: Any, device: torch.device) -> None:
        self._model, self._device = model, device
        self._accepted = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in CACHE_NAMES if name in self._accepted), "cache")
        self.decoder_start = decoder_start(model)
        self._forced_first = None if self.decoder_start is None else model.generation_config.forced_bos_token_id
        self._padding: list[int] = []
        table = getattr(model.get_decoder(), "embed_positions", None)
        if table is not None and "position_ids" not in self._accepted:
            self._shift_positions(table)

    def _shift_positions(self, table: Any) -> None:
        """BART and similar models take a token's position from the cache's width, which includes a row's padding."""
        original_forward = table.forward
        signature = inspect.signature(original_forward)

        def forward(*args: Any, **kwargs: Any) -> Any:
            if not any(self._padding):
                return original_forward(*args, **kwargs)
            given, rows = signature.bind(*args, **kwargs).arguments, []
            counts = {name: given[name] for name in ("cache_length", "position_ids") if given.get(name) is not None}
            for slot, padding in enumerate(self._padding):
                found = original_forward(**given | {name: count - padding for name, count in counts.items()})
                rows.append(found.reshape(-1, 1, found.shape[-1]).expand(len(self._padding), -1, -1)[slot])
            return torch.stack(rows)

        table.forward = forward

    def begin(self, prompt: Sequence[int]) -> PaddedBatch:
        """A group of one sequence, with an empty cache. `prompt` is for the encoder, if there is one."""
        if self.decoder_start is None:
            return PaddedBatch([0], [0])
        output = self._model.get_encoder()(input_ids=torch.tensor([prompt], device=self._device), return_dict=True)
        self._encoder_output = type(output)
        return PaddedBatch([0], [output.last_hidden_state.shape[1]], output.last_hidden_state)

    def _mask(self, lengths: Sequence[int]) -> Tensor:
        columns = torch.arange(max(lengths), 0, -1, device=self._device)
        return (columns <= torch.tensor(lengths, device=self._device)[:, None]).long()

    def advance(self, group: PaddedBatch, tokens: Sequence[Sequence[int]], logit_count: int, caches: bool) -> Tensor:
        """Run the same number of tokens for each row, and return logits of [rows, logit_count, vocabulary]."""
        count, width = len(tokens[0]), max(group.lengths)
        offsets = torch.arange(count, device=self._device)
        self._padding = [width - length for length in group.lengths]
        lengths = [length + count for length in group.lengths]
        side = "" if group.encoded is None else "decoder_"
        inputs: dict[str, Any] = {f"{side}input_ids": torch.tensor(tokens, device=self._device), "use_cache": caches}
        if group.cache is not None:
            inputs[self._cache_name] = group.cache
        if group.encoded is not None:
            inputs["encoder_outputs"] = self._encoder_output(last_hidden_state=group.encoded)
            inputs["attention_mask"] = self._mask(group.encoded_lengths)
        optional = {
            f"{side}position_ids": torch.tensor(group.lengths, device=self._device)[:, None] + offsets,
            "cache_position": width + offsets,
            "logits_to_keep": max(logit_count, 1),
        }
        if not (caches or self._cache_name in self._accepted):
            del optional[f"{side}position_ids"]  # It numbers a whole sequence itself, and Reformer cannot pad ours.
        # A model without attention would take the mask for one over the new tokens, and its state has no padding.
        if not all(getattr(group.cache, "is_linear", None) or [False]):
            optional[f"{side}attention_mask"] = self._mask(lengths)
        output = self._model(**inputs, **{name: value for name, value in optional.items() if name in self._accepted})
        if caches:
            group.cache = next((output[name] for name in CACHE_NAMES if name in output), None)
            if group.cache is None:
                raise TypeError("the model returns no cache")
        group.lengths = lengths
        logits: Tensor = output.logits[:, output.logits.shape[1] - logit_count :]
        return logits

    def force_first_token(self, logits: Tensor) -> None:
        """As generate() does. It is how a translation model is told its target language."""
        if self._forced_first is not None:
            logits.fill_(-math.inf)[..., self._forced_first] = 0
