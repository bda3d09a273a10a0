"""The environment's variables as layers of entries, and those that only look as if they were read."""

from collections.abc import Iterable, Iterator, Mapping

from . import secure_mode
from .findings import Finding, error, note, warning
from .properties import Entry
from .resolve import Layer
from .settings.model import ModelSettings
from .settings.server import ServerSettings
from .settings.table import Setting, attribute, fold, rows
from .settings.value_types import TRUTH, closest

Environment = Mapping[str, str]

# They apply only to the model that HF_MODEL_ID adds.
HUB_MODEL_VARIABLES = {
    "HF_TASK": "option.task",
    "HF_REVISION": "option.revision",
    "HF_MODEL_REVISION": "option.revision",
}
# Text Generation Inference's that DJL does not translate either.
TGI_ONLY = {"MAX_TOTAL_TOKENS": "OPTION_MAX_MODEL_LEN", "NUM_SHARD": "OPTION_TENSOR_PARALLEL_DEGREE"}
PORT_VARIABLE, PAYLOAD_VARIABLE = "SAGEMAKER_BIND_TO_PORT", "SAGEMAKER_MAX_PAYLOAD_IN_MB"
UNREAD = {
    "SAGEMAKER_HEALTH_CHECK_OVERRIDE": ("/ping fails when a model has no worker, not when it has too few", "remove it"),
    "NO_OMP_NUM_THREADS": ("the workers divide the cores", "set OPTION_THREADS to choose otherwise"),
    "SAGEMAKER_TRUSTED_CHANNELS": ("secure mode trusts every channel that is not named as untrusted", "remove it"),
}


def prefixed(environ: Environment, prefix: str, key_prefix: str = "") -> list[Entry]:
    """A name with a lower-case letter keeps its spelling."""
    keys = {name: name.removeprefix(prefix) for name in sorted(environ) if name.startswith(prefix) and environ[name]}
    return [
        Entry(key_prefix + (key.lower() if key.isupper() else key), environ[name], f"${name}")
        for name, key in keys.items()
    ]


def named(environ: Environment, pairs: Iterable[tuple[str, str]]) -> list[Layer]:
    """A layer for each (variable, key), so that the first that is set wins."""
    return [[Entry(key, environ[name], f"${name}")] for name, key in pairs if environ.get(name)]


def overriding(environ: Environment, table: Iterable[Setting]) -> list[Layer]:
    return named(environ, ((name, row.key) for row in table for name in row.overrides))


def single_purpose(environ: Environment, table: Iterable[Setting]) -> list[Layer]:
    return named(environ, ((name, row.key) for row in table for name in row.variables))


def inverted(environ: Environment) -> list[Layer]:
    """TGI's name for a key, with the opposite sense."""
    graphs = TRUTH.get(environ.get("ENABLE_CUDA_GRAPHS", "").strip().lower())
    eager = [] if graphs is None else [Entry("option.enforce_eager", str(not graphs).lower(), "$ENABLE_CUDA_GRAPHS")]
    return [eager]


def unprefixed(environ: Environment, settings_class: type) -> Iterator[Finding]:
    for row in rows(settings_class).values():
        name = fold(row.key).upper()
        prefix = "SERVING_" if settings_class is ServerSettings or row.server_wide else "OPTION_"
        if settings_class is ServerSettings and name in row.variables:
            continue
        # One-word names such as ENV and TASK belong to other programs.
        if "_" in name and environ.get(name) and not environ.get(prefix + name):
            effect = "is used only where nothing else sets it" if name in row.variables else "has no effect"
            # The SageMaker SDK itself sends the parallel degree in this form.
            say = note if name.endswith("_PARALLEL_DEGREE") else warning
            yield say(f"${name}", f"this variable {effect}", f"the variable for {row.key} is {prefix}{name}")


def is_safeguard(key: str) -> bool:
    name = attribute(ServerSettings, key)
    return name is not None and rows(ServerSettings)[name].safeguard


def _near_miss(name: str, read: Iterable[str]) -> str | None:
    """SageMaker sets many variables that are for other servers."""
    return closest(name, read, cutoff=0.87) if name.startswith(("SAGEMAKER", "HF_MODEL", "DJL_")) else None


def ineffective_variables(environ: Environment) -> Iterator[Finding]:
    """What concerns no model in particular."""
    table = [*rows(ModelSettings).values(), *rows(ServerSettings).values()]
    read = {name for row in table for name in (*row.variables, *row.overrides)}
    read |= {*HUB_MODEL_VARIABLES, PORT_VARIABLE, PAYLOAD_VARIABLE, "HF_MODEL_ID", *secure_mode.VARIABLES}
    safeguards = {name for row in table if row.safeguard for name in (*row.variables, *row.overrides)}
    safeguards |= {PAYLOAD_VARIABLE, *secure_mode.VARIABLES}
    for row in table:
        if row.safeguard and row.secret and environ.get(name := f"SERVING_{row.key.upper()}") == "":
            yield warning(f"${name}", "it is empty, so it guards nothing", "give it a value, or unset it")
    for name in sorted(name for name, value in environ.items() if value):
        problem = "this variable has no effect"
        if name in UNREAD:
            reason, fix = UNREAD[name]
            yield warning(f"${name}", f"{problem}: {reason}", fix)
        elif name in HUB_MODEL_VARIABLES and not environ.get("HF_MODEL_ID"):
            fix = f"set OPTION_{fold(HUB_MODEL_VARIABLES[name]).upper()}, which is for every model"
            yield warning(f"${name}", f"{problem} without HF_MODEL_ID", fix)
        elif name.upper().startswith(("OPTIONS_", "OPTION.", "OPTION-")):
            yield warning(f"${name}", problem, f"did you mean OPTION_{name[len('OPTION_') :].lstrip('_').upper()}?")
        elif name not in read and (right := TGI_ONLY.get(name) or _near_miss(name, read)):
            say = error if right in safeguards and not environ.get(right) else warning
            yield say(f"${name}", problem, f"did you mean {right}?")
    yield from unprefixed(environ, ServerSettings)
