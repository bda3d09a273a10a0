"""The client's part of the model: the embeddings before the swarm's blocks, and the norm and the head after them."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from ...generation.backend import LoadError
from ...metadata.architectures import Config
from .weights import read_ends

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
LAYER_NORM = ("weight", "bias")
# The embeddings, the norm that follows them, and the last norm.
NAMES = {
    "llama": ("embed_tokens", None, "norm"),
    "bloom": ("word_embeddings", "word_embeddings_layernorm", "ln_f"),
    "falcon": ("word_embeddings", None, "ln_f"),
}


class Ends:
    def __init__(self, folder: Path, config: Config, device: torch.device, dtype: str) -> None:
        weights, is_llama = read_ends(folder), config["model_type"] == "llama"

        def take(name: str) -> Tensor:
            if name not in weights:
                raise LoadError(f"the checkpoint lacks the weight {name}")
            return weights[name].to(device, DTYPES.get(dtype, torch.float32 if device.type == "cpu" else None))

        def norm(name: str) -> list[Tensor]:
            return [take(f"{name}.{part}") for part in LAYER_NORM[: 1 if is_llama else 2]]

        embeddings, first_norm, last_norm = NAMES[config["model_type"]]
        self._embeddings = take(f"{embeddings}.weight")
        self._first_norm, self._last_norm = norm(first_norm) if first_norm else None, norm(last_norm)
        tied = config.get("tie_word_embeddings", not is_llama) and "lm_head.weight" not in weights
        self._head = self._embeddings if tied else take("lm_head.weight")
        self._epsilon = config.get("rms_norm_eps", 1e-6) if is_llama else config.get("layer_norm_epsilon", 1e-5)
        self.vocabulary_size, self.width = self._head.shape

    def embed(self, tokens: list[int]) -> Tensor:
        """[1, tokens, width], on the CPU."""
        states = self._embeddings[torch.tensor([tokens], dtype=torch.int64)]
        return (self._normalize(states, self._first_norm) if self._first_norm else states).cpu()

    def logits(self, states: Tensor) -> Tensor:
        return functional.linear(self._normalize(states.to(self._head), self._last_norm), self._head).float().cpu()

    def _normalize(self, states: Tensor, norm: list[Tensor]) -> Tensor:
        if len(norm) == 1:
            return functional.rms_norm(states, [self.width], norm[0], self._epsilon)
        return functional.layer_norm(states, [self.width], norm[0], norm[1], self._epsilon)
