"""What can go wrong with a request. Each class says whose fault it is, and maps to one status."""

from typing import ClassVar


class Problem(Exception):
    """An error whose parts are kept apart, so that the planner can make a finding of it."""

    def __init__(self, problem: str, fix: str | None = None, *, setting: str = "", origin: str = "") -> None:
        """`setting` is the attribute whose value is to blame. `origin` is a file and line that is no setting's."""
        super().__init__((f"{origin}: " if origin else "") + problem + (f"; {fix}" if fix else ""))
        self.problem, self.fix, self.setting, self.origin = problem, fix, setting, origin


class ServingError(Exception):
    status: ClassVar[int] = 500
    type: ClassVar[str] = "EngineException"  # DJL's clients know errors by Java's class names
    status_setting: ClassVar[str | None] = "server_error_http_code"  # the server key that overrides the status


class BadRequest(ServingError):
    status, type, status_setting = 400, "BadRequestException", "bad_request_http_code"


class ClientFault(ServingError):
    """A client's mistake with a status of its own."""

    type, status_setting = "BadRequestException", None


class Unauthorized(ClientFault):
    status, type = 401, "UnauthorizedException"


class Forbidden(ClientFault):
    status, type = 403, "ForbiddenException"


class ModelNotFound(ClientFault):
    status, type = 404, "ModelNotFoundException"


class RouteNotFound(ClientFault):
    status, type = 404, "ResourceNotFoundException"


class MethodNotAllowed(ClientFault):
    status, type = 405, "MethodNotAllowedException"


class Conflict(ClientFault):
    status = 409


class TooLarge(ClientFault):
    status = 413


class UnsupportedEncoding(ClientFault):
    status = 415


class RateLimited(ClientFault):
    status, type = 429, "ThrottlingException"

    def __init__(self, problem: str, limit: str, retry_after: int) -> None:
        super().__init__(f"{problem} ({limit}); try again in {retry_after} s")
        self.limit, self.retry_after = limit, retry_after


class InvalidInput(ClientFault):
    """A generation request that the model cannot take."""

    status = 424

    def __init__(self, message: str, parameter: str | None = None) -> None:
        super().__init__(message)
        self.parameter = parameter


class ContextLengthExceeded(InvalidInput):
    pass


class SlowReader(ClientFault):
    status = 408


class GenerationFailed(ServingError):
    status, status_setting = 424, None


class ModelError(ClientFault):
    """A handler's own error reply, on its way through the stand-in for SageMaker's gateway."""

    status = 424

    def __init__(self, original_status: int, body: str) -> None:
        super().__init__(body)
        self.original_status = original_status


class LoadFailed(ServingError, Problem):
    pass


class OutOfMemory(LoadFailed):
    status, type, status_setting = 507, "WlmOutOfMemoryException", None


class Shortage(LoadFailed):
    """The machine has run out of file descriptors, processes or memory, which may pass."""


class NotSaved(ServingError):
    """A change is in force, but `state_dir` could not be written."""

    status, type, status_setting = 507, "IOException", None


class Unavailable(ServingError):
    status, type, status_setting = 503, "WlmException", "wlm_error_http_code"


class QueueFull(Unavailable):
    type, status_setting = "WlmCapacityException", "throttle_error_http_code"


class TooManyPrompts(QueueFull):
    """One request has more than would fit an empty queue, so waiting cannot help."""


class QueueTimeout(Unavailable):
    pass


class ChunkTimeout(ServingError):
    status, type, status_setting = 504, "TimeoutException", None


class ClientLeft(ClientFault):
    status = 499  # never sent; it is for logs and metrics

    def __init__(self) -> None:
        super().__init__("the client closed the connection")


class NothingThere(LoadFailed):
    status, type, status_setting = ModelNotFound.status, ModelNotFound.type, None


class NotAllowed(LoadFailed):
    status, type, status_setting = Forbidden.status, Forbidden.type, None


class BadSettings(LoadFailed):
    status, type, status_setting = BadRequest.status, BadRequest.type, BadRequest.status_setting
