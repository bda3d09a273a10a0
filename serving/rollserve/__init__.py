"""The front end: HTTP, settings and the care of workers. It never imports torch.

`rollserve.serve` starts a server from Python.
"""

TYPE_CHECKING = False  # Every command imports this package, so it imports nothing, not even `typing`.
if TYPE_CHECKING:
    from .local.handle import LocalServer, StartError, serve

__all__ = ["LocalServer", "StartError", "serve"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .local import handle

    return getattr(handle, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
