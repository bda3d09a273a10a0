"""Back ends. Each is imported only when a model asks for it."""

import importlib
from importlib.util import find_spec

from ..generation.backend import Backend, LoadError, Report
from ..protocol.messages import Load, LoadProgress

DEFAULT = "rollserve_engine.backends.huggingface.backend:HuggingFaceBackend"
PETALS = "rollserve_engine.backends.petals.backend:PetalsBackend"


def load_backend(request: Load, report: Report) -> Backend:
    report(LoadProgress("importing the back end"))
    if request.deepspeed and not request.swarm:
        return _load_deepspeed(request, report)
    module_name, _, class_name = (request.backend_class or (PETALS if request.swarm else DEFAULT)).partition(":")
    try:
        backend_class = getattr(importlib.import_module(module_name), class_name)
    except (ImportError, AttributeError) as error:
        raise LoadError(f"cannot import the back end {module_name}:{class_name}: {error}") from error
    backend: Backend = backend_class.load(request, report)
    return backend


def _load_deepspeed(request: Load, report: Report) -> Backend:
    if not find_spec("deepspeed"):
        raise LoadError(
            "this model asks for DeepSpeed, which is not installed; "
            'in the folder of rollserve, run: pip install ".[deepspeed]"'
        )
    from .deepspeed.group import open_store

    # First, so that the other ranks do their slow imports while we do ours.
    store = open_store(request, report)
    from .deepspeed.backend import DeepSpeedBackend

    return DeepSpeedBackend(request, report, store)
