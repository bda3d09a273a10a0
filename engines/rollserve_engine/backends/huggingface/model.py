"""A loaded model as the back end needs it, whether it came from its checkpoint or from the packed cache."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...generation.backend import Report
from ...generation.defaults import GenerationDefaults
from ...imports import gc_paused
from ...metadata.architectures import Config
from ...protocol.config import EngineConfig
from ...protocol.control import LoadProgress
from ...runners.base import Runner

if TYPE_CHECKING:
    import torch

    from ...runners.checkpoint import Checkpoint
    from ...runners.probe import Probe


@dataclass
class ModelInfo:
    model_type: str
    text_config: Config
    vocabulary_size: int
    eos_token_ids: list[int]
    generation_defaults: GenerationDefaults
    weights: str  # in words
    weight_dtype: "torch.dtype"
    is_quantized: bool  # in its files
    parameters: int
    weight_bytes: int


@dataclass
class LoadedModel:
    info: ModelInfo
    runner: Runner
    tokenizer: Any
    # From a checkpoint
    probe: "Probe | None" = None
    why_no_adapters: str | None = None
    # From the packed cache
    mapped_from: str = ""
    mapped_bytes: int = 0
    logits_width: int = 0
    leases: object = None  # They keep its files there.


class ModelFiles:
    """Opens a checkpoint only if it is needed, since importing transformers takes seconds."""

    def __init__(self, config: EngineConfig, report: Report) -> None:
        self._config, self._report = config, report

    @cached_property
    def checkpoint(self) -> "Checkpoint":
        self._report(LoadProgress("importing transformers"))
        with gc_paused():
            from ...runners import loader  # noqa: F401 - It is needed next, and has most of the imports.
            from ...runners.open_checkpoint import open_checkpoint

        config = self._config
        checkpoint = open_checkpoint(config.model_path, config.trust_remote_code, config.adapter_path)
        checkpoint.check_runners_can_serve()
        return checkpoint

    @cached_property
    def tokenizer(self) -> Any:
        checkpoint = self.checkpoint
        self._report(LoadProgress("reading the tokenizer"))
        return checkpoint.open_tokenizer()

    @cached_property
    def stated_config(self) -> Config:
        """Without transformers' defaults. It is empty for a GGUF file."""
        if (path := Path(self._config.model_path)).is_file():
            return {}
        with suppress(OSError, ValueError):  # The checkpoint then says what is wrong.
            if isinstance(config := json.loads((path / "config.json").read_bytes()), dict):
                return config
        return dict(self.checkpoint.config.to_dict())
