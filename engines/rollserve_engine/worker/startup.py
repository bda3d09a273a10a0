"""Loads a back end, and says in words why one cannot be loaded."""

import importlib
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from ..imports import gc_paused
from ..metadata.machine import is_out_of_memory
from ..protocol.base import Message
from ..protocol.config import EngineConfig
from ..protocol.control import PACKING, LoadProgress
from ..storage.fingerprints import software_digest
from .channel import Channel
from .process import release_unused_pages

if TYPE_CHECKING:
    from ..generation.backend import Backend

# Torch and transformers import these if they are installed, for 150 MB and seconds, and text generation needs none.
UNUSED_PACKAGES = ("triton", "scipy", "sklearn", "torchvision")


class StartupError(Exception):
    """The message gives the reason in full; no traceback is needed."""

    def __init__(self, message: str, *, out_of_memory: bool = False) -> None:
        super().__init__(message)
        self.out_of_memory = out_of_memory


def _report(channel: Channel, message: Message) -> None:
    channel.send([message])
    if isinstance(message, LoadProgress) and message.phase == PACKING:
        # What the imports and transformers' forward have touched would add to the peak. So would the heap's holes.
        release_unused_pages(libraries=message.done == 0)


def _before_imports(hidden: Iterable[str]) -> None:
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # Torch's idle threads would spin on our kernels' cores.
    for name in hidden:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]  # as if it were not installed


def preload() -> None:
    """All that a load from the packed cache imports. It is for a model that `runs_only_our_code`."""
    _before_imports(UNUSED_PACKAGES)
    with suppress(ImportError), gc_paused():  # The load will say what is missing.
        for name in ("backends.huggingface.backend", "backends.huggingface.cached_load", "worker.loop"):
            importlib.import_module(f"rollserve_engine.{name}")
        software_digest()


def start_backend(channel: Channel, config: EngineConfig) -> "Backend":
    needs_accelerate = config.deepspeed or config.adapter_path or config.lora  # PEFT imports it.
    unused = UNUSED_PACKAGES if needs_accelerate else (*UNUSED_PACKAGES, "accelerate")
    _before_imports(unused if config.runs_only_our_code else ())
    channel.send([LoadProgress("importing torch")])
    try:
        with gc_paused():
            from ..backends import import_backend
            from ..generation.backend import LoadError
    except ImportError as error:
        raise StartupError(f"the worker's environment is incomplete: {error}") from error
    try:
        with gc_paused():
            load = import_backend(config, partial(_report, channel))
        backend = load()
        if config.chat_template:
            backend.tokenizer.use_chat_template(config.chat_template)
        backend.tokenizer.content_format = config.chat_template_content_format
    except LoadError as error:
        raise StartupError(str(error), out_of_memory=is_out_of_memory(error)) from error
    return backend
