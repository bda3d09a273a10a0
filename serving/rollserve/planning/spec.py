"""What every worker of one model is started from."""

from dataclasses import dataclass, field
from pathlib import Path

from rollserve_engine.metadata.architectures import Config
from rollserve_engine.metadata.gguf.names import is_gguf
from rollserve_engine.metadata.vision import no_images_reason
from rollserve_engine.protocol.config import CacheDirectory, SessionsConfig
from rollserve_engine.schemas.chat.parser_settings import ParserSettings

from ..artifacts.environments.python import Interpreter
from ..config.secure_mode import SecureMode
from ..config.settings.model import ModelSettings
from .memory import MemoryEstimate
from .mode import HandlerPlan, Mode


@dataclass(frozen=True)
class ModelSpec:
    name: str
    settings: ModelSettings
    directory: Path | None  # the model's own; none for a bare hub id
    path: Path  # where the checkpoint is: a directory, or the first part of a GGUF file
    memory: MemoryEstimate
    config: Config  # its config.json
    adapter: Path | None = None  # a PEFT checkpoint, of which `path` holds the base
    draft: Path | None = None  # the checkpoint to speculate with
    chat_template: str | None = None  # in place of the tokenizer's own
    plan: HandlerPlan = field(default_factory=HandlerPlan)
    interpreter: Interpreter = field(default_factory=Interpreter)
    secure_mode: SecureMode | None = None
    offline: bool = False
    parsers: ParserSettings = field(default_factory=ParserSettings)
    packed_cache: CacheDirectory | None = None
    prefix_cache: CacheDirectory | None = None
    sessions: SessionsConfig | None = None
    has_chat_template: bool = False

    @property
    def folder(self) -> Path:
        return self.path.parent if self.path.is_file() else self.path

    @property
    def named_directory(self) -> Path | None:
        """What `option.model_id` came to. A handler's hub id comes to nothing: `path` is then only where it runs."""
        if not self.config and self.path == Path.cwd():
            return self.adapter
        return self.adapter or named_directory(self.path, self.settings)

    @property
    def takes_adapters(self) -> bool:
        return self.settings.enable_lora and (self.plan.mode is Mode.ROLLING or self.plan.has_own_handler)

    @property
    def why_no_images(self) -> str | None:
        return why_no_images(self.config, self.settings)

    @property
    def variables(self) -> dict[str, str]:
        # The files are all here; only the model's own code, or the user's, may want more.
        usual = {} if self.settings.trust_remote_code or self.plan.code else {"HF_HUB_OFFLINE": "1"}
        enforced = {"HF_HUB_OFFLINE": "1", "PIP_NO_INDEX": "1"} if self.offline else {}
        return usual | self.interpreter.variables_with(self.settings.env or {}) | enforced


def why_no_images(config: Config, settings: ModelSettings) -> str | None:
    """As far as the config and the settings tell. A back end of the user's own answers for itself."""
    return None if settings.backend_class else no_images_reason(config, settings.max_images, settings.runner)


def named_directory(path: Path, settings: ModelSettings) -> Path | None:
    """Of a checkpoint. A GGUF file that is named by itself has none: it may lie among any others."""
    if not path.is_file():
        return path
    model_id = settings.model_id or ""
    return None if is_gguf(model_id) or model_id.endswith(path.name) else path.parent
