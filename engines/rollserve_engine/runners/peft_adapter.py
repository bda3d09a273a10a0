"""A PEFT adapter, merged into its base model so that every runner can serve it."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import peft
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from ..generation.backend import LoadError

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
GENERATING_TASKS = (None, "CAUSAL_LM", "SEQ_2_SEQ_LM")
LONGEST_CAUSE = 400  # characters; PEFT lists every key that it misses


class PeftAdapter:
    def __init__(self, path: str) -> None:
        self._path = path
        # PEFT would look on the hub for a file that is not here.
        for names in (("adapter_config.json",), WEIGHT_FILES):
            if not any((Path(path) / name).is_file() for name in names):
                raise LoadError(f"the adapter in {path} has no {names[0]}")
        self._kind = "PEFT"
        with self._explained("cannot be read"):
            config = self._config()
            self._kind = peft.PeftType(config.peft_type).value
        with self._explained("cannot be served"):
            if config.task_type not in GENERATING_TASKS:
                raise ValueError(f"it is for the task {config.task_type}, which does not generate text")
            if config.is_prompt_learning or config.is_adaption_prompt:
                raise ValueError("it adds virtual tokens, which cannot be merged into the weights")
            if getattr(config, "alora_invocation_tokens", None):
                raise ValueError("an activated LoRA applies to some tokens only, so it cannot be merged")
            if config.peft_type == peft.PeftType.XLORA:
                raise ValueError("it mixes adapters token by token, so it cannot be merged")

    def _config(self) -> Any:
        return peft.PeftConfig.from_pretrained(self._path)

    @contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = " ".join(str(error).split())[:LONGEST_CAUSE] or type(error).__name__
            raise LoadError(f"the {self._kind} adapter in {self._path} {what}: {cause}") from error

    def attach(self, model: Any) -> Any:
        """Put the adapter's layers into the model, and return PEFT's wrapper of it."""
        with self._explained("does not fit its base model"):
            self._fit_vocabulary(model)
            return peft.PeftModel.from_pretrained(
                model, self._path, config=self._config(), torch_device="cpu", strict_adapter_check="error"
            )

    def _fit_vocabulary(self, model: Any) -> None:
        """An adapter that was trained with added tokens brings a whole embedding, of another size."""
        embedding = model.get_input_embeddings()
        name = next(name for name, module in model.named_modules() if module is embedding)
        for key, weight in peft.load_peft_weights(self._path, device="cpu").items():
            if key.endswith((f"{name}.weight", f"{name}.base_layer.weight")) and len(weight) != len(embedding.weight):
                model.resize_token_embeddings(len(weight), mean_resizing=False)
                return

    def merge(self, wrapped: Any) -> Any:
        # Merging into a tied matrix would change its other use too.
        uses = Counter(weight.data_ptr() for _, weight in wrapped.named_parameters(remove_duplicate=False))
        for layer in wrapped.modules():
            if isinstance(layer, BaseTunerLayer):
                base = layer.get_base_layer()
                if isinstance(base, nn.Linear | nn.Embedding) and uses[base.weight.data_ptr()] > 1:
                    uses[base.weight.data_ptr()] -= 1
                    base.weight = nn.Parameter(base.weight.clone(), requires_grad=False)
        with self._explained("cannot be merged"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="(?s).*tie_word_embeddings")
            return wrapped.merge_and_unload().eval().requires_grad_(False)
