"""What can be said about a model's settings before its checkpoint is seen. planning/diagnostics.py has the rest."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rollserve_engine.schemas.chat.formats import REASONING_FORMATS, TOOL_CALL_FORMATS

from . import variables
from .findings import Finding, error, note, warning
from .handler_source import HandlerSource
from .properties import Entry
from .resolve import Resolved
from .settings import ignored
from .settings.entry_points import SUBSTITUTED
from .settings.model import CACHE_DTYPES, DRAFT_QUANTIZE, OTHER_EIGHT_BIT_CACHES, ModelSettings
from .settings.server import ServerSettings
from .settings.table import Scope, attribute, bare, fold, rows
from .settings.value_types import closest
from .values import show_value

# Whatever stands before the name: `opiton.`, `options.`, or the OPTION_ of a variable that was pasted into a file.
PREFIX = re.compile(r"^(?:[^.]*\.|(?:options?|serving)[_-])", re.IGNORECASE)


def suggest_key(entry: Entry, settings_class: type, others: Iterable[str] = ()) -> str | None:
    """The known key that this one is most likely a typo of, as it is written where the entry stands."""
    known = {key.removeprefix("option."): key for key in others}
    for row in rows(settings_class).values():
        prefix = "option." if row.key.startswith("option.") else ""
        known |= {alias: prefix + alias for alias in row.aliases} | {row.key.removeprefix("option."): row.key}
    # `export A=1` and `option.model id=x` have part of the key in their value.
    spilt = re.match(r"([\w. -]+)=", entry.value)
    guesses = [*([spilt[1], entry.key + spilt[1]] if spilt else []), entry.key]
    forms = [form for guess in guesses for form in (guess, PREFIX.sub("", guess))]
    match = next(filter(None, (closest(form, known, cutoff) for cutoff in (1, 0.8) for form in forms)), None)
    if match and (variable := re.match(r"\$[A-Z]+_", entry.origin)):
        return variable[0][1:] + match.upper()
    return known[match] if match else None


def unknown_key_message(entry: Entry, guess: str | None) -> tuple[str, str]:
    """The problem and its fix. Never shows the value: an unknown key may hold a secret."""
    problem = f"{show_value(entry.key)!r} is not a setting and has no effect"
    return problem, f"did you mean {guess}?" if guess else "remove it"


Config = Resolved[ModelSettings]


def as_written(entry: Entry) -> str:
    return f"{entry.key}={show_value(entry.value)}"


def diagnose_settings(
    config: Config,
    handler: HandlerSource,
    directory: Path | None,
    arguments: Sequence[Entry],
    environ: variables.Environment,
) -> Iterator[Finding]:
    if not config.settings.backend_class:  # A back end of the user's own may read any key.
        yield from (_unknown(entry, handler) for key, entry in config.unknown.items() if not handler.mentions(key))
    for entry in arguments:
        if not handler.may_read(entry.key):
            problem = "this variable has no effect: it reaches only a handler, and none mentions it"
            known = attribute(ModelSettings, entry.key)
            yield warning(entry.origin, problem, f"set OPTION_{entry.key.upper()}" if known else "remove it")
    yield from (f for f in variables.unprefixed(environ, ModelSettings) if f.origin[1:] not in (handler.text or ""))
    yield from _substitutions(config)
    yield from _foreign_values(config, handler)
    if not handler.mentions("revision"):
        yield from _revision(config, directory)
    yield from _petals(config, handler)
    yield from _speculation(config)
    yield from _parsers(config, handler)


def _unknown(entry: Entry, handler: HandlerSource) -> Finding:
    row = ignored.find(entry.key, ignored.MODEL_KEYS)
    left = note(entry.origin, f"{show_value(entry.key)} is left to {handler.name}: rollserve does not read it")
    if row:
        return left if handler.unseen and not row.loud else row.finding(entry)
    if attribute(ServerSettings, entry.key) or ignored.find(entry.key, ignored.SERVER_KEYS):
        fix = f"move it to config.properties, or set SERVING_{fold(entry.key).upper()}"
        say = error if variables.is_safeguard(entry.key) and not handler.unseen else warning
        return say(entry.origin, f"{entry.key} has no effect: it is a server key", fix)
    guess = suggest_key(entry, ModelSettings, (f"option.{name}" for name in ignored.names(ignored.MODEL_KEYS)))
    problem, fix = unknown_key_message(entry, guess)
    if handler.unseen and not guess:
        return left
    if not (handler.name or guess):
        fix += ", or add the model.py that reads it"
    return warning(entry.origin, problem + (f" ({handler.name} does not mention it)" if handler.text else ""), fix)


def _foreign_values(config: Config, handler: HandlerSource) -> Iterator[Finding]:
    for name, ours in (("kv_cache_dtype", CACHE_DTYPES), ("speculative_model_quantization", DRAFT_QUANTIZE)):
        if (entry := config.sources.get(name)) and not handler.mentions(name):
            try:
                ours.parse(entry.value)
            except ValueError:
                yield warning(entry.origin, f"{as_written(entry)} has no effect", f"remove it, or give {ours.expected}")


def _substitutions(config: Config) -> Iterator[Finding]:
    settings, notes = config.settings, {}
    if settings.engine in ("MPI", "FasterTransformer"):
        notes["engine"] = "runs as Python workers, and needs no MPI"
    if settings.rolling_batch not in (None, "auto", "deepspeed", "petals", "disable"):
        notes["rolling_batch"] = "is served by rollserve's own rolling batcher"
    if settings.pipeline_parallel_degree > 1:
        notes["pipeline_parallel_degree"] = "multiplies option.tensor_parallel_degree; there is no pipeline"
    if "kv_cache_dtype" in config.sources and config.sources["kv_cache_dtype"].value.lower() in OTHER_EIGHT_BIT_CACHES:
        notes["kv_cache_dtype"] = "is served as int8, with a scale for each token's key and value in each head"
    for name, text in notes.items():
        yield note(config.sources[name].origin, f"{as_written(config.sources[name])} {text}")
    if engine := SUBSTITUTED.get(settings.entry_point or ""):
        entry = config.sources["entry_point"]
        problem = f"{as_written(entry)} is served by rollserve's own text generation, without {engine}"
        if engine == "vLLM":
            yield note(entry.origin, problem)
        else:
            yield warning(entry.origin, problem, f"name a transformers checkpoint, not one compiled for {engine}")


def _revision(config: Config, directory: Path | None) -> Iterator[Finding]:
    model_id = config.settings.model_id
    is_local = not model_id or os.path.exists(Path(directory or "", model_id))
    if config.settings.revision and "model_id" not in config.refused and (is_local or "://" in (model_id or "")):
        entry = config.sources["revision"]
        yield warning(entry.origin, f"{entry.key} has no effect without a hub id in option.model_id", "remove it")


def _petals(config: Config, handler: HandlerSource) -> Iterator[Finding]:
    settings = config.settings
    if not settings.names_petals:
        for name, entry in config.sources.items():
            if rows(ModelSettings)[name].scope is Scope.PETALS and not handler.mentions(bare(entry.key)):
                problem = f"{entry.key} has no effect: it is for {Scope.PETALS}"
                yield warning(entry.origin, problem, "set engine=Petals, or remove it")
        return
    local = (
        "runner",
        "prefix_caching",
        "gpu_memory_utilization",
        "quantize",
        "kv_cache_dtype",
        "speculative_draft_model",
        "speculative_model_quantization",
    )
    for entry in filter(None, map(config.sources.get, local)):
        yield warning(entry.origin, f"{entry.key} has no effect: the swarm's servers run the blocks", "remove it")
    if not settings.initial_peers and "initial_peers" not in config.refused:
        entry = config.sources["engine" if settings.engine == "Petals" else "rolling_batch"]
        fix = "give the addresses of your swarm, or `public` for the public one, whose servers can read the prompts"
        yield error(entry.origin, f"{as_written(entry)} needs option.initial_peers", fix)


def _speculation(config: Config) -> Iterator[Finding]:
    settings = config.settings
    for name in ("speculative_draft_model", "speculative_model_quantization"):
        if getattr(settings, name) and settings.speculative_length == 0:
            entry = config.sources[name]
            yield warning(entry.origin, f"{entry.key} has no effect while option.speculative_length is 0", "remove one")


def _parsers(config: Config, handler: HandlerSource) -> Iterator[Finding]:
    for name, switch, known in (
        ("tool_call_parser", "enable_auto_tool_choice", TOOL_CALL_FORMATS),
        ("reasoning_parser", "enable_reasoning", REASONING_FORMATS),
    ):
        is_unknown = getattr(config.settings, name) not in (None, *known)
        if is_unknown and getattr(config.settings, switch) and not handler.mentions(name):
            entry = config.sources[name]
            problem = f"{as_written(entry)} IS NOT APPLIED: rollserve has no such parser, so the chat template decides"
            yield warning(entry.origin, problem, f"remove it, or set it to one of {', '.join(known)}")


def unread_files(directory: Path, name: str) -> Iterator[Finding]:
    """Files that were meant to be the one with that name."""
    try:
        names = sorted(os.listdir(directory))
    except OSError as failure:
        yield error(str(directory), f"cannot read it: {failure.strerror}")
        return
    if not os.path.lexists(directory / name):
        for other in names:
            if not other.startswith(".") and (other.endswith(".properties") or closest(other, [name])):
                yield warning(str(directory / other), "this file is not read", f"rename it to {name}")
