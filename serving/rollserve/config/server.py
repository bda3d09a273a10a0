"""Where the server's settings come from.

Strongest first: SageMaker's variables, SERVING_* variables, flags, config.properties.
"""

import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

from . import variables
from .diagnostics import suggest_key, unknown_key_message
from .findings import Finding, error, note, warning
from .keys import key_findings
from .properties import Entry, read_properties, refuse_errors
from .resolve import Layer, Resolved, Resolver
from .secure_mode import SecureMode, read_secure_mode
from .settings import ignored
from .settings.model import ModelSettings
from .settings.server import ServerSettings
from .settings.table import attribute, fold, rows
from .settings.value_types import POSITIVE
from .variables import PAYLOAD_VARIABLE, PORT_VARIABLE, Environment

JAVA_VARIABLES = ("SERVING_OPTS", "JAVA_OPTS")
JAVA_PROPERTIES = {"ai.djl.logging.level": "log_level", "ai.djl.offline": "offline"}
JAVA_PROPERTY = re.compile(rf"-D({'|'.join(map(re.escape, JAVA_PROPERTIES))})=([^\s\"']*)")
OTLP_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
OTLP_PACKAGES = ("opentelemetry-sdk", "opentelemetry-exporter-otlp-proto-http")
TLS_FILES = ("private_key_file", "certificate_file", "keystore")


@dataclass(frozen=True)
class ServerConfig:
    resolved: Resolved[ServerSettings]
    model_defaults: list[list[Entry]]  # layers, strongest first
    home: Path  # the base of relative paths
    secure_mode: SecureMode | None = None

    @property
    def settings(self) -> ServerSettings:
        return self.resolved.settings


def _is_model_default(entry: Entry) -> bool:
    name = attribute(ModelSettings, entry.key)
    return name is not None and rows(ModelSettings)[name].server_wide


def load_server_config(
    file: Path | None, flags: Sequence[Entry], environ: Environment, host: str | None = None, port: int | None = None
) -> ServerConfig:
    """Raises ConfigError, with every finding, if one of them is an error."""
    config = examine_server_config(file, flags, environ, host, port)
    refuse_errors(config.resolved.findings)
    return config


def examine_server_config(
    file: Path | None, flags: Sequence[Entry], environ: Environment, host: str | None = None, port: int | None = None
) -> ServerConfig:
    """Goes on past every error."""
    home = Path(environ.get("MODEL_SERVER_HOME", ".")).absolute()
    file = file or next(filter(Path.is_file, [home / "conf/config.properties", home / "config.properties"]), None)
    from_file, findings = read_properties(file) if file else ([], [])
    layers = [
        *variables.overriding(environ, rows(ServerSettings).values()),
        _payload_limit(environ, findings),
        [entry for entry in variables.prefixed(environ, "SERVING_") if entry.origin != "$SERVING_OPTS"],
        *_java_options(environ, findings),
        *variables.single_purpose(environ, (row for row in rows(ModelSettings).values() if row.server_wide)),
        *variables.single_purpose(environ, rows(ServerSettings).values()),
        flags,
        from_file,
    ]
    own = [[entry for entry in layer if not _is_model_default(entry)] for layer in layers]
    defaults = [list(filter(_is_model_default, layer)) for layer in layers]
    resolved = Resolver(ServerSettings, home).resolve(own)
    resolved.default_origin = str(home)
    # A bad default would otherwise show only once a model takes it.
    findings += [bad for _, bad in Resolver(ModelSettings, home).resolve(defaults).refused.values()]
    if host is not None or port is not None:
        _apply_flags(resolved, host, port)
    if environ.get(PORT_VARIABLE):
        _apply_sagemaker_port(resolved, environ[PORT_VARIABLE].strip(), port)
    resolved.findings += [*findings, *(_unknown(entry, resolved.sources) for entry in resolved.unknown.values())]
    resolved.findings += _unused_tls(resolved)
    resolved.findings += _tracing_findings(resolved, environ)
    resolved.findings += key_findings(home, resolved.settings)
    if resolved.settings.state_dir and resolved.settings.sagemaker_multi_model:
        problem = "state_dir has no effect: SageMaker loads the models of a multi-model endpoint again by itself"
        resolved.findings.append(warning(resolved.origin("state_dir"), problem, "remove it"))
    resolved.findings += variables.ineffective_variables(environ)
    secure_mode, refusals = read_secure_mode(environ, resolved, home)
    resolved.findings += refusals
    return ServerConfig(resolved, defaults, home, secure_mode)


def _payload_limit(environ: Environment, findings: list[Finding]) -> Layer:
    text, origin = environ.get(PAYLOAD_VARIABLE, "").strip(), f"${PAYLOAD_VARIABLE}"
    if text in ("", "0"):  # For batch transform, 0 is a stream of unknown size.
        return []
    try:
        return [Entry("max_request_size", str(POSITIVE.parse(text) << 20), origin)]
    except ValueError:
        findings.append(error(origin, f"it must be a whole number of megabytes, not {text!r}", "correct it"))
        return []


def _java_options(environ: Environment, findings: list[Finding]) -> list[Layer]:
    layers: list[Layer] = []
    for name in JAVA_VARIABLES:
        text = environ.get(name, "")
        given = dict(JAVA_PROPERTY.findall(text))
        layers.append([Entry(JAVA_PROPERTIES[key], value, f"${name}") for key, value in given.items()])
        if JAVA_PROPERTY.sub("", text).strip(" \t\"'"):
            findings.append(note(f"${name}", f"there is no Java: only -D{' and -D'.join(JAVA_PROPERTIES)} are read"))
    return layers


def _unknown(entry: Entry, given: Container[str]) -> Finding:
    if row := ignored.find(entry.key, ignored.SERVER_KEYS):
        return row.finding(entry)
    if attribute(ModelSettings, entry.key) or ignored.find(entry.key, ignored.MODEL_KEYS):
        fix = f"move it to serving.properties, or set OPTION_{fold(entry.key).upper()}"
        return warning(entry.origin, f"{entry.key} has no effect: it is a model's key", fix)
    defaults = [row.key for row in rows(ModelSettings).values() if row.server_wide]
    guess = suggest_key(entry, ServerSettings, defaults)
    meant = (guess or "").removeprefix("SERVING_")
    say = error if variables.is_safeguard(meant) and attribute(ServerSettings, meant) not in given else warning
    return say(entry.origin, *unknown_key_message(entry, guess))


def _unused_tls(resolved: Resolved[ServerSettings]) -> Iterator[Finding]:
    if not resolved.settings.uses_tls:
        for entry in filter(None, map(resolved.sources.get, TLS_FILES)):
            problem = f"{entry.key} has no effect, and nothing is encrypted: no address is https"
            yield warning(entry.origin, problem, "write https:// in inference_address")


def _tracing_findings(resolved: Resolved[ServerSettings], environ: Environment) -> Iterator[Finding]:
    if not resolved.settings.otlp_traces_endpoint:
        for name in filter(environ.get, OTLP_VARIABLES):
            yield note(f"${name}", "the server sends traces only to otlp_traces_endpoint, which is not set")
    elif not all(any(metadata.distributions(name=name)) for name in OTLP_PACKAGES):
        fix = 'in the folder of rollserve, run: pip install ".[otel]"'
        yield error(resolved.origin("otlp_traces_endpoint"), "otlp_traces_endpoint needs OpenTelemetry's SDK", fix)


def _apply_flags(resolved: Resolved[ServerSettings], host: str | None, port: int | None) -> None:
    source = resolved.sources.get("inference_address")
    if source and source.origin.startswith("$"):
        problem = f"these flags have no effect: {source.origin} wins"
        resolved.findings.append(warning("--host/--port", problem, "unset the variable, or leave them out"))
    else:
        _move_address(resolved, host, port, "--host/--port")


def _apply_sagemaker_port(resolved: Resolved[ServerSettings], text: str, flag: int | None) -> None:
    """SageMaker sends its requests there, whatever else is set."""
    origin = f"${PORT_VARIABLE}"
    if not (re.fullmatch(r"[0-9]{1,5}", text) and int(text) < 1 << 16):
        resolved.findings.append(error(origin, f"it must be a port's number, not {text!r}", "correct it"))
        return
    if flag not in (None, int(text)):
        resolved.findings.append(warning("--port", f"this flag has no effect: {origin} wins", "leave it out"))
    _move_address(resolved, None, int(text), origin)


def _move_address(resolved: Resolved[ServerSettings], host: str | None, port: int | None, origin: str) -> None:
    settings = resolved.settings
    old = settings.inference_address
    new = old if old.scheme != "unix" else ServerSettings().inference_address
    new = new._replace(host=new.host if host is None else host.strip("[]"), port=new.port if port is None else port)
    management = new if settings.management_address == old else settings.management_address
    resolved.settings = replace(settings, inference_address=new, management_address=management)
    resolved.sources["inference_address"] = Entry("inference_address", str(new), origin)
