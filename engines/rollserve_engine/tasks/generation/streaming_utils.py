"""Streams from a model that a user's handler has loaded, for `djl_python.streaming_utils`."""

import itertools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ...schemas.fields import show
from ...schemas.request import MAX_INPUTS, InvalidRequest
from ..inputs import NO_EFFECT, check_count, describe, read_texts, read_truncation
from .generator import BatchGenerator
from .options import merge, read_options

log = logging.getLogger("rollserve.tasks")

ASKS_TO_SAMPLE = ("temperature", "top_p", "top_k", "typical_p")
_calls = itertools.count()


def stream_tokens(model: Any, tokenizer: Any, prompts: Any, given: Mapping[str, Any]) -> Iterator[list[str]]:
    """With the defaults of DJL's own loop, which takes only the end-of-text ids from the model's config."""
    generator = _generator(model, tokenizer)
    samples = any(given.get(name) is not None for name in ASKS_TO_SAMPLE)
    defaults = {"eos_token_id": generator.defaults["eos_token_id"], "do_sample": samples, "top_k": 0}
    return _stream(generator, prompts, merge(given, defaults), echo=False)


def stream_generate(model: Any, tokenizer: Any, prompts: Any, given: Mapping[str, Any]) -> Iterator[list[str]]:
    """With the model's generation config, and the prompts first, as transformers' streamer has them."""
    generator = _generator(model, tokenizer)
    return _stream(generator, prompts, merge(given, generator.defaults), echo=True)


def _generator(model: Any, tokenizer: Any) -> BatchGenerator:
    # DeepSpeed's engine holds the transformers model, which it has sharded in place.
    return BatchGenerator(getattr(model, "module", model), tokenizer)


def _stream(generator: BatchGenerator, prompts: Any, values: Mapping[str, Any], echo: bool) -> Iterator[list[str]]:
    if not isinstance(prompts, list):
        raise InvalidRequest(f"the prompts must be a list of strings, not {describe(prompts)}", "inputs")
    check_count("inputs", len(prompts), MAX_INPUTS)
    options, fields = read_options(values, generator.vocabulary, _seed(), streamed=True)
    truncate = read_truncation(fields, default=False)
    fields.find(*NO_EFFECT)
    if ignored := fields.unread():
        log.warning("StreamingUtils ignores the parameter(s) %s", ", ".join(map(show, ignored[:10])))
    rows = [
        generator.prompts(name, text, options, index, truncate)[0]
        for index, (name, text) in enumerate(read_texts(prompts).items())
    ]
    return generator.stream(rows, list(prompts) if echo else None)


def _seed() -> int:
    """Ranks that share a model must all choose the same tokens, and each sees the same calls."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return next(_calls) * MAX_INPUTS
    return int(torch.randint(2**48, ()))  # so that a handler's torch.manual_seed counts
