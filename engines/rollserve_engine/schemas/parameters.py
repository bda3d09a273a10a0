"""The sampling parameters that have the same names in every API."""

from ..protocol.sampling_params import TRUNCATE_TO_FIT, SamplingParams, TokenBias
from .fields import Fields, checked_ids, checked_text
from .request import InvalidRequest

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_BAD_SEQUENCE_LENGTH = 128
MAX_ALTERNATIVES = 20
MAX_BIASES = 1024
MAX_NGRAM_SIZE = 32
LENGTH_FIELDS = ("max_new_tokens", "max_tokens", "max_completion_tokens")  # The first that is given wins.
NO_LENGTH = -1  # what clients of llama.cpp and LM Studio send when they have no `max_tokens` to give


def read_parameters(
    fields: Fields, max_new_tokens: int, temperature: float, fallback_seed: int
) -> tuple[SamplingParams, bool]:
    """The parameters, and whether the client chose the seed."""
    seed = fields.integer("seed")
    min_tokens = fields.integer("min_tokens", "min_new_tokens", "min_length", minimum=0)
    stop_token_ids = checked_ids("stop_token_ids", fields.find("stop_token_ids")[1] or [])
    _check_count("stop_token_ids", len(stop_token_ids), MAX_STOPS)
    parameters = SamplingParams(
        max_new_tokens=max_new_tokens,
        seed=fallback_seed if seed is None else seed,
        temperature=temperature,
        top_k=max(0, fields.integer("top_k", minimum=-1) or 0),
        top_p=fields.number("top_p", 1.0, maximum=1),
        min_p=fields.number("min_p", 0.0, maximum=1),
        typical_p=fields.number("typical_p", 1.0, maximum=1),
        repetition_penalty=fields.number("repetition_penalty", 1.0, zero=False),
        presence_penalty=fields.number("presence_penalty", 0.0, minimum=-2, maximum=2),
        frequency_penalty=fields.number("frequency_penalty", 0.0, minimum=-2, maximum=2),
        logit_bias=_read_biases(fields.nested("logit_bias")),
        min_tokens=min_tokens or 0,
        min_tokens_given=min_tokens is not None,
        ignore_eos=bool(fields.flag("ignore_eos_token", "ignore_eos")),
        stop=_read_stops(fields),
        stop_token_ids=stop_token_ids,
        include_stop=bool(fields.flag("include_stop_str_in_output")),
        skip_special_tokens=fields.flag("skip_special_tokens") is not False,
        truncate=fields.integer("truncate", "truncate_prompt_tokens", minimum=1, unset=TRUNCATE_TO_FIT),
        add_special_tokens=fields.flag("add_special_tokens"),
        cache_salt=checked_text("cache_salt", salt) if (salt := fields.find("cache_salt")[1]) else "",
    )
    return parameters, seed is not None


def read_rolling_parameters(
    fields: Fields, max_new_tokens: int, temperature: float, fallback_seed: int
) -> tuple[SamplingParams, bool]:
    """Also takes those of transformers' parameters that plain mode reads for itself, and vLLM's truncation to fit."""
    parameters, seed_given = read_parameters(fields, max_new_tokens, temperature, fallback_seed)
    if fields.find("truncate", "truncate_prompt_tokens")[1] == TRUNCATE_TO_FIT:
        parameters.truncate = TRUNCATE_TO_FIT
    parameters.no_repeat_ngram_size = fields.integer("no_repeat_ngram_size", minimum=0, maximum=MAX_NGRAM_SIZE)
    parameters.bad_sequences = _read_strings(fields, "bad_sequences", MAX_BAD_SEQUENCE_LENGTH)
    if (eos := fields.find("eos_token_id")[1]) is not None:
        ids = checked_ids("eos_token_id", eos if isinstance(eos, list) else [eos])
        _check_count("eos_token_id", len(ids), MAX_STOPS)
        parameters.stop_token_ids = parameters.stop_token_ids + ids
    return parameters, seed_given


def _check_count(name: str, count: int, limit: int) -> None:
    if count > limit:
        raise InvalidRequest(f"`{name}` has {count} entries; the limit is {limit}", name)


def _read_stops(fields: Fields) -> list[str]:
    names = ("stop_sequences", "stop", "stop_sequence", "stop_strings")
    return [stop for name in names for stop in _read_strings(fields, name, MAX_STOP_LENGTH)]


def _read_strings(fields: Fields, name: str, max_length: int) -> list[str]:
    value = fields.find(name)[1]
    entries = value if isinstance(value, list) else [] if value in (None, {}) else [value]
    _check_count(name, len(entries), MAX_STOPS)
    entries = [entry for entry in entries if entry != ""]  # as a form's empty box is sent
    for entry in entries:
        if len(checked_text(name, entry)) > max_length:
            raise InvalidRequest(f"`{name}` has {len(entry)} characters; the limit is {max_length}", name)
    return entries


def _read_biases(biases: Fields) -> list[TokenBias]:
    keys = biases.unread()
    _check_count("logit_bias", len(keys), MAX_BIASES)
    if not all(key.isascii() and key.isdigit() and len(key) < 10 for key in keys):
        raise InvalidRequest("the keys of `logit_bias` must be token ids", "logit_bias")
    return [TokenBias(int(key), biases.number(key, 0.0, minimum=-100, maximum=100)) for key in keys]
