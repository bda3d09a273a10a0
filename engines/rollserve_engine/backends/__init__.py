"""Back ends. Each is imported only when a model asks for it."""

import importlib

from ..generation.backend import Backend, LoadError, Report
from ..protocol.messages import Load, LoadProgress

DEFAULT = "rollserve_engine.backends.huggingface.backend:HuggingFaceBackend"


def load_backend(request: Load, report: Report) -> Backend:
    report(LoadProgress("importing the back end"))
    module_name, _, class_name = (request.backend_class or DEFAULT).partition(":")
    try:
        backend_class = getattr(importlib.import_module(module_name), class_name)
    except (ImportError, AttributeError) as error:
        raise LoadError(f"cannot import the back end {module_name}:{class_name}: {error}") from error
    backend: Backend = backend_class.load(request, report)
    return backend
