"""Takes a request to its model, whichever dialect it came through."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from starlette.requests import Request

from rollserve_engine.protocol.invoke import Part
from rollserve_engine.schemas.rendering import Renderer

from ..config.settings.server import ServerSettings
from ..errors import BadRequest, InvalidInput
from ..http.body import Body
from ..http.bounded_json import run_parser
from ..http.context import RequestContext, context_of
from ..http.responses import ModelResponse
from ..models.model import Model
from ..planning.mode import HandlerPlan, Mode
from .clients import CLIENT_FIELDS, client_of
from .images import load_images
from .responses import GenerationResponse, HandlerResponse, Parser
from .selection import ADAPTER_FIELD, ADAPTER_HEADERS, adapter_named, set_adapters, split_adapters
from .sessions import session_of

SEED_BITS = 48  # exact in every client's JSON numbers
CUSTOM_ATTRIBUTES = "x-amzn-sagemaker-custom-attributes"


@dataclass
class InferenceRequest:
    body: Body
    context: RequestContext
    properties: dict[str, str] = field(default_factory=dict)  # the headers, as a handler gets them
    query: Sequence[tuple[str, str]] = ()
    allow_while_draining: bool = False  # It is one line of a batch that has passed admission already.
    adapter_as_model: str | None = None  # the adapter that the body's `model` field names
    only_tokenizes: bool = False  # with the engine's tokenizer, so a formatter has nothing to format

    @property
    def adapter(self) -> str | None:
        """The adapter named in a header, the query or a form, which beats any in the JSON."""
        named = (*map(self.properties.get, ADAPTER_HEADERS), dict(self.query).get(ADAPTER_FIELD))
        return next(filter(None, named), None) or self.body.form_value(ADAPTER_FIELD)

    @property
    def parts(self) -> list[Part]:
        """The query and the body, as a handler gets them."""
        form = self.body.form or [("data", self.body.data)]
        return [Part(name, value) for name, value in [*((k, v.encode()) for k, v in self.query), *form]]


def _custom_attributes(headers: Mapping[str, str]) -> dict[str, str]:
    """The only way to pass a header through SageMaker's gateway."""
    pairs = (pair.partition("=") for pair in headers.get(CUSTOM_ATTRIBUTES, "").split(";"))
    return {name.strip(): value.strip() for name, separator, value in pairs if separator}


def properties_of(request: Request, settings: ServerSettings) -> dict[str, str]:
    properties = dict(request.headers)
    if properties.pop("content-encoding", None):  # A handler gets the body decompressed.
        properties.pop("content-length", None)
    properties |= {name.lower(): value for name, value in _custom_attributes(properties).items()}
    if secret := context_of(request.scope).secret:  # A handler might log it.
        properties = {name: value for name, value in properties.items() if name != "authorization" and value != secret}
    if "handler" in properties and not settings.allow_request_handler_override:
        raise BadRequest("the `handler` header is not allowed (ALLOW_REQUEST_HANDLER_OVERRIDE)")
    return properties


def new_seed() -> int:
    return secrets.randbits(SEED_BITS)


async def _parse_with_adapters(
    model: Model, inference: InferenceRequest, plan: HandlerPlan, parse: Parser, document: object, size: int
) -> Renderer:
    """`size` is that of the body. Checking a large one, such as a long chat, takes too long for the event loop."""
    # Without enable_lora, an adapter in a header or the query is for the user's handler to read.
    outside = None if plan.has_own_handler and not model.adapters else inference.adapter
    as_model = adapter_named(model, document.get("model")) if isinstance(document, dict) else None
    document, names = split_adapters(document)
    renderer = await run_parser(size, partial(parse, document))
    renderer.request.ignored = [name for name in renderer.request.ignored if name not in CLIENT_FIELDS]
    set_adapters(model, renderer.request, [outside] if outside else names or [inference.adapter_as_model or as_model])
    if renderer.request.images:
        await load_images(await model.spec(), renderer.request)
    return renderer


async def submit(model: Model, inference: InferenceRequest, parse: Parser, *, strict: bool = True) -> ModelResponse:
    """To the engine, or to the user's code if there is any. `strict`: the route has a fixed schema."""
    inference.context.model = model.title
    if not (account := inference.context.account):
        return await _submit(model, inference, parse, strict)
    if inference.allow_while_draining:
        await account.wait_for_room()
    release = account.admit()
    try:
        response = await _submit(model, inference, parse, strict)
    except BaseException:
        release()
        raise
    response.release = release
    return response


async def _submit(model: Model, inference: InferenceRequest, parse: Parser, strict: bool) -> ModelResponse:
    plan = (await model.spec()).plan
    client = await client_of(inference.body, inference.context, plan)
    if session := await session_of(model, inference.properties, inference.context):
        client = replace(client, session=session)
    if inference.adapter and not (model.adapters or plan.has_own_handler):
        raise InvalidInput(model.why_no_adapters)
    parse_body = partial(_parse_with_adapters, model, inference, plan, parse)
    if inference.only_tokenizes or not plan.calls_handler:
        renderer = await parse_body(await inference.body.document(), len(inference.body.data))
        return GenerationResponse(
            model.router,
            renderer,
            inference.context,
            client=client,
            allow_while_draining=inference.allow_while_draining,
        )
    cased = {name.lower(): name for name in _custom_attributes(inference.properties)}
    properties = {cased.get(name, name): value for name, value in inference.properties.items()}
    properties["requestId"] = inference.context.id
    if inference.body.content_type:
        properties["content-type"] = inference.body.content_type
    invocation = model.router.invoke(
        properties, inference.parts, client=client, strict=strict, allow_while_draining=inference.allow_while_draining
    )
    return HandlerResponse(model.router, invocation, parse_body, inference.context, inference.body)


async def generate(model: Model, inference: InferenceRequest, parse: Parser) -> ModelResponse:
    """`submit`, for routes that only the engine or a user's own handler can serve."""
    plan = (await model.spec()).plan
    if plan.mode is not Mode.ROLLING and not plan.has_own_handler:
        raise InvalidInput(
            f"model {model.title} serves {plan.task} in plain mode, at /invocations; this route needs a rolling batch"
        )
    return await submit(model, inference, parse)


async def invoke_task(model: Model, inference: InferenceRequest) -> ModelResponse:
    """`submit`, for routes that only a built-in task or a user's own handler can serve."""

    def refuse(document: object) -> Renderer:
        raise InvalidInput(f"model {model.title} generates text, which this route does not ask for", "model")

    inference.properties["accept"] = "application/json"
    return await submit(model, inference, refuse)
