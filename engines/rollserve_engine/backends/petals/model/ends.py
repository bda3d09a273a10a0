"""The client's part of a model, on our kernels: the embedding before the swarm's blocks, and the head after them."""

import threading
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ....generation.backend import LoadError
from ....kernels.interface import Kernels
from ....metadata.architectures import Config
from ....metadata.description import Description, Norm
from ....metadata.families import describe
from ....modeling.decoder import Decoder
from ....modeling.packing import Packer
from ....runners.base import DTYPES
from ....weights.dense import all_lazy
from .checking import build_checked, relative_error, require_agreement
from .reference import Reference
from .weights import ENDS, read_part

MAX_ROWS = 256
# BLOOM's and Falcon's ends are Llama's, but for their names and their kind of norm.
LLAMA_NAMES = {"word_embeddings": "embed_tokens", "ln_f": "norm"}
FIRST_NORM = "word_embeddings_layernorm"  # BLOOM's alone


class ClientModel:
    """It may be called from several threads."""

    def __init__(self, description: Description, weights: Mapping[str, Tensor], kernels: Kernels[Any]) -> None:
        self.kernels, self._lock = kernels, threading.Lock()
        self._epsilon = description.final_norm.epsilon
        names = f"{FIRST_NORM}.weight", f"{FIRST_NORM}.bias"
        self._first_norm = [weights[name].to(torch.float32, copy=True) for name in names if name in weights]
        ends = replace(description, layers=(), deepstack=0)
        try:
            self._decoder = Decoder(ends, weights, Packer(kernels), MAX_ROWS, lambda progress: None)
        except KeyError as error:
            raise LoadError(f"the checkpoint lacks {error.args[0]}") from error
        self._program, self._last_norm = self._decoder.program, kernels.program(self._decoder.program.ops)
        self.vocabulary_size = min(self._decoder.head.outputs, self._program.embeddings[0].table.outputs)
        self.width = self._program.residual.shape[1]

    def embed(self, tokens: list[int], start: int) -> Tensor:
        """[1, tokens, width], on the CPU."""
        states, device = torch.empty(len(tokens), self.width, dtype=self.kernels.dtype), self.kernels.device
        for first in range(0, len(tokens), MAX_ROWS):
            ids = torch.tensor(tokens[first : first + MAX_ROWS], device=device)
            with self._lock:
                self._decoder.embed(ids, torch.arange(start + first, start + first + len(ids), device=device), ())
                states[first : first + len(ids)] = self._program.residual[: len(ids)]
        if self._first_norm:
            weight, bias = self._first_norm
            states = functional.layer_norm(states.float(), [self.width], weight, bias, self._epsilon)
        return states[None]

    def logits(self, states: Tensor) -> Tensor:
        parts = []
        for rows in states.split(MAX_ROWS):
            with self._lock:
                self._program.rows.value = len(rows)
                self._program.residual[: len(rows)] = rows
                self._last_norm()
                parts.append(self._decoder.logits(self._program.normed[: len(rows)]))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def best(self, logits: Tensor) -> list[tuple[int, float]]:
        """Each row's argmax and its log-probability."""
        with self._lock:
            return list(zip(*self.kernels.argmax_with_logprob(logits), strict=True))


def load_ends(path: Path, reference: Reference, device: torch.device, threads: int) -> ClientModel:
    def build(kernels: Kernels[Any]) -> ClientModel:
        weights = read_part(path, ENDS)
        model = ClientModel(describe(reference.config), all_lazy(weights) if reference.quantized else weights, kernels)
        embedded, logits = reference.states[0][0], reference.logits
        assert logits is not None
        for what, ours, expected in (
            ("the embedding", model.embed(reference.prompts[0].tolist(), 0)[0], embedded),
            ("the output of the head", model.logits(embedded[: len(logits)]), logits),
        ):
            error = relative_error(ours, expected, expected.norm(dim=-1))
            require_agreement(what, error, kernels, has_codes=reference.quantized)
        return model

    return build_checked(build, device, reference.weight_dtype, threads)


def load_stock_ends(path: Path, config: Config, dtype: str, device: torch.device, threads: int) -> ClientModel:
    """Of a model that only Petals' own blocks compute."""

    def read() -> dict[str, Tensor]:
        weights = {}
        for name, weight in read_part(path, ENDS).items():
            module, _, part = name.removeprefix("transformer.").rpartition(".")
            weights[f"{LLAMA_NAMES.get(module, module)}.{part}"] = weight
        return weights

    is_llama = config["model_type"] == "llama"
    norm = Norm(config.get("rms_norm_eps", 1e-6)) if is_llama else Norm(config.get("layer_norm_epsilon", 1e-5), True)
    description = Description("llama", (), norm, tied=config.get("tie_word_embeddings", not is_llama))
    stored = next((weight.dtype for weight in read().values() if weight.dim() == 2), torch.float32)
    return build_checked(
        lambda kernels: ClientModel(description, read(), kernels), device, DTYPES.get(dtype, stored), threads
    )
