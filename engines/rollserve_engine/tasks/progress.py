"""How a long task tells its worker that it is getting on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_listener: ContextVar[Callable[[bool], None] | None] = ContextVar("progress", default=None)


def report_progress(may_yield: bool = True) -> None:
    """Call it between forwards. It raises a BaseException if nobody waits for the result any more.

    With `may_yield`, other requests may use the model and the tokenizer before it returns.
    """
    if listener := _listener.get():
        listener(may_yield)


@contextmanager
def progress_reported_to(listener: Callable[[bool], None]) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
