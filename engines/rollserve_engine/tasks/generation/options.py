"""A request's generation parameters, with defaults from the model's generation_config.json."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...protocol.sampling_params import SamplingParams
from ...schemas.fields import Fields, checked_ids
from ...schemas.parameters import NO_LENGTH, read_parameters
from ...schemas.request import MAX_INPUTS, InvalidRequest
from ..inputs import check_count, check_token_ids

DEFAULT_NEW_TOKENS = 50
DEFAULT_TOP_K = 50  # as in transformers
MAX_BEAMS = 16
MAX_LISTED = 1024
LENGTHS = ("max_new_tokens", "max_tokens", "max_length")
MIN_LENGTHS = ("min_new_tokens", "min_tokens", "min_length")
STOPS = ("stop_sequences", "stop", "stop_sequence", "stop_strings")
# What is taken from a generation config. A request that gives one name of a group overrides the whole group.
INHERITED = (
    LENGTHS,
    MIN_LENGTHS,
    STOPS,
    *((name,) for name in ("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty")),
    *((name,) for name in ("num_beams", "length_penalty", "early_stopping", "num_return_sequences", "eos_token_id")),
    *((name,) for name in ("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "bad_words_ids")),
)
NO_EFFECT = ("use_cache", "pad_token_id", "bos_token_id", "renormalize_logits", "clean_up_tokenization_spaces")


@dataclass(frozen=True)
class GenerationOptions:
    parameters: SamplingParams  # Its minimum and maximum lengths are adjusted for each prompt.
    seed_given: bool
    copies: int
    max_length: int | None  # These two count the decoder's prompt.
    min_length: int
    eos_ids: list[int]
    beams: int
    add_special_tokens: bool
    generate_kwargs: dict[str, Any]  # Only prompts for which these are equal can share a call


def merge(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    merged = {name: value for name, value in given.items() if value is not None}
    # As in rolling mode, a temperature asks for sampling. A beam search must be told to sample.
    if "temperature" in merged and merged.get("num_beams", defaults.get("num_beams")) in (None, 1):
        merged.setdefault("do_sample", True)
    for names in INHERITED:
        if merged.keys().isdisjoint(names):
            merged |= {name: defaults[name] for name in names if defaults.get(name) is not None}
    merged.setdefault("top_k", DEFAULT_TOP_K)
    return merged


def read_options(
    values: Mapping[str, Any], vocabulary: int, seed: int | None = None, streamed: bool = False
) -> tuple[GenerationOptions, Fields]:
    """Also gives the fields, from which the caller may read more. `seed` is for a request that has none."""
    values = dict(values)
    min_length = Fields("`parameters`", values).integer("min_length", minimum=0) or 0
    values.pop("min_length", None)  # Here it counts the prompt, unlike in rolling mode.
    for older in ("stop_sequence", "stop_strings"):
        if older in values and "stop" not in values:
            values["stop"] = values.pop(older)
    fields = Fields("`parameters`", values)
    fields.find(*NO_EFFECT)

    new_tokens = fields.integer(*LENGTHS[:2], minimum=1, unset=NO_LENGTH)
    max_length = fields.integer("max_length", minimum=1)
    temperature = fields.number("temperature", 1.0)
    parameters, seed_given = read_parameters(
        fields,
        new_tokens or DEFAULT_NEW_TOKENS,
        temperature if fields.flag("do_sample") else 0.0,
        secrets.randbits(48) if seed is None else seed,
    )
    _check_ids("stop_token_ids", parameters.stop_token_ids, vocabulary)
    _check_ids("logit_bias", [entry.token_id for entry in parameters.logit_bias], vocabulary)
    eos_ids = _read_ids(fields, "eos_token_id", vocabulary)

    beams = fields.integer("num_beams", minimum=1, maximum=MAX_BEAMS) or 1
    copies = fields.integer("num_return_sequences", "n", minimum=1, maximum=MAX_INPUTS) or 1
    if copies > beams and not (beams == 1 and parameters.temperature):
        raise InvalidRequest(
            f"{copies} different texts need `do_sample`, or as many `num_beams`", "num_return_sequences"
        )
    if streamed and copies > 1:
        raise InvalidRequest("several texts for one input cannot be streamed", "num_return_sequences")
    if beams > 1:
        fields.refuse("presence_penalty", "frequency_penalty", "logit_bias")
    options = GenerationOptions(
        parameters,
        seed_given,
        copies,
        max_length=None if new_tokens else max_length,
        min_length=0 if parameters.min_tokens else min_length,
        eos_ids=[] if parameters.ignore_eos else eos_ids,
        beams=beams,
        add_special_tokens=fields.flag("add_special_tokens") is not False,
        generate_kwargs=_read_generate_kwargs(fields, vocabulary, beams),
    )
    return options, fields


def _read_generate_kwargs(fields: Fields, vocabulary: int, beams: int) -> dict[str, Any]:
    generate_kwargs: dict[str, Any] = {
        name: fields.integer(name, minimum=0, maximum=MAX_LISTED)
        for name in ("no_repeat_ngram_size", "encoder_no_repeat_ngram_size")
    }
    generate_kwargs["forced_bos_token_id"] = fields.integer("forced_bos_token_id", minimum=0, maximum=vocabulary - 1)
    generate_kwargs["suppress_tokens"] = _read_ids(fields, "suppress_tokens", vocabulary) or None
    if words := fields.find("bad_words_ids")[1]:
        if not isinstance(words, list) or not all(isinstance(word, list) and word for word in words):
            raise InvalidRequest("`bad_words_ids` must be a list of lists of token ids", "bad_words_ids")
        _check_ids("bad_words_ids", checked_ids("bad_words_ids", [id for word in words for id in word]), vocabulary)
        generate_kwargs["bad_words_ids"] = words
    search = {
        "length_penalty": fields.number("length_penalty", 1.0, minimum=-10, maximum=10),
        "early_stopping": "never"
        if fields.find("early_stopping")[1] == "never"
        else bool(fields.flag("early_stopping")),
    }
    return {name: value for name, value in generate_kwargs.items() if value is not None} | (search if beams > 1 else {})


def _read_ids(fields: Fields, name: str, vocabulary: int) -> list[int]:
    value = fields.find(name)[1]
    ids = checked_ids(name, [] if value is None else [value] if isinstance(value, int) else value)
    _check_ids(name, ids, vocabulary)
    return ids


def _check_ids(name: str, ids: list[int], vocabulary: int) -> None:
    if ids:
        check_count(name, len(ids), MAX_LISTED)
    check_token_ids(name, ids, vocabulary)
