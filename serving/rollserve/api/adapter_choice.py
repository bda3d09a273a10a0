"""Which adapter a request asks for. It has many ways to say so, and none may fall back on the base model in silence."""

from collections.abc import Callable

from rollserve_engine.schemas.fields import checked_text
from rollserve_engine.schemas.rendering import Renderer

from ..errors import InvalidInput
from ..models.model import Model

HEADERS = ("x-amzn-sagemaker-adapter-identifier", "adapter")  # the first wins
FIELD = "adapter"  # of a query or a form


def _split(document: object) -> tuple[object, list[str | None]]:
    """The body without its selectors, and their names. An empty name asks for the base model."""
    if not isinstance(document, dict):
        return document, []
    rest, parameters, tgi_name = dict(document), document.get("parameters"), None
    if isinstance(parameters, dict) and "adapter_id" in parameters:
        rest["parameters"] = parameters = dict(parameters)
        tgi_name = parameters.pop("adapter_id")
    given = {FIELD: rest.pop(FIELD, None), "adapters": rest.pop("adapters", None), "adapter_id": tgi_name}
    key = next((key for key, value in given.items() if value not in (None, "", [])), None)
    if key is None:
        return rest, []
    value = given[key]
    names = value if isinstance(value, list) else [value]
    return rest, [None if name in (None, "") else checked_text(key, name) for name in names]


def parse_with_adapters(
    model: Model, strongest: str | None, weakest: str | None, parse: Callable[[object], Renderer], document: object
) -> Renderer:
    """`strongest` is from a header, the query or a form; `weakest` from OpenAI's `model`."""
    rest, names = _split(document)
    renderer = parse(rest)
    request, names = renderer.request, [strongest] if strongest else names or [weakest]
    if len(names) not in (1, len(request.prompts)):
        counts = f"{len(names)} names for {len(request.prompts)} input(s)"
        raise InvalidInput(f"`adapters` has {counts}; give one name, or one for each", "adapters")
    if any(names):
        if not model.adapters:
            raise InvalidInput(model.why_no_adapters, "adapters")
        chosen = [model.adapters.find(name, InvalidInput).adapter if name else None for name in names]
        request.adapters = chosen * (len(request.prompts) // len(chosen))
    return renderer
