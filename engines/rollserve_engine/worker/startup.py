"""Loads a back end, and says in words why one cannot be loaded."""

import gc
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ..protocol.config import EngineConfig
from ..protocol.control import LoadProgress
from .channel import Channel

if TYPE_CHECKING:
    from ..generation.backend import Backend

# Torch and transformers import these if they are installed, for 150 MB and seconds, and text generation needs none.
UNUSED_PACKAGES = ("triton", "scipy", "sklearn", "torchvision")


class LoadRefused(Exception):
    """The message gives the reason in full; no traceback is needed."""

    def __init__(self, message: str, *, out_of_memory: bool = False) -> None:
        super().__init__(message)
        self.out_of_memory = out_of_memory


def _hide(packages: Iterable[str]) -> None:
    for name in packages:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]


@contextmanager
def _long_lived() -> Iterator[None]:
    """Importing makes a million objects and little garbage. The collector would go over them again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def start_backend(channel: Channel, request: EngineConfig) -> "Backend":
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # Torch's idle threads would spin on our kernels' cores.
    others_code = request.handling or request.backend_class or request.trust_remote_code or request.swarm
    if request.device == "cpu" and not others_code:
        needs_accelerate = request.deepspeed or request.adapter_path or request.lora  # PEFT imports it.
        _hide(UNUSED_PACKAGES if needs_accelerate else (*UNUSED_PACKAGES, "accelerate"))
    channel.send([LoadProgress("importing torch")])
    try:
        with _long_lived():
            from ..backends import import_backend
            from ..generation.backend import LoadError
    except ImportError as error:
        raise LoadRefused(f"the worker's environment is incomplete: {error}") from error
    try:
        with _long_lived():
            load = import_backend(request, lambda progress: channel.send([progress]))
        backend = load()
        if request.chat_template:
            backend.tokenizer.use_chat_template(request.chat_template)
    except LoadError as error:
        raise LoadRefused(str(error)) from error
    return backend
