"""What the tasks that read text in one forward have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..schemas.fields import Fields
from ..schemas.request import InvalidRequest
from .checkpoint import TaskCheckpoint
from .forward import BATCH_TOKENS, ForwardTask, SharedForward, Tensors
from .inputs import check_length, clip_text, read_choice, read_truncation, reject_unread

DEFAULT_MAX_LENGTH = 4096  # for a model with no limit of its own; attention's memory grows with the square of it
PROBE_TEXT = "The quick brown fox"
PROBE_PASSAGE = (
    'A fox\'s den (or "earth") has 2-4 entrances; cubs, born in March, leave it after 28 days. Why? '
    "Nobody in Zürich knew: the survey of 1987 counted 3,500 animals, and then the money ran out! "
)


def position_limit(model: Any) -> int | None:
    config = model.config.get_text_config(decoder=True)
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if not limit or limit < 0:
        return None
    # RoBERTa and similar models count positions from just past the padding id.
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding_id = getattr(table, "padding_idx", None)
    return int(limit if padding_id is None else limit - padding_id - 1)


@dataclass(frozen=True)
class LengthLimit:
    limit: int
    truncate: bool  # rather than refuse what is longer
    side: str | None = None  # where to truncate, if not where the tokenizer would
    add_special_tokens: bool = True


class TextTask(ForwardTask):
    def __init__(
        self,
        name: str,
        checkpoint: TaskCheckpoint,
        auto_class: Any,
        outputs: Sequence[str] = ("logits",),
        *,
        per_token: bool = True,
        batch_tokens: int = BATCH_TOKENS,
        unused: tuple[str, ...] = (),
    ) -> None:
        self.name = name
        self.tokenizer = checkpoint.files.open_tokenizer()
        self.model = checkpoint.open_for_task(name, auto_class, unused)
        self.max_length: int = min(self.tokenizer.model_max_length, position_limit(self.model) or DEFAULT_MAX_LENGTH)
        self.tokenizer.model_max_length = self.max_length
        self.forward = SharedForward(self.model, outputs, per_token, batch_tokens)
        whole = LengthLimit(self.max_length, truncate=True)
        self.forward.probe(*(self.encode("probe", whole, text) for text in (PROBE_TEXT, f"{PROBE_TEXT} jumps. " * 4)))

    @property
    def token_limit(self) -> int:
        return self.max_length

    def probes(self, *, pairs: bool) -> list[Tensors]:
        """Inputs of several lengths, on which another forward must agree with transformers' own."""
        whole = LengthLimit(self.max_length, truncate=True)
        texts = (PROBE_PASSAGE[:60], PROBE_PASSAGE * 2, PROBE_TEXT)
        return [self.encode("probe", whole, *((PROBE_TEXT, text) if pairs else (text,))) for text in texts]

    def read_length(self, fields: Fields, truncate: bool, limit: int | None = None) -> LengthLimit:
        """`truncate` is the default, for a request that does not say."""
        minimum = self.tokenizer.num_special_tokens_to_add(pair=True) + 2
        asked = fields.integer("max_length", minimum=minimum)
        limit = min(asked, self.max_length) if asked else limit or self.max_length
        if fields.find("padding")[1] == "max_length" and not self.forward.pads:
            raise InvalidRequest("`padding` would change this model's result, and is not supported", "padding")
        return LengthLimit(
            limit,
            read_truncation(fields, truncate or asked is not None),
            read_choice(fields, "truncation_side", ("left", "right")),
            fields.flag("add_special_tokens") is not False,
        )

    def read_nested_length(self, parameters: Fields, key: str) -> LengthLimit:
        """For a pipeline that takes its tokenizer's arguments under `key`. No other parameter may be left unread."""
        nested = parameters if parameters.find(key)[1] is None else parameters.nested(key)
        length = self.read_length(nested, truncate=False)
        if nested is not parameters and parameters.flag("add_special_tokens") is False:
            length = replace(length, add_special_tokens=False)
        for fields in (parameters, nested):
            reject_unread(fields, self.name)
        return length

    def encode(
        self, name: str, length: LengthLimit, text: str, pair: str | None = None, strategy: str = "longest_first"
    ) -> Tensors:
        truncation = {"truncation": strategy, "max_length": length.limit} if length.truncate else {}
        tokenizer, usual_side = self.tokenizer, self.tokenizer.truncation_side  # A handler may have set that.
        tokenizer.truncation_side = side = length.side or usual_side
        try:
            if pair is None:
                text = clip_text(name, text, tokenizer, length.limit, side if length.truncate else None)
            # Only in a batch does an empty second text keep its separator, as it does in sentence-transformers.
            pairs = None if pair is None else [pair]
            batch = tokenizer([text], pairs, add_special_tokens=length.add_special_tokens, verbose=False, **truncation)
            encoding = {key: values[0] for key, values in batch.items()}
        finally:
            tokenizer.truncation_side = usual_side
        check_length(name, len(encoding["input_ids"]), length.limit)
        return as_tensors(encoding)


def as_tensors(encoding: Mapping[str, list[int]]) -> Tensors:
    return {name: torch.tensor([values]) for name, values in encoding.items()}
