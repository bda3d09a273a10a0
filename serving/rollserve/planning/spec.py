"""What every worker of one model is started from."""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

from rollserve_engine.metadata.architectures import Config

from ..config.settings.model import ModelSettings
from .memory import Footprint
from .mode import Mode, Plan


@dataclass(frozen=True)
class Interpreter:
    executable: str = sys.executable
    variables: dict[str, str] = field(default_factory=dict)
    engine: Path | None = None  # a folder with our engine packages, for an interpreter that is not ours
    from_requirements: bool = False

    def variables_with(self, others: dict[str, str]) -> dict[str, str]:
        variables = self.variables | others
        if self.engine:
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(self.engine), variables.get("PYTHONPATH")]))
        return variables


@dataclass(frozen=True)
class Blueprint:
    name: str
    settings: ModelSettings
    directory: Path | None  # the model's own; none for a bare hub id
    path: Path  # where the checkpoint is
    footprint: Footprint
    config: Config  # its config.json
    adapter: Path | None = None  # a PEFT checkpoint, of which `path` holds the base
    draft: Path | None = None  # the checkpoint to speculate with
    plan: Plan = field(default_factory=Plan)
    interpreter: Interpreter = field(default_factory=Interpreter)

    @property
    def takes_adapters(self) -> bool:
        return self.settings.enable_lora and (self.plan.mode is Mode.ROLLING or self.plan.has_own_handler)

    @property
    def variables(self) -> dict[str, str]:
        # The files are all here; only the model's own code, or the user's, may want more.
        offline = {} if self.settings.trust_remote_code or self.plan.code else {"HF_HUB_OFFLINE": "1"}
        return offline | self.interpreter.variables_with(self.settings.env or {})
