"""What `POST /models` was asked to load."""

from dataclasses import dataclass, field, replace

from ..artifacts.locations import Source
from ..config.properties import Entry
from ..config.server import ServerConfig
from ..errors import BadRequest
from .permissions import allowed_source

# Registration parameters, and the model keys that they set. Any other is refused: a key such as option.env runs code.
MODEL_KEYS = ("engine", "batch_size", "max_batch_delay", "max_idle_time", "job_queue_size", "min_worker", "max_worker")
SETTING_PARAMETERS = {"device": "load_on_devices"} | {key: key for key in MODEL_KEYS}


@dataclass(frozen=True)
class ModelRegistration:
    url: str = field(repr=False)  # It may hold credentials.
    parameters: dict[str, str]  # of SETTING_PARAMETERS

    def source(self, name: str | None, version: str | None, config: ServerConfig) -> Source:
        """Blocks. Raises ServingError or ConfigError, unless a model is there and the place is allowed."""
        try:
            source = allowed_source(self.url, config)
        except (ValueError, OSError, RuntimeError) as error:  # a NUL, a name too long, a loop of links
            raise BadRequest(f"`url` is not a usable path: {type(error).__name__}") from error
        overrides = [
            Entry(SETTING_PARAMETERS[key], value, f"the parameter `{key}`") for key, value in self.parameters.items()
        ]
        return replace(source, name=name or source.name, version=version, overrides=(*source.overrides, *overrides))
