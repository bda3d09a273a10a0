"""DJL's generation request, `{"inputs": ..., "parameters": {...}}`, and the choice of its response's format."""

from dataclasses import dataclass

from rollserve_engine.protocol.generate import Prompt
from rollserve_engine.schemas.constraints import read_constraint
from rollserve_engine.schemas.fields import Fields, checked_text, show
from rollserve_engine.schemas.lmi import FORMATTERS
from rollserve_engine.schemas.parameters import MAX_ALTERNATIVES, read_parameters
from rollserve_engine.schemas.rendering import Renderer
from rollserve_engine.schemas.request import GenerationRequest, InvalidRequest

from .renderers import (
    DjlRenderer,
    JsonLinesRenderer,
    JsonRenderer,
    JsonStreamRenderer,
    ResponseOptions,
    SseRenderer,
    TextRenderer,
)

DEFAULT_MAX_NEW_TOKENS = 30
STREAM_RENDERERS: dict[str, type[DjlRenderer]] = {
    "none": TextRenderer,
    "json": JsonStreamRenderer,
    "jsonlines": JsonLinesRenderer,
    "sse": SseRenderer,
}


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
    fields.refuse("n", "best_of", "num_beams", "num_return_sequences", unless=1)
    fields.refuse("adapter_id")
    max_new_tokens = fields.integer("max_new_tokens", "max_tokens", minimum=1) or default_length
    parameters, seed_given = read_parameters(fields, max_new_tokens, _read_temperature(fields), fallback_seed)
    parameters.constraint = read_constraint(fields, body)
    parameters.alternatives = fields.integer("top_n_tokens", minimum=0, maximum=MAX_ALTERNATIVES) or None
    parameters.score_prompt = bool(fields.flag("decoder_input_details"))
    return GenerationRequest(prompts, parameters, seed_given), fields


def parse(document: object, accept: str, model: FormatSettings, fallback_seed: int) -> Renderer:
    """The renderer of the response, which holds the validated request."""
    body = Fields("the body", document)
    request, fields = read_generation_request(body, fallback_seed, DEFAULT_MAX_NEW_TOKENS)
    parameters = request.parameters
    details = fields.flag("details")
    implied = model.tgi_compat or parameters.score_prompt or bool(parameters.alternatives)
    full_text = bool(fields.flag("return_full_text"))
    options = ResponseOptions(implied if details is None else details, full_text, model.tgi_compat, model.async_mode)

    formatter = fields.text("output_formatter")
    if formatter is not None and formatter not in FORMATTERS:
        raise InvalidRequest(f"`output_formatter` must be one of {', '.join(FORMATTERS)}, not {show(formatter)}")
    outer, inner = body.flag("stream"), fields.flag("stream")
    stream = choose_stream(formatter, inner if outer is None else outer, accept, model)

    request.ignored = body.unread() + fields.unread()
    # Several texts cannot grow side by side in one document.
    if stream is None or (stream in ("json", "none") and len(request.prompts) > 1):
        return JsonRenderer(request, options)
    return STREAM_RENDERERS[stream](request, options)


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
