"""The models that a server starts with, once the saved changes are applied. `serve` and `check` both ask here."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...artifacts.locations import Source
from ...config.findings import Finding, note, warning
from ...config.properties import ConfigError
from ...config.server import ServerConfig
from ...errors import ServingError
from ...logs import Sanitizer, secrets_of
from ...urls import hide_credentials
from ..store import locate
from .records import SavedState


@dataclass
class Restored:
    startup: list[Source] = field(default_factory=list)
    registered: list[tuple[Source, str | None]] = field(default_factory=list)  # each with why it cannot be loaded
    findings: list[Finding] = field(default_factory=list)


def without_secrets(url: str, config: ServerConfig) -> str:
    """A path on this machine is left as it is."""
    if "://" not in url:
        return url
    return Sanitizer(secrets_of(config.settings)).mask(url.replace(" ", "%20").partition("#")[0])


def restore(state: SavedState, startup: Sequence[Source], config: ServerConfig, origin: str) -> Restored:
    """Blocks. `origin` is the file."""
    found = Restored()
    registrations = {key: model.registration for key, model in state.models.items() if model.registration}
    for source in startup:
        key = source.name, source.version
        given = registrations.get(key)
        if given and not given.parameters and _leads_to(given.url, source, config):  # It was put back as it had been.
            del registrations[key]
            found.startup.append(source)
        elif given:
            problem = f"{source.title} is served as POST /models registered it, in place of the startup model"
            found.findings.append(note(origin, problem))
        elif state.removed.get(key) == without_secrets(source.url, config):
            problem = f"{source.title} is not loaded, since DELETE /models removed it"
            found.findings.append(note(origin, problem, "POST /models brings it back"))
        else:
            found.startup.append(source)
    for (name, version), given in registrations.items():
        try:
            found.registered.append((given.source(name, version, config), None))
        except (ServingError, ConfigError) as error:
            source = Source(name, hide_credentials(given.url), None, version)
            found.registered.append((source, str(error)))
            problem = f"the saved model {source.title} cannot be loaded: {error}"
            found.findings.append(warning(origin, problem, "mend that, or remove it with DELETE /models"))
    return found


def _leads_to(url: str, source: Source, config: ServerConfig) -> bool:
    try:
        return locate(url, config.home).url == source.url
    except (ConfigError, ValueError, OSError):
        return False
