"""Where the server's settings come from. Strongest first: SERVING_* variables, flags, config.properties."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from . import inert
from .entries import Entry, read_properties
from .model_settings import ModelSettings
from .resolve import Resolved, Resolver
from .server_settings import ServerSettings
from .table import attributes, fold, rows

PREFIX = "SERVING_"


@dataclass(frozen=True)
class ServerConfig:
    resolved: Resolved[ServerSettings]
    model_defaults: list[list[Entry]]  # layers, strongest first
    home: Path  # the base of relative paths

    @property
    def settings(self) -> ServerSettings:
        return self.resolved.settings


def _is_model_default(entry: Entry) -> bool:
    name = attributes(ModelSettings).get(fold(entry.key))
    return name is not None and rows(ModelSettings)[name].server_wide


def load_server_config(
    file: Path | None,
    flags: Sequence[Entry],
    environ: Mapping[str, str],
    host: str | None = None,
    port: int | None = None,
) -> ServerConfig:
    home = Path(environ.get("MODEL_SERVER_HOME", ".")).absolute()
    file = file or next(filter(Path.is_file, [home / "conf/config.properties", home / "config.properties"]), None)
    variables = [
        Entry(name.removeprefix(PREFIX).lower(), value, f"${name}")
        for name, value in environ.items()
        if name.startswith(PREFIX) and value
    ]
    layers = [variables, flags, read_properties(file) if file else []]

    resolver = Resolver(ServerSettings, inert.SERVER_KEYS)
    resolved = resolver.resolve(layers)
    for key, entry in resolver.unknown.items():
        if not _is_model_default(entry):
            elsewhere = "it is a model's key, for serving.properties" if key in attributes(ModelSettings) else None
            resolved.warnings.append(resolver.explain_unknown(entry, elsewhere))
    for flag in flags:
        if (winner := resolved.sources[flag.key]) is not flag:
            resolved.warnings.append(f"{flag.origin} has no effect: {winner.origin} wins")
    if host is not None or port is not None:
        _move_address(resolved, host, port)
    return ServerConfig(resolved, [list(filter(_is_model_default, layer)) for layer in layers], home)


def _move_address(resolved: Resolved[ServerSettings], host: str | None, port: int | None) -> None:
    source, settings = resolved.sources.get("inference_address"), resolved.settings
    if source and source.origin.startswith("$"):
        resolved.warnings.append(f"--host and --port have no effect: {source.origin} wins")
        return
    old = settings.inference_address
    new = old if old.scheme != "unix" else ServerSettings().inference_address
    new = new._replace(host=new.host if host is None else host.strip("[]"), port=new.port if port is None else port)
    management = new if settings.management_address == old else settings.management_address
    resolved.settings = replace(settings, inference_address=new, management_address=management)
    resolved.sources["inference_address"] = Entry("inference_address", str(new), "--host/--port")
