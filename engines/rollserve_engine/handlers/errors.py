"""How a handler's exception reaches its caller."""

from ..metadata.machine import is_out_of_memory
from ..schemas.request import InvalidRequest
from .djl.outputs import Output

OUT_OF_MEMORY = 507
BAD_INPUT = "invalid input"


def status_of(error: BaseException) -> int:
    return OUT_OF_MEMORY if is_out_of_memory(error) else 424


def describe(error: BaseException) -> str:
    """A bare key or an empty message would explain nothing."""
    text = str(error).encode(errors="replace").decode()
    return f"{type(error).__name__}: {text}".removesuffix(": ") if isinstance(error, KeyError) or not text else text


def failure_output(error: BaseException) -> Output:
    if isinstance(error, InvalidRequest):
        return Output().error(describe(error), message=BAD_INPUT)
    return Output().error(describe(error), status_of(error))


class HandlerError(Exception):
    """What the handler returned cannot be sent. The message says all, so no traceback is needed."""

    status = 424


class BatchMismatch(HandlerError):
    status = 500
