"""Takes a request to its model, whichever route it came by."""

import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from rollserve_engine.protocol.invoke import Part
from rollserve_engine.schemas import chat, lmi, openai
from rollserve_engine.schemas.conventions import ParserSettings
from rollserve_engine.schemas.rendering import Renderer

from ..config.settings.model import ModelSettings
from ..errors import InvalidInput
from ..http.body import Body
from ..http.context import RequestContext
from ..http.streaming import ModelResponse
from ..models.model import Model
from ..planning.mode import HandlerPlan, Mode, async_style
from . import adapter_choice
from .generation import GenerationResponse
from .handled import HandlerResponse, Parser

SEED_BITS = 48  # exact in every client's JSON numbers
CUSTOM_ATTRIBUTES = "x-amzn-sagemaker-custom-attributes"
OUR_QUERY = ("model_name", "model_version", adapter_choice.FIELD)


@dataclass
class Submission:
    body: Body
    context: RequestContext
    properties: dict[str, str] = field(default_factory=dict)
    query: Sequence[tuple[str, str]] = ()
    admitted: bool = False  # It is one line of a request that came in earlier.
    adapter_as_model: str | None = None  # It was named as OpenAI's `model`.

    @property
    def adapter(self) -> str | None:
        """The one that is named outside the JSON, which beats any inside."""
        field = adapter_choice.FIELD
        named = (*map(self.properties.get, adapter_choice.HEADERS), dict(self.query).get(field))
        return next(filter(None, named), None) or self.body.form_value(field)

    @property
    def parts(self) -> list[Part]:
        """As DJL gives them to a handler."""
        form = self.body.form or [("data", self.body.data)]
        return [Part(name, value) for name, value in [*((k, v.encode()) for k, v in self.query), *form]]


def custom_attributes(headers: Mapping[str, str]) -> dict[str, str]:
    """The only way to pass a header through SageMaker's gateway."""
    pairs = (pair.partition("=") for pair in headers.get(CUSTOM_ATTRIBUTES, "").split(";"))
    return {name.strip(): value.strip() for name, separator, value in pairs if separator}


def new_seed() -> int:
    return secrets.randbits(SEED_BITS)


def names_of(model: Model) -> list[str]:
    """For OpenAI's `model`. Benchmark tools name a model by its hub id."""
    settings = model.settings
    hub_id = settings.model_id if settings.model_id and "://" not in settings.model_id else None
    return [name for name in (settings.served_model_name, model.name, hub_id) if name]


def adapter_called(model: Model, wanted: object) -> str | None:
    """The adapter that OpenAI's `model` means, by its own name or as MODEL:ADAPTER. A model's name comes first."""
    if not (model.adapters and isinstance(wanted, str)) or wanted in names_of(model):
        return None
    readings = (wanted, *(wanted.removeprefix(f"{name}:") for name in names_of(model)))
    return next(filter(model.adapters.get, readings), None)


def parse_openai(model: Model, document: object, *, is_chat: bool, bare_lines: bool = False) -> Renderer:
    name = f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}"
    identity = openai.Identity(name, int(time.time()), openai.requested_model(document) or names_of(model)[0])
    if is_chat:
        conventions = chat_conventions(model.settings)
        return chat.parse_chat(document, identity, new_seed(), bare_lines=bare_lines, conventions=conventions)
    return openai.parse_completion(document, identity, new_seed(), bare_lines=bare_lines)


def chat_conventions(settings: ModelSettings) -> ParserSettings:
    reasoning_parser = settings.reasoning_parser if settings.enable_reasoning else None
    return ParserSettings(settings.tool_call_parser, settings.enable_auto_tool_choice, reasoning_parser)


def reply_defaults(settings: ModelSettings) -> lmi.ReplyDefaults:
    formatter = settings.output_formatter if settings.output_formatter in lmi.FORMATTERS else None
    return lmi.ReplyDefaults(formatter, settings.enable_streaming, settings.tgi_compat, async_style(settings))


def parse_any(model: Model, submission: Submission, document: object) -> Renderer:
    """As in DJL, the body's keys choose its schema."""
    accept, defaults = submission.properties.get("accept", ""), reply_defaults(model.settings)
    if isinstance(document, dict) and document.get("inputs") is None and document.keys() & {"messages", "prompt"}:
        events = "text/event-stream" in accept or defaults.output_formatter == "sse"
        renderer = parse_openai(model, document, is_chat="messages" in document, bare_lines=not events)
    else:
        renderer = lmi.parse(document, accept, defaults, new_seed())
    renderer.request.ignored += [name for name, _ in submission.query if name not in OUR_QUERY]
    return renderer


def _with_adapters(
    model: Model, submission: Submission, plan: HandlerPlan, parse: Parser, document: object
) -> Renderer:
    # Without enable_lora, a header or a query is the handler's own affair.
    strongest = None if plan.has_own_handler and not model.adapters else submission.adapter
    as_model = adapter_called(model, document.get("model")) if isinstance(document, dict) else None
    return adapter_choice.parse_with_adapters(
        model, strongest, submission.adapter_as_model or as_model, parse, document
    )


async def submit(model: Model, submission: Submission, strict: Parser | None = None) -> ModelResponse:
    """`strict` reads the bodies of a route that has one schema; a user's formatters do not apply there."""
    submission.context.model = model.title
    plan = (await model.spec()).plan
    if submission.adapter and not (model.adapters or plan.has_own_handler):
        raise InvalidInput(model.why_no_adapters)
    parse = partial(_with_adapters, model, submission, plan, strict or partial(parse_any, model, submission))
    if plan.mode is Mode.ROLLING and not (plan.has_own_handler if strict else plan.invokes):
        return GenerationResponse(
            model.router, parse(await submission.body.document()), submission.context, admitted=submission.admitted
        )
    spelt = {name.lower(): name for name in custom_attributes(submission.properties)}
    properties = {spelt.get(name, name): value for name, value in submission.properties.items()}
    properties["requestId"] = submission.context.id
    if submission.body.content_type:
        properties["content-type"] = submission.body.content_type
    invocation = model.router.invoke(properties, submission.parts, strict=bool(strict), admitted=submission.admitted)
    return HandlerResponse(model.router, invocation, parse, submission.context)


async def require_generation(model: Model) -> None:
    """For routes that only the batcher, or a user's own handler, can serve."""
    plan = (await model.spec()).plan
    if plan.mode is not Mode.ROLLING and not plan.has_own_handler:
        raise InvalidInput(
            f"model {model.title} serves {plan.task} in plain mode, at /invocations; this route needs a rolling batch"
        )
