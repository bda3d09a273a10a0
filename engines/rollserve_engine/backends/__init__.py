"""Back ends. Each is imported only when a model asks for it."""

import importlib
from collections.abc import Callable
from functools import partial

from ..generation.backend import Backend, LoadError, Report
from ..protocol.config import EngineConfig
from ..protocol.control import LoadProgress

DEFAULT = "rollserve_engine.backends.huggingface.backend:HuggingFaceBackend"
PETALS = "rollserve_engine.backends.petals.backend:PetalsBackend"


def import_backend(config: EngineConfig, report: Report) -> Callable[[], Backend]:
    """Import the back end that `config` asks for, and return a function that loads the model."""
    report(LoadProgress("importing the back end"))
    if config.deepspeed and not config.swarm:
        return _import_deepspeed(config, report)
    module_name, _, class_name = (config.backend_class or (PETALS if config.swarm else DEFAULT)).partition(":")
    try:
        backend_class = getattr(importlib.import_module(module_name), class_name)
    except (ImportError, AttributeError) as error:
        raise LoadError(f"cannot import the back end {module_name}:{class_name}: {error}") from error
    return partial(backend_class.load, config, report)


def _import_deepspeed(config: EngineConfig, report: Report) -> Callable[[], Backend]:
    from .deepspeed.group import open_store

    # First, so that the other ranks do their slow imports while we do ours.
    store = open_store(config, report)
    from .deepspeed.backend import DeepSpeedBackend

    return partial(DeepSpeedBackend.join, config, report, store)
