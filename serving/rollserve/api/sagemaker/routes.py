"""What SageMaker asks of a container beside /ping and /invocations, and a stand-in for its gateway."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...errors import ChunkTimeout, ModelError, ModelNotFound, ServingError
from ...http.replies import server_json
from ...http.streaming import WRITTEN_AT_ONCE, ModelResponse
from ...models.model import Model
from ...models.registry import Registry
from ...models.store import model_name
from ..djl.routes import answer_invocation, read_submission
from ..submission import CUSTOM_ATTRIBUTES
from . import event_stream

MAX_PAYLOAD_MB = 6  # SageMaker's own default
RETURNED_HEADERS = (CUSTOM_ATTRIBUTES, "x-ignored-fields")


class RuntimeResponse(ModelResponse):
    """A container's answer as boto3 expects it: whole, or as a stream of events."""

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
                    starts = range(0, len(chunk), WRITTEN_AT_ONCE)
                    yield b"".join(event_stream.payload_part(chunk[at : at + WRITTEN_AT_ONCE]) for at in starts)
                else:
                    whole.append(chunk)
        if not self.streams:
            yield b"".join(whole)


class SageMakerApi:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._settings = registry.context.config.settings

    def routes(self) -> list[Route]:
        paths = ("/endpoints/{endpoint}/invocations", "/endpoints/{endpoint}/invocations-response-stream")
        return [
            Route("/execution-parameters", self.execution_parameters),
            *(Route(path, self.invoke, methods=["POST"]) for path in paths),
        ]

    async def execution_parameters(self, request: Request) -> Response:
        """Two payloads at a time, so that the batch stays full while one of them runs out."""
        size = min(MAX_PAYLOAD_MB, max(1, self._settings.max_request_size >> 20))
        return server_json({"MaxConcurrentTransforms": 2, "BatchStrategy": "MULTI_RECORD", "MaxPayloadInMB": size})

    def _choose(self, endpoint: str, target: str | None) -> Model:
        """An endpoint's name may have hyphens where a directory's name gave underscores. A lone model has any name."""
        names = {model.name for model in self._registry.models}
        wanted = target or endpoint
        for name in (wanted, model_name(wanted), model_name(wanted.removesuffix(".tar.gz"))):
            if name in names:
                return self._registry.choose(name)
        return self._registry.choose(names.pop() if len(names) == 1 and not target else wanted)

    async def invoke(self, request: Request) -> Response:
        if not self._settings.sagemaker_runtime:
            raise ModelNotFound("the routes under /endpoints are off; turn them on with sagemaker_runtime=true")
        submission = await read_submission(request, self._settings)
        properties = submission.properties
        properties["accept"] = properties.pop("x-amzn-sagemaker-accept", properties.get("accept", ""))
        target = properties.get("x-amzn-sagemaker-target-model") or properties.get("model_name")
        answer = await answer_invocation(
            self._choose(request.path_params["endpoint"], target), submission, self._settings
        )
        return RuntimeResponse(answer, streams=request.scope["path"].endswith("-stream"))
