"""Reads the client's part of a checkpoint, or a server's blocks. Shards that hold no such part need not be there."""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.nn import functional

from ...generation.backend import LoadError
from ...metadata.architectures import Config
from ...metadata.petals import BLOCK_WEIGHT, block_of
from ...runners.base import DTYPES

FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference
LAYER_NORM = ("weight", "bias")
# The embeddings, the norm that follows them, and the last norm.
NAMES = {
    "llama": ("embed_tokens", None, "norm"),
    "bloom": ("word_embeddings", "word_embeddings_layernorm", "ln_f"),
    "falcon": ("word_embeddings", None, "ln_f"),
}


class ClientModel:
    """The embeddings before the swarm's blocks, and the norm and the head after them."""

    def __init__(self, folder: Path, config: Config, device: torch.device, dtype: str) -> None:
        stored, is_llama = _read(folder, lambda name: block_of(name) is None), config["model_type"] == "llama"
        weights = {name.removeprefix("model.").removeprefix("transformer."): stored[name] for name in stored}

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


def read_block(folder: Path, block: int) -> dict[str, Tensor]:
    weights = _read(folder, lambda name: block_of(name) == block)
    return {BLOCK_WEIGHT.sub(r"\2", name): weight for name, weight in weights.items()}


def _read(folder: Path, wanted: Callable[[str], bool]) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for file in _files(folder, wanted):
        try:
            if file.suffix == ".bin":
                everything = torch.load(file, "cpu", weights_only=True)
                weights |= {name: weight for name, weight in everything.items() if wanted(name)}
                continue
            with safe_open(str(file), "pt") as tensors:
                weights |= {name: tensors.get_tensor(name) for name in filter(wanted, tensors.keys())}
        except (OSError, RuntimeError, SafetensorError) as error:
            raise LoadError(f"{file} is missing, damaged or incomplete: {error}") from error
    return weights


def _files(folder: Path, wanted: Callable[[str], bool]) -> list[Path]:
    for name in FILES:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            shards = json.loads(index.read_bytes())["weight_map"]
            return sorted({folder / shard for weight, shard in shards.items() if wanted(weight)})
    raise LoadError(f"{folder} has no {' or '.join(FILES)}, and no index of shards")
