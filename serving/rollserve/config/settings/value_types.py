"""The types of values. Each turns text into a value, or raises ValueError."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from difflib import get_close_matches
from typing import Any, NamedTuple
from urllib.parse import urlsplit

LARGEST = 2**53  # A float holds it exactly, and a sum of such numbers fits 64 bits.


@dataclass(frozen=True)
class ValueType:
    expected: str  # completes "must be ..."
    parse: Callable[[str], Any]
    free_text: bool = False  # a `#` may be part of a word
    verbatim: bool = False  # code, in which quotes, braces, `#` and line breaks have meanings of their own


class InvalidValue(ValueError):
    """A bad value about which there is more to say than what was expected."""

    def __init__(self, fix: str, reason: str | None = None) -> None:
        super().__init__(fix)
        self.fix, self.reason = fix, reason  # the reason completes "key=value ..."


def closest(text: str, names: Iterable[str], cutoff: float = 0.8) -> str | None:
    """The name that the text is most likely a typo of."""

    def letters(name: str) -> str:
        return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).lower())

    by_letters = {letters(name): name for name in names}
    return next((by_letters[match] for match in get_close_matches(letters(text), by_letters, 1, cutoff)), None)


def _number(convert: Callable[[str], float], expected: str, allowed: Callable[[float], bool]) -> ValueType:
    def parse(text: str) -> float:
        value = convert(text)
        if not (abs(value) <= LARGEST and allowed(value)) or "_" in text:
            raise ValueError(text)
        return value

    return ValueType(expected, parse)


def choice(*names: str, **synonyms: Any) -> ValueType:
    return mapped({name: name for name in names} | synonyms, f"one of {', '.join(names)}")


def mapped(meanings: Mapping[str, Any], expected: str) -> ValueType:
    """A name that maps to an `InvalidValue` is refused with that explanation."""
    folded = {name.lower(): meaning for name, meaning in meanings.items()}

    def parse(text: str) -> Any:
        if text.lower() not in folded:
            guess = closest(
                text, (name for name, meaning in meanings.items() if not isinstance(meaning, InvalidValue)), 0.7
            )
            raise InvalidValue(f"did you mean {guess}?") if guess else ValueError(text)
        if isinstance(meaning := folded[text.lower()], InvalidValue):
            raise InvalidValue(meaning.fix, meaning.reason)
        return meaning

    return ValueType(expected, parse)


def or_else(value_type: ValueType, default: Any) -> ValueType:
    """For a key to which other programs give more values than we have. Such a value does not stop a model."""

    def parse(text: str) -> Any:
        try:
            return value_type.parse(text)
        except ValueError:
            return default

    return ValueType(value_type.expected, parse)


TRUTH = dict.fromkeys(("true", "1", "yes", "on"), True) | dict.fromkeys(("false", "0", "no", "off"), False)

TEXT = ValueType("text", str, free_text=True)
CODE = ValueType("text", str, free_text=True, verbatim=True)
WORDS = ValueType(
    "a list, split by commas", lambda text: tuple(re.findall(r"[^,\s][^,]*?(?=\s*(?:,|$))", text)), free_text=True
)
BOOLEAN = mapped(TRUTH, "true or false")
COUNT = _number(int, "a whole number, 0 or more", lambda value: value >= 0)
POSITIVE = _number(int, "a whole number, 1 or more", lambda value: value >= 1)
SECONDS = _number(float, "a number of seconds above 0", lambda value: value > 0)
FRACTION = _number(float, "a number above 0 and at most 1", lambda value: 0 < value <= 1)
HTTP_STATUS = _number(int, "an HTTP status from 400 to 599", lambda value: 400 <= value <= 599)
# 0 is as good as unset: SageMaker gives SM_NUM_GPUS=0 to a machine without GPUs.
DEGREE = ValueType("a whole number, or max", lambda text: "max" if text.lower() == "max" else COUNT.parse(text) or None)
LOG_LEVEL = choice("debug", "info", "warning", "error", "critical", warn="warning", trace="debug", fatal="critical")

MULTIPLIERS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def _tokens(text: str) -> Any:
    """As vLLM reads them: 32k is 32,000 and 32K is 32,768."""
    if text.lower() in ("-1", "auto", "none"):
        return None
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", text):
        text = str(int(Decimal(match[1]) * MULTIPLIERS[match[2]]))
    return POSITIVE.parse(text)


TOKENS = ValueType("a whole number, 1 or more, such as 4096 or 32k; or auto", _tokens)

FORMATS = ("json", "jsonlines", "sse", "none")


def _formatter(text: str) -> str:
    return text if text.isidentifier() and text.lower() not in FORMATS else choice(*FORMATS).parse(text)


FORMATTER = ValueType(f"one of {', '.join(FORMATS)}, or the name of a function", _formatter)


def _variables(text: str) -> dict[str, str]:
    pairs = [pair.strip().partition("=") for pair in text.split(",")]
    if not all(re.fullmatch(r"[\w.-]+", name) and separator and "\0" not in value for name, separator, value in pairs):
        raise ValueError(text)
    return {name: value for name, _, value in pairs}


VARIABLES = ValueType("a list such as A=1,B=2", _variables, free_text=True)


def _json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError(text)
    return value


JSON_OBJECT = ValueType("a JSON object", _json_object, free_text=True)
DEFAULT_IMAGES = 16


def _image_limit(text: str) -> Any:
    """vLLM's two forms, which may also limit videos and sound. No request holds those."""
    if text.isdecimal():
        return int(text)
    limits = _json_object(text) if text.startswith("{") else _variables(text)
    if limits.keys() - {"image", "video", "audio"}:
        raise ValueError(text)
    limit = limits.get("image", DEFAULT_IMAGES)
    return COUNT.parse(str(limit.get("count", DEFAULT_IMAGES) if isinstance(limit, dict) else limit))


IMAGE_LIMIT = ValueType('a limit such as image=4 or {"image": 4}', _image_limit, free_text=True)


def _devices(text: str) -> str:
    if text.lower().startswith("nc"):
        raise InvalidValue("name GPUs or cpu", "names Neuron cores, which are not supported")
    if not re.fullmatch(r"\*|(cpu|-1|(gpu)?\d+)(\s*;\s*(cpu|-1|(gpu)?\d+))*;?", text.lower()):
        raise InvalidValue("write `;` between devices") if "," in text else ValueError(text)
    return re.sub(r"\s", "", text.lower()).rstrip(";")


DEVICES = ValueType("*, or a list such as 0;1, gpu0 or cpu", _devices)


class Address(NamedTuple):
    scheme: str  # http, https or unix
    host: str  # or the socket's path
    port: int = 0

    def __str__(self) -> str:
        if self.scheme == "unix":
            return f"unix:{self.host}"
        return f"{self.scheme}://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"


def _address(text: str) -> Address:
    if text.startswith("unix:") and len(text) > len("unix:"):
        return Address("unix", re.sub(r"^unix:(//(?=/))?", "", text))
    url = urlsplit(text)
    if url.scheme not in ("http", "https") or not url.hostname or url.path not in ("", "/"):
        raise ValueError(text)
    return Address(url.scheme, url.hostname, (443 if url.scheme == "https" else 80) if url.port is None else url.port)


ADDRESS = ValueType("http://host:port, https://host:port or unix:/path", _address)


def _otlp_endpoint(text: str) -> str:
    url = urlsplit(text)
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
        raise ValueError(text)
    return url._replace(path=url.path.rstrip("/") or "/v1/traces").geturl()


OTLP_ENDPOINT = ValueType("the URL of an OTLP/HTTP receiver, such as http://localhost:4318", _otlp_endpoint)


class Rate(NamedTuple):
    events: int
    seconds: float

    def __str__(self) -> str:
        return f"{self.events}/PT{self.seconds:g}S"


def _rate(text: str) -> Rate:
    match = re.fullmatch(r"(\d+)(?:/P(?:(\d+)D)?(?:T(?:(\d+)H)?(?:(\d+)M)?(?:([\d.]+)S)?)?)?", text.upper())
    if not match:
        raise ValueError(text)
    units = zip(match.groups()[1:], (86400, 3600, 60, 1), strict=True)
    seconds = sum(float(amount or 0) * unit for amount, unit in units) if "/" in text else 60
    if not seconds:
        raise ValueError(text)
    return Rate(int(match[1]), seconds)


RATE = ValueType("a count per minute, or a count and a period such as 5/PT10S", _rate)


MB = 1_000_000
