"""Calls transformers' `from_pretrained`, and puts its failures into words."""

from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError

from ..generation.backend import LoadError


def read_pretrained(what: str, auto_class: Any, location: Path | str, **options: Any) -> Any:
    try:
        return auto_class.from_pretrained(location, **options)
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        if "trust_remote_code" in str(error):
            raise LoadError("the model runs code of its own; allow that with option.trust_remote_code=true") from error
        first_line = str(error).strip().partition("\n")[0]
        raise LoadError(f"cannot read {what} in {location}: {first_line}") from error


def read_tokenizer(location: Path | str, **options: Any) -> Any:
    tokenizer = read_pretrained("the tokenizer", transformers.AutoTokenizer, location, **options)
    # With no tokenizer files, transformers builds an empty one without a word.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise LoadError(f"{location} has no tokenizer: add tokenizer.json or the vocabulary files")
    return tokenizer
