"""The properties of a warm-up call that bear on a task. A user's handler may have set them, so they are checked."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from ..generation.backend import LoadError
from ..metadata.tasks import TASK_ALIASES

log = logging.getLogger("rollserve.tasks")

DTYPES = {
    **dict.fromkeys(("auto", "int8", "int4", "fp8")),  # The front end has warned that these are not quantized.
    **dict.fromkeys(("fp32", "float32", "float"), torch.float32),
    **dict.fromkeys(("fp16", "float16", "half"), torch.float16),
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
}
TRUE, FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0", "")
QUOTED = re.compile(r"""(["'])((?:\\.|(?!\1)[^\\])*)\1""")


@dataclass(frozen=True)
class Settings:
    model_id: str
    adapter_path: str | None
    revision: str | None
    trust_remote_code: bool
    task: str | None
    device_map: str
    dtype: torch.dtype | str
    may_round: bool  # no type was asked for
    streams: bool
    streams_prompt: bool
    stop_patterns: tuple[re.Pattern[str], ...]
    async_mode: bool
    pooling: str | None
    normalize: bool | None

    @classmethod
    def read(cls, properties: Mapping[str, Any]) -> Self:
        def text(name: str) -> str:
            value = properties.get(name)
            return "" if value is None else str(value).strip()

        def word(name: str) -> str:
            return text(name).lower()

        if not (model_id := text("model_id") or text("model_dir")):
            raise LoadError("no model is named: set option.model_id")
        device_map = _device_map(text("device_id"), word("tensor_parallel_degree"))
        return cls(
            model_id=model_id,
            adapter_path=text("adapter_path") or None,
            revision=text("revision") or None,
            trust_remote_code=word("trust_remote_code") in TRUE,
            task=TASK_ALIASES.get(word("task"), word("task")) or None,
            device_map=device_map,
            dtype=_dtype(word("dtype").removeprefix("torch.") or "auto", device_map),
            may_round=word("dtype") in ("", "auto"),
            streams=word("enable_streaming") not in FALSE,
            streams_prompt=word("enable_streaming") == "huggingface",
            stop_patterns=_stop_patterns(text("stop_sequence")),
            async_mode=word("async_mode") in TRUE or text("entryPoint").endswith("_async_service"),
            pooling=word("pooling") or None,
            normalize=word("normalize") in TRUE if word("normalize") else None,
        )


def _device_map(device_id: str, degree: str) -> str:
    if not device_id.isdecimal():
        return "cpu"
    if not torch.cuda.is_available():
        raise LoadError(f"the worker was placed on GPU {device_id}, but torch sees no GPU")
    return f"cuda:{device_id}" if degree in ("", "0", "1") else "auto"


def _dtype(name: str, device_map: str) -> torch.dtype | str:
    if name not in DTYPES:
        raise LoadError(f"option.dtype must be auto, fp32, fp16 or bf16 in plain mode, not {name!r}")
    # transformers computes in the weights' type, and most processors are slow at 16-bit arithmetic.
    return DTYPES[name] or (torch.float32 if device_map == "cpu" else "auto")


def _stop_patterns(text: str) -> tuple[re.Pattern[str], ...]:
    """A list of quoted regular expressions, or a bare one. It is not read as JSON, which has no `\\d`."""
    listed = re.fullmatch(r"\[[\s,]*\]", QUOTED.sub("", text))
    entries = [match[2] for match in QUOTED.finditer(text)] if listed else [text] if text else []
    try:
        patterns = tuple(map(re.compile, entries))
    except re.error as error:
        raise LoadError(f"option.stop_sequence: {error.pattern!r} is not a regular expression: {error}") from None
    for pattern in patterns:
        if pattern.search(""):
            raise LoadError(f"option.stop_sequence: {pattern.pattern!r} matches the empty text, so nothing would run")
    return patterns
