"""Which model and which adapter a request names. A named adapter never falls back on the base model in silence."""

from rollserve_engine.schemas.fields import checked_text
from rollserve_engine.schemas.request import GenerationRequest

from ..errors import BadRequest, InvalidInput
from ..models.model import Model
from ..models.profile import Kind
from ..models.registry import Registry

ADAPTER_HEADERS = ("x-amzn-sagemaker-adapter-identifier", "adapter")  # the first wins
ADAPTER_FIELD = "adapter"  # of a query, a form or the JSON
# What clients of DJL and TGI send when they have no name to give.
PLACEHOLDER_NAMES = ("lmi", "tgi", "dummy")


def served_names(model: Model) -> list[str]:
    """What a body's `model` field may call it. Benchmark tools use the hub id."""
    settings = model.settings
    hub_id = settings.model_id if settings.model_id and "://" not in settings.model_id else None
    return [name for name in (settings.served_model_name, model.name, hub_id) if name]


def versioned_name(model: Model) -> str:
    """What a `model` field calls this version alone."""
    return f"{served_names(model)[0]}:{model.version}"


def adapter_named(model: Model, wanted: object) -> str | None:
    """The adapter that a `model` field means, by its own name or as MODEL:ADAPTER. A model's name comes first."""
    if not (model.adapters and isinstance(wanted, str)) or wanted in served_names(model):
        return None
    readings = (wanted, *(wanted.removeprefix(f"{name}:") for name in served_names(model)))
    return next(filter(model.adapters.get, readings), None)


def choose_model(registry: Registry, wanted: str | None, kind: Kind | None = None) -> tuple[Model, str | None]:
    """The model that a `model` field means, and the adapter if it names one. `kind` is what the route needs."""
    models = registry.models
    matches = [model.name for model in models if wanted in served_names(model)]
    holders = [] if matches else [model for model in models if adapter_named(model, wanted)]
    if len({model.name for model in holders}) > 1:
        example = f"{served_names(holders[0])[0]}:{wanted}"
        raise BadRequest(f"several models have an adapter {wanted!r}; say which, as in {example!r}")
    if holders:
        model = registry.choose_among(holders)
        return model, adapter_named(model, wanted)
    for model in () if matches else models:
        if model.version and wanted in (model.title, versioned_name(model)):
            return model, None
    if wanted in PLACEHOLDER_NAMES and not matches:
        wanted = None
    if not wanted:
        return _default_model(registry, kind), None
    return registry.choose(matches[0] if matches and wanted not in matches else wanted), None


def _default_model(registry: Registry, kind: Kind | None) -> Model:
    """Where there are several, the only one of that kind: TEI's clients cannot name a model."""
    try:
        return registry.choose(None)
    except BadRequest:
        names = {model.name for model in registry.models if kind and model.profile.kind is kind}
        if len(names) != 1:
            raise
        return registry.choose(names.pop())


def split_adapters(document: object) -> tuple[object, list[str | None]]:
    """The body without its adapter fields, and the names in them. An empty name asks for the base model."""
    if not isinstance(document, dict):
        return document, []
    rest, parameters, tgi_name = dict(document), document.get("parameters"), None
    if isinstance(parameters, dict) and "adapter_id" in parameters:
        rest["parameters"] = parameters = dict(parameters)
        tgi_name = parameters.pop("adapter_id")
    given = {key: rest.pop(key, None) for key in (ADAPTER_FIELD, "adapters")} | {"adapter_id": tgi_name}
    key = next((key for key, value in given.items() if value not in (None, "", [])), None)
    if key is None:
        return rest, []
    value = given[key]
    names = value if isinstance(value, list) else [value]
    return rest, [None if name in (None, "") else checked_text(key, name) for name in names]


def set_adapters(model: Model, request: GenerationRequest, names: list[str | None]) -> None:
    """`names` has one name for all the prompts, or one for each."""
    if len(names) not in (1, len(request.prompts)):
        counts = f"{len(names)} names for {len(request.prompts)} input(s)"
        raise InvalidInput(f"`adapters` has {counts}; give one name, or one for each", "adapters")
    if any(names):
        if not model.adapters:
            raise InvalidInput(model.why_no_adapters, "adapters")
        chosen = [model.adapters.find(name, InvalidInput).adapter if name else None for name in names]
        request.adapters = chosen * (len(request.prompts) // len(chosen))
