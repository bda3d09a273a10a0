"""A checkpoint whose config, tokenizer and weights all come from one GGUF file, or from its parts."""

import logging
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from ...metadata.gguf.model import read_model
from ...weights.gguf.reader import read_weights
from ..checkpoint import Checkpoint, reading_weights
from .tokenizer import build_tokenizer
from .tokens import read_tokens

log = logging.getLogger(__name__)


class GgufCheckpoint(Checkpoint):
    def __init__(self, location: str, trust_remote_code: bool, adapter_path: str | None = None) -> None:
        transformers.logging.disable_progress_bar()
        self._location, self._revision, self._trust_remote_code = location, None, trust_remote_code
        with reading_weights():
            self._model = read_model(Path(location))
            self._tokens = read_tokens(self._model.vocabulary)
        self.adapter = None
        if adapter_path:
            from ..peft_adapter import PeftAdapter  # PEFT takes seconds to import.

            self.adapter = PeftAdapter(adapter_path)
        with self._explained("the model's keys", location):
            self.config = transformers.AutoConfig.for_model(**self._model.config)
        if cost := self._model.widening_cost:
            log.warning("%s", cost)

    @cached_property
    def quantization(self) -> str:
        return f"GGUF {self._model.file_type}"

    def weights(self) -> Mapping[str, Tensor]:
        with reading_weights():
            return read_weights(self._model)

    def matrix_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self._model.config["dtype"])
        return dtype

    def generation_config(self) -> Any:
        vocabulary = self._model.vocabulary
        with reading_weights():
            suppressed = vocabulary.suppressed.read() or None
        ids = {"bos_token_id": vocabulary.ids.get("bos"), "eos_token_id": self._tokens.end_ids or None}
        return transformers.GenerationConfig(**ids, suppress_tokens=suppressed)

    def file(self, name: str) -> None:
        """What lies beside a GGUF file may belong to any other model."""

    def open_tokenizer(self) -> Any:
        if self._adapter_with_tokenizer():
            return super().open_tokenizer()
        with reading_weights():
            return build_tokenizer(self._model.vocabulary, self._tokens)
