"""What SageMaker asks of a container beside /ping and /invocations, and a stand-in for its gateway."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...errors import (
    ChunkTimeout,
    ModelError,
    ModelNotFound,
    RateLimited,
    RouteNotFound,
    ServingError,
    TooLarge,
    Unauthorized,
)
from ...http.connection import StatusWithReason
from ...http.guards import bearer_token
from ...http.responses import WRITE_SIZE, ModelResponse, compact_json_response, json_response
from ...models.model import Model
from ...models.store import model_name
from ..dialect import Dialect
from ..djl.parsing import read_request
from ..djl.routes import DjlApi, invoke_model
from ..djl.sessions import CLOSED_HEADER
from ..inference import CUSTOM_ATTRIBUTES
from ..sessions import SESSION_HEADER
from . import event_stream

INVOKE_PATH = "/endpoints/{endpoint}/invocations"
MAX_PAYLOAD_MB = 6  # SageMaker's own default
RETURNED_HEADERS = (CUSTOM_ATTRIBUTES, "x-ignored-fields", CLOSED_HEADER)


class RuntimeResponse(ModelResponse):
    """A container's response as boto3 expects it: whole, or as a stream of events."""

    def __init__(self, inner: ModelResponse, streams: bool) -> None:
        super().__init__(inner.context)
        self._inner, self.streams = inner, streams

    def cancel(self, error: ServingError) -> None:
        self._inner.cancel(error)

    def _take_headers(self, first: bytes) -> None:
        if self._inner.status_code >= 400:
            raise ModelError(self._inner.status_code, first.decode(errors="replace"))
        given = dict(self._inner.raw_headers)
        content_type = given.get(b"content-type", b"application/octet-stream")
        self.raw_headers = [
            (b"content-type", b"application/vnd.amazon.eventstream" if self.streams else content_type),
            (b"x-amzn-sagemaker-content-type", content_type),
            (b"x-amzn-invoked-production-variant", b"AllTraffic"),
            *((name, given[name]) for name in map(str.encode, RETURNED_HEADERS) if name in given),
        ]
        if opened := given.get(SESSION_HEADER.encode()):
            self.raw_headers.append((b"x-amzn-sagemaker-new-session-id", opened))

    async def chunks(self) -> AsyncGenerator[bytes]:
        whole = []
        async with aclosing(self._inner.chunks()) as chunks:
            async for chunk in chunks:
                if not self.raw_headers:
                    self._take_headers(chunk)
                error = self.context.error
                if error and not self.streams:
                    raise error
                if error:  # Line readers pass over an error record in silence; boto3 raises this.
                    code = "ModelInvocationTimeExceeded" if isinstance(error, ChunkTimeout) else "StreamBroken"
                    yield event_stream.stream_error(str(error), code)
                elif self.streams:
                    starts = range(0, len(chunk), WRITE_SIZE)
                    yield b"".join(event_stream.payload_part(chunk[at : at + WRITE_SIZE]) for at in starts)
                else:
                    whole.append(chunk)
        if not self.streams:
            yield b"".join(whole)


class SageMakerApi(Dialect):
    paths = ("/endpoints/*",)
    request_id_headers = ("x-amzn-sagemaker-inference-id",)
    key_hint = ", or that key as the AWS access key id"

    def routes(self) -> list[Route]:
        runtime = [
            Route(path, self.invoke, methods=["POST"]) for path in (INVOKE_PATH, f"{INVOKE_PATH}-response-stream")
        ]
        return [Route("/execution-parameters", self.execution_parameters), *runtime]

    @staticmethod
    def read_key(headers: Headers) -> str:
        """AWS's clients cannot send a bearer token, so the access key id is the key. The signature is not checked."""
        scheme, found, credential = headers.get("authorization", "").partition(" Credential=")
        if found and scheme == "AWS4-HMAC-SHA256":
            return credential.rpartition("/aws4_request")[0].rsplit("/", 3)[0]  # KEY/date/region/service
        return bearer_token(headers)

    @staticmethod
    def render_error(error: ServingError, status: int, message: str) -> Response:
        """boto3 picks the exception's class by a header."""
        if isinstance(error, ModelNotFound | RouteNotFound | TooLarge | Unauthorized):
            kind = "AccessDeniedException" if isinstance(error, Unauthorized) else "ValidationError"
            response = compact_json_response({"Message": message}, 403 if isinstance(error, Unauthorized) else 400)
        elif isinstance(error, RateLimited):
            kind, response = error.type, compact_json_response({"Message": message}, status)
        else:
            if isinstance(error, ModelError):
                status, original = error.original_status, message
            else:
                original = bytes(DjlApi.render_error(error, status, message).body).decode()
            side = "client" if status < 500 else "server"
            summary = f'Received {side} error ({status}) from primary with message "{original.strip()}".'
            document = {"Message": summary, "OriginalStatusCode": status, "OriginalMessage": original}
            kind, response = "ModelError", compact_json_response(document, 424)
        response.headers["x-amzn-errortype"] = kind
        response.status_code = StatusWithReason(response.status_code, message)  # LiteLLM drops the body.
        return response

    async def execution_parameters(self, request: Request) -> Response:
        """Two payloads at a time, so that the batch stays full while one of them runs out."""
        size = min(MAX_PAYLOAD_MB, max(1, self.settings.max_request_size >> 20))
        return json_response({"MaxConcurrentTransforms": 2, "BatchStrategy": "MULTI_RECORD", "MaxPayloadInMB": size})

    def _choose(self, endpoint: str, target: str | None) -> Model:
        """An endpoint's name may have hyphens where a directory's name gave underscores. A lone model has any name."""
        names = {model.name for model in self.registry.models}
        wanted = target or endpoint
        for name in (wanted, model_name(wanted), model_name(wanted.removesuffix(".tar.gz"))):
            if name in names:
                return self.registry.choose(name)
        return self.registry.choose(names.pop() if len(names) == 1 and not target else wanted)

    async def invoke(self, request: Request) -> Response:
        if not self.settings.sagemaker_runtime:
            raise ModelNotFound("the routes under /endpoints are off; turn them on with sagemaker_runtime=true")
        inference = await read_request(request, self.settings)
        properties = inference.properties
        properties["accept"] = properties.pop("x-amzn-sagemaker-accept", properties.get("accept", ""))
        target = properties.get("x-amzn-sagemaker-target-model") or properties.get("model_name")
        response = await invoke_model(self._choose(request.path_params["endpoint"], target), inference, self.settings)
        return RuntimeResponse(response, streams=request.scope["path"].endswith("-stream"))
