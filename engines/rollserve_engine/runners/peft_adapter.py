"""A PEFT adapter, merged into its base model so that every runner and task can serve it."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from ..generation.backend import LoadError
from ..kernels.lazy_tensor import identity
from ..metadata.lora import CONFIG_FILE, WEIGHT_FILES, WEIGHT_PREFIX
from .matrices import dequantize

GENERATING_TASKS = (None, "CAUSAL_LM", "SEQ_2_SEQ_LM")
LONGEST_CAUSE = 400  # characters; PEFT lists every key that it misses


class PeftAdapter:
    def __init__(self, location: str, revision: str | None = None) -> None:
        self.location, self._revision, self._kind = location, revision, "PEFT"
        if Path(location).is_absolute() or Path(location).is_dir():  # PEFT would look on the hub for a missing file.
            for names in ((CONFIG_FILE,), WEIGHT_FILES):
                if not any(Path(location, name).is_file() for name in names):
                    raise LoadError(f"the adapter in {location} has no {names[0]}")
        with self._explained("cannot be read"):
            config: Any = peft.PeftConfig.from_pretrained(location, revision=revision)
            self.config, self._kind = config, peft.PeftType(config.peft_type).value
            weights = peft.load_peft_weights(location, device="cpu", revision=revision)
        self.shapes = {name.removeprefix(WEIGHT_PREFIX): weight.shape for name, weight in weights.items()}
        with self._explained("cannot be served"):
            if config.is_prompt_learning or config.is_adaption_prompt:
                raise ValueError("it adds virtual tokens, which cannot be merged into the weights")
            if getattr(config, "alora_invocation_tokens", None):
                raise ValueError("an activated LoRA applies to some tokens only, so it cannot be merged")
            if config.peft_type == peft.PeftType.XLORA:
                raise ValueError("it mixes adapters token by token, so it cannot be merged")

    def check_generates_text(self) -> None:
        with self._explained("cannot be served"):
            if self.config.task_type not in GENERATING_TASKS:
                raise ValueError(f"it is for the task {self.config.task_type}, which does not generate text")

    def base_model(self) -> tuple[str, str | None]:
        """Its id and revision."""
        if not self.config.base_model_name_or_path:
            raise LoadError(f"the adapter in {self.location} names no base model")
        return self.config.base_model_name_or_path, self.config.revision

    @contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = " ".join(str(error).split())[:LONGEST_CAUSE] or type(error).__name__
            raise LoadError(f"the {self._kind} adapter in {self.location} {what}: {cause}") from error

    def dequantize_targets(self, model: Any, dtype: torch.dtype) -> int:
        """Only dense weights can be merged into, or replaced. Returns the bytes that this took."""
        modules = {
            ".".join(parts[:end]) for key in self.shapes for parts in [key.split(".")] for end in range(len(parts))
        }
        weights = model.named_parameters(remove_duplicate=False)
        return dequantize(model, dtype, [weight for name, weight in weights if name.rpartition(".")[0] in modules])

    def attach(self, model: Any, unused: tuple[str, ...] = ()) -> Any:
        """Put the adapter's layers into the model, and return PEFT's wrapper.

        Every weight must match, except those whose names begin with one of `unused`.
        """
        with self._explained("does not fit its base model"):
            with suppress(NotImplementedError):  # Not every task's model has a token embedding.
                self._fit_vocabulary(model)
            options: dict[str, Any] = {"revision": self._revision, "torch_device": "cpu"}
            options["strict_adapter_check"] = "ignore" if unused else "error"
            wrapped = peft.PeftModel.from_pretrained(model, self.location, **options)
            if unused:  # Only this call tells which weights did not match.
                found = wrapped.load_adapter(self.location, wrapped.active_adapter, **options)
                for kind, keys in (("unexpected", found.unexpected_keys), ("missing", found.missing_keys)):
                    if names := [key for key in keys if not key.removeprefix(WEIGHT_PREFIX).startswith(unused)]:
                        raise ValueError(f"found {kind} adapter keys: {names}")
            return wrapped

    def _fit_vocabulary(self, model: Any) -> None:
        """An adapter that was trained with added tokens brings a whole embedding, of another size."""
        embedding = model.get_input_embeddings()
        names = [name for name, module in model.named_modules() if module is embedding]
        suffixes = tuple(f"{name}{end}" for name in names for end in (".weight", ".base_layer.weight"))
        for key, shape in self.shapes.items():
            if key.endswith(suffixes) and shape[0] != len(embedding.weight):
                model.resize_token_embeddings(shape[0], mean_resizing=False)
                return

    def merge(self, wrapped: Any) -> Any:
        # PEFT may have renamed some targets, such as experts, which `dequantize_targets` then missed.
        layers = [layer.get_base_layer() for layer in wrapped.modules() if isinstance(layer, BaseTunerLayer)]
        dequantize(wrapped, None, [weight for layer in layers for weight in layer.parameters(recurse=False)])
        # Merging into a tied matrix would change its other use too.
        uses = Counter(identity(weight) for _, weight in wrapped.named_parameters(remove_duplicate=False))
        for base in layers:
            if isinstance(base, nn.Linear | nn.Embedding) and uses[identity(base.weight)] > 1:
                uses[identity(base.weight)] -= 1
                base.weight = nn.Parameter(base.weight.clone(), requires_grad=False)
        with self._explained("cannot be merged"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="(?s).*tie_word_embeddings")
            return wrapped.merge_and_unload().eval().requires_grad_(False)
