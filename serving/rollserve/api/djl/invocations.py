"""A request to /invocations or its like, whose body may be JSON, text or a form, in DJL's schema or OpenAI's."""

from functools import partial

from starlette.requests import Request

from rollserve_engine.schemas.body import decode_body
from rollserve_engine.schemas.lmi import FORMATTERS
from rollserve_engine.schemas.rendering import Renderer

from ...config.settings.model import ModelSettings
from ...config.settings.server import ServerSettings
from ...http.body import MULTIPART, Body
from ...http.bounded_json import bounded_loads, run_parser
from ...http.context import context_of
from ...http.responses import ModelResponse
from ...models.model import Model
from ...planning.mode import async_style
from ..inference import InferenceRequest, new_seed, properties_of, submit
from ..openai.parsing import parse_openai
from ..selection import ADAPTER_FIELD
from .parsing import (
    FormatSettings,
    parse,
)

MODEL_FIELDS = ("model_name", "model_version")  # of a query or a form


class DjlBody(Body):
    """Beside JSON, DJL takes plain text, a form with `inputs`, and JSON in a form's field."""

    async def _parse(self) -> object:
        form, data = {name: value for name, value in self.form if name not in MODEL_FIELDS}, self.data
        if form and (self.media_type == MULTIPART or "data" in form):
            data = form.get("data") or next(iter(form.values()))
        return await run_parser(len(self.data), partial(decode_body, data, self.content_type, form, bounded_loads))


async def read_request(request: Request, settings: ServerSettings) -> InferenceRequest:
    properties = properties_of(request, settings)
    body = await DjlBody.read(request, settings.max_request_size)
    return InferenceRequest(body, context_of(request.scope), properties, request.query_params.multi_items())


async def submit_any(model: Model, inference: InferenceRequest) -> ModelResponse:
    return await submit(model, inference, partial(_parse_any, model, inference), skip_formatters=False)


def _parse_any(model: Model, inference: InferenceRequest, document: object) -> Renderer:
    """As in DJL, the body's keys choose its schema: `messages` and `prompt` are OpenAI's."""
    accept, settings = inference.properties.get("accept", ""), _format_settings(model.settings)
    if isinstance(document, dict) and document.get("inputs") is None and document.keys() & {"messages", "prompt"}:
        events = "text/event-stream" in accept or settings.output_formatter == "sse"
        renderer = parse_openai(model, document, is_chat="messages" in document, json_lines=not events)
    else:
        renderer = parse(document, accept, settings, new_seed())
    renderer.request.ignored += [name for name, _ in inference.query if name not in (*MODEL_FIELDS, ADAPTER_FIELD)]
    return renderer


def _format_settings(settings: ModelSettings) -> FormatSettings:
    formatter = settings.output_formatter if settings.output_formatter in FORMATTERS else None
    return FormatSettings(formatter, settings.enable_streaming, settings.tgi_compat, async_style(settings))
