"""DJL's generation request, `{"inputs": ..., "parameters": {...}}`, and the choice of its reply's format."""

from dataclasses import dataclass

from ..protocol.generate import Prompt
from .constraints import read_constraint
from .fields import Fields, checked_text, show
from .lmi_replies import BareText, Buffered, Details, JsonInPieces, JsonLines, ServerSentEvents
from .parameters import MAX_ALTERNATIVES, read_parameters
from .rendering import Renderer
from .request import GenerationRequest, InvalidRequest

DEFAULT_MAX_NEW_TOKENS = 30
FORMATTERS = ("json", "jsonlines", "sse", "none")
STREAMS: dict[str, type[JsonInPieces | JsonLines | BareText]] = {
    "none": BareText,
    "json": JsonInPieces,
    "jsonlines": JsonLines,
    "sse": ServerSentEvents,
}


@dataclass(frozen=True)
class ReplyDefaults:
    """The model's settings that bear on a reply's format."""

    output_formatter: str | None = None
    enable_streaming: bool = False
    tgi_compat: bool = False
    async_mode: bool = False


def choose_stream(asked: str | None, stream: bool | None, accept: str, model: ReplyDefaults) -> str | None:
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


def read_request(body: Fields, fallback_seed: int, default_length: int) -> tuple[GenerationRequest, Fields]:
    """The request, and its `parameters`, of which those about the reply's format are still unread."""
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


def parse(document: object, accept: str, model: ReplyDefaults, fallback_seed: int) -> Renderer:
    """Check a body, and give the renderer of its reply, which holds the typed request."""
    body = Fields("the body", document)
    request, fields = read_request(body, fallback_seed, DEFAULT_MAX_NEW_TOKENS)
    parameters = request.parameters
    wanted = fields.flag("details")
    implied = model.tgi_compat or parameters.score_prompt or bool(parameters.alternatives)
    full_text = bool(fields.flag("return_full_text"))
    details = Details(implied if wanted is None else wanted, full_text, model.tgi_compat, model.async_mode)

    formatter = fields.text("output_formatter")
    if formatter is not None and formatter not in FORMATTERS:
        raise InvalidRequest(f"`output_formatter` must be one of {', '.join(FORMATTERS)}, not {show(formatter)}")
    outer, inner = body.flag("stream"), fields.flag("stream")
    stream = choose_stream(formatter, inner if outer is None else outer, accept, model)

    request.ignored = body.unread() + fields.unread()
    # Several texts cannot grow side by side in one document.
    if stream is None or (stream in ("json", "none") and len(request.prompts) > 1):
        return Buffered(request, details)
    return STREAMS[stream](request, details)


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
