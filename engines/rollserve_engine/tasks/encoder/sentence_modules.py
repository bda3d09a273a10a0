"""From tokens' vectors to a text's, as a sentence-transformers checkpoint's modules.json prescribes."""

from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ...generation.backend import LoadError
from ...metadata.tasks import SENTENCE_MODULES
from ..checkpoint import TaskCheckpoint


def _weighted_mean(vectors: Tensor, skipped: int) -> Tensor:
    weights = torch.arange(skipped + 1, skipped + len(vectors) + 1, dtype=vectors.dtype)
    return weights @ vectors / weights.sum()


# Each takes the vectors that count, and how many of a prompt's came before them. Several are joined in this order.
POOLINGS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "cls": lambda vectors, _: vectors[0],
    "max": lambda vectors, _: vectors.amax(0),
    "mean": lambda vectors, _: vectors.mean(0),
    "mean_sqrt_len_tokens": lambda vectors, _: vectors.sum(0) / len(vectors) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda vectors, _: vectors[-1],
}
OLDER_FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
DJL_NAMES = {"mean_sqrt_len": "mean_sqrt_len_tokens"}


def normalize(vector: Tensor) -> Tensor:
    return nn.functional.normalize(vector, dim=-1)


class SentenceModules:
    """Without a modules.json: the mean, or for a decoder the last token, and nothing after it."""

    def __init__(self, checkpoint: TaskCheckpoint) -> None:
        self._checkpoint = checkpoint
        decoder = any(name.endswith("ForCausalLM") for name in checkpoint.config.architectures or ())
        self._modes = ["lasttoken" if decoder and getattr(checkpoint.config, "is_causal", True) else "mean"]
        self._pools_prompt = True
        self._layers: list[Callable[[Tensor], Tensor]] = []
        for module in checkpoint.files.read_json(SENTENCE_MODULES) or ():
            self._add(module["type"], module["path"])
        if checkpoint.settings.pooling:
            self._modes = [DJL_NAMES.get(checkpoint.settings.pooling, checkpoint.settings.pooling)]
        if unknown := [mode for mode in self._modes if mode not in POOLINGS]:
            raise LoadError(f"the pooling {unknown[0]!r} is not known; they are {', '.join(POOLINGS)}")
        # A request may do without the last normalisation, or ask for one.
        self.normalizes = self._layers[-1:] == [normalize]
        if self.normalizes:
            self._layers.pop()
        if checkpoint.settings.normalize is not None:
            self.normalizes = checkpoint.settings.normalize

        text = checkpoint.files.read_json("sentence_bert_config.json") or {}
        self.max_length: int | None = text.get("max_seq_length")
        self.lower_case = bool(text.get("do_lower_case"))
        model = checkpoint.files.read_json("config_sentence_transformers.json") or {}
        self.prompts: dict[str, str] = model.get("prompts") or {}
        self.default_prompt: str | None = model.get("default_prompt_name")
        self.dimensions: int | None = model.get("truncate_dim")

    def pool(self, vectors: Tensor, prompt_tokens: int = 0) -> Tensor:
        skipped = 0 if self._pools_prompt else min(prompt_tokens, len(vectors) - 1)
        vector = torch.cat([POOLINGS[mode](vectors[skipped:], skipped) for mode in self._modes])
        for layer in self._layers:
            vector = layer(vector)
        return vector

    def _add(self, kind: str, folder: str) -> None:
        match kind.partition(".")[0], kind.rpartition(".")[2]:
            case "sentence_transformers", "Transformer" if folder in ("", "."):
                pass
            case "sentence_transformers", "Pooling":
                self._read_pooling(self._config(folder))
            case "sentence_transformers", "Dense":
                self._layers.append(self._dense(folder))
            case "sentence_transformers", "Normalize":
                self._layers.append(normalize)
            case _:
                raise LoadError(
                    f"{SENTENCE_MODULES} has a module that is not built in, {kind} in {folder!r}; "
                    "serve the model with sentence-transformers from a model.py"
                )

    def _config(self, folder: str) -> Any:
        name = str(PurePosixPath(folder, "config.json"))
        if (config := self._checkpoint.files.read_json(name)) is None:
            raise LoadError(f"{SENTENCE_MODULES} needs {name}, which is missing: copy the model's folders too")
        return config

    def _read_pooling(self, config: Any) -> None:
        flagged = [mode for mode, flag in zip(POOLINGS, OLDER_FLAGS, strict=True) if config.get(f"pooling_mode_{flag}")]
        modes = config.get("pooling_mode") or flagged or "mean"
        self._modes = [modes] if isinstance(modes, str) else modes
        self._pools_prompt = config.get("include_prompt", True)

    def _dense(self, folder: str) -> nn.Module:
        config = self._config(folder)
        if config.get("use_residual") or config.get("module_input_name", "sentence_embedding") != "sentence_embedding":
            raise LoadError(f"{folder} is a dense layer with a residual or for each token, which is not built in")
        name = config.get("activation_function", "torch.nn.Tanh")
        activation = getattr(nn, name.rpartition(".")[2], None) if name.startswith("torch.nn.") else None
        if activation is None:
            raise LoadError(f"the activation {name} of {folder} is not one of torch.nn")
        if file := self._checkpoint.files.file(f"{folder}/model.safetensors"):
            weights = load_file(file)
        elif file := self._checkpoint.files.file(f"{folder}/pytorch_model.bin"):
            weights = torch.load(file, map_location="cpu", weights_only=True)
        else:
            raise LoadError(f"{SENTENCE_MODULES} needs {folder}/model.safetensors, which is missing")
        linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
        linear.load_state_dict({name.removeprefix("linear."): weight for name, weight in weights.items()})
        return nn.Sequential(linear, activation()).eval().requires_grad_(False)
