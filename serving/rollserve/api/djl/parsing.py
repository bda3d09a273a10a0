"""Reads DJL's requests, above all `{"inputs": ..., "parameters": {...}}`, and chooses the response's format."""

from dataclasses import dataclass, replace
from functools import partial

from starlette.requests import Request

from rollserve_engine.protocol.generate import FieldNames, Prompt
from rollserve_engine.schemas.body import decode_body
from rollserve_engine.schemas.constraints import read_constraint
from rollserve_engine.schemas.fields import Fields, checked_text, show
from rollserve_engine.schemas.parameters import LENGTH_FIELDS, MAX_ALTERNATIVES, NO_LENGTH, read_rolling_parameters
from rollserve_engine.schemas.rendering import OUTPUT_FORMATTERS, Renderer
from rollserve_engine.schemas.request import MAX_INPUTS, GenerationRequest, InvalidRequest
from rollserve_engine.schemas.unsupported import refuse_unread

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
from .renderers import BY_FORMATTER, JsonRenderer, ResponseOptions

DEFAULT_MAX_NEW_TOKENS = 30
MODEL_FIELDS = ("model_name", "model_version")  # of a query or a form


@dataclass(frozen=True)
class FormatSettings:
    """The model's settings for the format of a response."""

    output_formatter: str | None = None
    enable_streaming: bool = False
    tgi_compat: bool = False
    async_mode: bool = False


def choose_stream(asked: str | None, stream: bool | None, accept: str, model: FormatSettings) -> str | None:
    """The format in which to stream, or None for one buffered document. The first rule that matches decides."""
    accept = accept.strip().lower()
    if asked:
        return asked if asked != "json" or stream else None
    if stream is False:
        return None
    if model.output_formatter in ("jsonlines", "sse", "none"):
        return model.output_formatter
    if model.output_formatter == "json":
        return "json" if stream or model.enable_streaming else None
    if stream:
        return "sse" if model.tgi_compat or "text/event-stream" in accept else "jsonlines"
    if model.enable_streaming and accept != "application/json":
        return "jsonlines"
    return None


def read_generation_request(body: Fields, fallback_seed: int, default_length: int) -> tuple[GenerationRequest, Fields]:
    """The request, and its `parameters`, of which those about the response's format are still unread."""
    body.refuse("adapters")
    prompts = _read_inputs(body)
    fields = body.nested("parameters")
    fields.refuse("adapter_id")
    length = fields.integer(*LENGTH_FIELDS, minimum=1, unset=NO_LENGTH)
    parameters, seed_given = read_rolling_parameters(
        fields, length or default_length, _read_temperature(fields), fallback_seed
    )
    parameters.max_tokens_given = length is not None
    parameters.constraint = read_constraint(fields, body)
    parameters.alternatives = fields.integer("top_n_tokens", minimum=0, maximum=MAX_ALTERNATIVES) or None
    parameters.score_prompt = bool(fields.flag("decoder_input_details"))
    names = FieldNames(fields.find(*LENGTH_FIELDS)[0], fields.find("truncate", "truncate_prompt_tokens")[0])
    return GenerationRequest(prompts, parameters, seed_given, names=names), fields


def ignored_fields(body: Fields, parameters: Fields) -> list[str]:
    """Once all else is read: the fields that have no effect. Raises for one that should have had."""
    refuse_unread(parameters)
    return body.unread() + parameters.unread()


def parse(document: object, accept: str, model: FormatSettings, fallback_seed: int) -> Renderer:
    """The renderer of the response, which holds the validated request."""
    body = Fields("the body", document)
    request, fields = read_generation_request(body, fallback_seed, DEFAULT_MAX_NEW_TOKENS)
    parameters = request.parameters
    logprobs, prompt_logprobs = _read_logprobs(fields, "logprobs"), _read_logprobs(fields, "prompt_logprobs")
    top_tokens = max(parameters.alternatives or 0, logprobs or 0)
    parameters.alternatives = max(top_tokens, prompt_logprobs or 0) or None
    if prompt_logprobs is not None:
        parameters.score_prompt, request.names.score_prompt = True, "prompt_logprobs"
    copies, sequences = _read_copies(fields)
    request = replace(request, copies=copies)
    details = fields.flag("details")
    implied = model.tgi_compat or parameters.score_prompt or bool(top_tokens) or logprobs is not None or sequences > 1
    full_text = bool(fields.flag("return_full_text"))
    options = ResponseOptions(implied if details is None else details, full_text, model.tgi_compat, model.async_mode)
    options = replace(options, top_tokens=top_tokens, prompt_top_tokens=prompt_logprobs or 0, sequences=sequences)

    formatter = fields.text("output_formatter")
    if formatter is not None and formatter not in OUTPUT_FORMATTERS:
        raise InvalidRequest(f"`output_formatter` must be one of {', '.join(OUTPUT_FORMATTERS)}, not {show(formatter)}")
    outer, inner = body.flag("stream"), fields.flag("stream")
    stream = choose_stream(formatter, inner if outer is None else outer, accept, model)

    request.ignored = ignored_fields(body, fields)
    if stream and copies > 1:
        name = "n" if fields.integer("n") == copies else "best_of"
        raise InvalidRequest(
            f'`{name}` above 1 cannot be streamed: the best text is known last; send "stream": false', name
        )
    # Several texts cannot grow side by side in one document.
    if stream is None or (stream in ("json", "none") and len(request.prompts) > 1):
        return JsonRenderer(request, options)
    return BY_FORMATTER[stream](request, options)


def _read_logprobs(fields: Fields, name: str) -> int | None:
    """How many of the likeliest tokens to list. True, as a chat has it, asks only for each token's own score."""
    if isinstance(value := fields.find(name)[1], bool):
        return 0 if value else None
    return fields.integer(name, minimum=0, maximum=MAX_ALTERNATIVES)


def _read_copies(fields: Fields) -> tuple[int, int]:
    """How many texts to generate for each prompt, and how many of the best to send."""
    n, best_of = (fields.integer(name, minimum=0, maximum=MAX_INPUTS) for name in ("n", "best_of"))
    copies = max(n or 1, best_of or 1)
    return copies, n or copies


def _read_inputs(body: Fields) -> list[Prompt]:
    inputs = body.find("inputs")[1]
    if inputs is None:
        raise InvalidRequest(
            'the body has no `inputs`, as in {"inputs": "Hello"}, nor `messages` or `prompt`', "inputs"
        )
    if not isinstance(inputs, list):
        return [checked_text("inputs", inputs)]
    if not inputs:
        raise InvalidRequest("`inputs` is an empty list", "inputs")
    return [checked_text(f"inputs[{index}]", text) for index, text in enumerate(inputs)]


def _read_temperature(fields: Fields) -> float:
    do_sample = fields.flag("do_sample")
    temperature = fields.number("temperature", 1.0 if do_sample else 0.0)
    return 0.0 if do_sample is False else temperature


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
    return await submit(model, inference, partial(_parse_any, model, inference), strict=False)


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
    formatter = settings.output_formatter if settings.output_formatter in OUTPUT_FORMATTERS else None
    return FormatSettings(formatter, settings.enable_streaming, settings.tgi_compat, async_style(settings))
