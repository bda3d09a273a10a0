"""OpenTelemetry traces: a span for each inference request, and beneath it one for each phase of its generation.

Spans are written when a request ends, from the times that it has kept, so that tracing adds nothing to a token's cost.
No text is exported, and so no error's message, which may quote the request.
"""

import time
from http import HTTPMethod
from importlib import metadata

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.types import AttributeValue
from starlette.datastructures import Headers
from starlette.types import Scope

from rollserve_engine.protocol.generate import ChatPrompt

from ..errors import BadRequest, ClientFault
from ..routing.request import Request
from .context import RequestContext

NAME = "rollserve"

Attributes = dict[str, AttributeValue | None]


class Tracing:
    def __init__(self, endpoint: str) -> None:
        own = Resource.create({SERVICE_NAME: NAME, SERVICE_VERSION: metadata.version(NAME)})
        # Merged last, so that OTEL_SERVICE_NAME wins.
        self._provider = TracerProvider(resource=own.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
        self._tracer = self._provider.get_tracer(NAME)

    def close(self) -> None:
        """Blocks until the last spans are sent."""
        self._provider.shutdown()

    def record(self, scope: Scope, context: RequestContext, started: float) -> None:
        """`started` is by the monotonic clock, as a request's times are."""
        ended = time.monotonic()
        offset = time.time() - ended

        def nanoseconds(moment: float) -> int:
            return int((moment + offset) * 1e9)

        attributes = _http_attributes(scope, context)
        if context.generation:
            attributes |= _generation_attributes(context.generation, context)
        elif context.model and scope["path"].endswith(("/embeddings", "/embed")):
            attributes["gen_ai.operation.name"] = "embeddings"
        operation = attributes.get("gen_ai.operation.name")
        name = (
            (operation, context.model) if operation else (attributes["http.request.method"], attributes["http.route"])
        )
        span = self._tracer.start_span(
            " ".join(str(part) for part in name if part),
            TraceContextTextMapPropagator().extract(Headers(scope=scope)),
            SpanKind.SERVER,
            {key: value for key, value in attributes.items() if value is not None},
            start_time=nanoseconds(started),
        )
        # By the conventions a client's mistake is not an error.
        if context.error and not isinstance(context.error, BadRequest | ClientFault):
            span.set_status(StatusCode.ERROR)
        for phase, start, end in _phases(context.generation, ended) if context.generation else ():
            child = self._tracer.start_span(phase, set_span_in_context(span), start_time=nanoseconds(start))
            child.end(nanoseconds(end))
        span.end(nanoseconds(ended))


def _http_attributes(scope: Scope, context: RequestContext) -> Attributes:
    return {
        "http.request.method": scope["method"] if scope["method"] in HTTPMethod.__members__ else "_OTHER",
        "http.route": getattr(scope.get("route"), "path", None),
        "http.response.status_code": context.status,
        "url.scheme": scope["scheme"],
        "error.type": context.error and type(context.error).__name__,
        "gen_ai.provider.name": context.model and NAME,
        "gen_ai.request.model": context.model,
        "gen_ai.usage.input_tokens": context.prompt_tokens if context.is_tokenized else None,
        "rollserve.request.id": context.id,
        "rollserve.key": context.key_name,
    }


def _generation_attributes(request: Request, context: RequestContext) -> Attributes:
    generation, parameters, stats = request.generation, request.generation.parameters, request.stats
    return {
        "gen_ai.operation.name": "chat" if isinstance(generation.prompts[0], ChatPrompt) else "text_completion",
        "gen_ai.request.temperature": float(parameters.temperature),
        "gen_ai.request.top_p": float(parameters.top_p),
        "gen_ai.request.choice.count": generation.copies,
        "gen_ai.response.finish_reasons": stats.finish_reasons,
        "gen_ai.response.time_to_first_chunk": stats.first_token and stats.first_token - request.arrived,
        "gen_ai.usage.cache_read.input_tokens": context.cached_tokens,
        "gen_ai.usage.output_tokens": context.tokens,
        "rollserve.resumptions": stats.resumptions,
    }


def _phases(request: Request, now: float) -> list[tuple[str, float, float]]:
    """Those that were reached. The last one lasts until the request's end, whatever ended it."""
    stats = request.stats
    starts = {"queue": request.arrived, "prefill": stats.first_scheduled, "decode": stats.first_token}
    reached = {phase: start for phase, start in starts.items() if start}
    ends = [*list(reached.values())[1:], stats.ended or now]
    return [(phase, start, end) for (phase, start), end in zip(reached.items(), ends, strict=True)]
