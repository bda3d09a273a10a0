"""The model under test, as one local folder from which every contender takes its weights."""

import json
import math
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors import safe_open

from benchmarks.workspace import BenchmarkError
from rollserve_engine.metadata.gguf.model import GgufModel, read_model

_IN_A_LAYER = re.compile(r"\.\d+\.")


@dataclass(frozen=True)
class ModelShape:
    """The sizes of a dense decoder that decide how much work a token takes."""

    layers: int
    layer_weights: int
    """In the matrices of all the layers together."""
    head_weights: int
    query_width: int
    key_width: int

    @property
    def cache_bytes_per_token(self) -> int:
        """A key and a value in each layer, in 16 bits."""
        return self.layers * self.key_width * 2 * 2


@dataclass(frozen=True)
class ModelFolder:
    name: str
    folder: Path

    @classmethod
    def fetch(cls, name: str) -> "ModelFolder":
        """`name` is a local folder or a model on the Hugging Face Hub."""
        checkpoint = cls(name, Path(name).resolve() if Path(name).is_dir() else _download(name))
        if not checkpoint.weight_bytes or not checkpoint.tokenizer_file.exists():
            raise BenchmarkError(f"{name} needs safetensors weights and a tokenizer.json")
        return checkpoint

    @property
    def short_name(self) -> str:
        return Path(self.name).name

    @property
    def tokenizer_file(self) -> Path:
        return self.folder / "tokenizer.json"

    @property
    def weight_bytes(self) -> int:
        return sum(file.stat().st_size for file in self._weight_files())

    @property
    def fingerprint(self) -> str:
        """Changes with the weights, so that a stale conversion is not reused."""
        files = (f"{file} {file.stat().st_size} {file.stat().st_mtime_ns}" for file in self._weight_files())
        return "\n".join(files)

    @property
    def is_float32(self) -> bool:
        return all(dtype == "F32" for dtype, _ in self._layer_matrices)

    @cached_property
    def shape(self) -> ModelShape:
        config = json.loads((self.folder / "config.json").read_text())

        def size(*names: str) -> int:
            return int(next(filter(None, map(config.get, names)), 0))

        width, heads = size("hidden_size", "n_embd"), size("num_attention_heads", "n_head")
        head_width = size("head_dim") or width // heads
        return ModelShape(
            layers=size("num_hidden_layers", "n_layer"),
            layer_weights=sum(weights for _, weights in self._layer_matrices),
            head_weights=size("vocab_size") * width,
            query_width=heads * head_width,
            key_width=(size("num_key_value_heads") or heads) * head_width,
        )

    @cached_property
    def tensors(self) -> dict[str, tuple[str, list[int]]]:
        """Each one's type and shape, by its name."""
        found: dict[str, tuple[str, list[int]]] = {}
        for file in self._weight_files():
            with safe_open(file, framework="np") as tensors:
                names = tensors.keys()
                slices = {name: tensors.get_slice(name) for name in names}
                found |= {name: (one.get_dtype(), one.get_shape()) for name, one in slices.items()}
        return found

    @property
    def _layer_matrices(self) -> list[tuple[str, int]]:
        """Each one's type and number of weights."""
        in_layers = (self.tensors[name] for name in filter(_IN_A_LAYER.search, self.tensors))
        return [(dtype, math.prod(shape)) for dtype, shape in in_layers if len(shape) == 2]

    def _weight_files(self) -> list[Path]:
        return sorted(self.folder.glob("*.safetensors"))


class GgufFolder(ModelFolder):
    """One GGUF file, and a tokenizer.json. Of a mixture, only the experts that one token uses count as its work."""

    @property
    def file(self) -> Path:
        return self._weight_files()[0]

    @cached_property
    def shape(self) -> ModelShape:
        config, read = self._model.config, self._read_in_a_step()
        layers, width = config["num_hidden_layers"], config["hidden_size"]

        def mean_width(module: str) -> int:
            """Over all layers, since those of a hybrid do not all attend."""
            return int(sum(weights for name, (weights, _) in read.items() if module in name) // width // layers)

        in_layers = sum(weights for name, (weights, _) in read.items() if _IN_A_LAYER.search(name))
        head = config["vocab_size"] * width
        return ModelShape(layers, in_layers, head, mean_width(".attn_output."), mean_width(".attn_k."))

    @property
    def step_bytes(self) -> int:
        return sum(size for _, size in self._read_in_a_step().values())

    def _read_in_a_step(self) -> dict[str, tuple[int, int]]:
        """The weights and the bytes of each matrix."""
        config, read = self._model.config, {}
        for tensor in self._model.tensors:
            if len(tensor.shape) == 3:
                weights = tensor.weights // tensor.shape[0] * config["num_experts_per_tok"]
                read[tensor.name] = weights, tensor.type.stored_bytes(weights)
            elif len(tensor.shape) == 2 and (tensor.name != "token_embd.weight" or config["tie_word_embeddings"]):
                read[tensor.name] = tensor.weights, tensor.bytes
        return read

    @cached_property
    def _model(self) -> GgufModel:
        return read_model(self.file)

    def _weight_files(self) -> list[Path]:
        return sorted(self.folder.glob("*.gguf"))


def _download(name: str) -> Path:
    wanted = ["*.json", "*.safetensors", "merges.txt", "tokenizer.model"]
    try:
        return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*"]))
    except (OSError, ValueError) as error:
        raise BenchmarkError(f"cannot fetch the model {name}: {error}") from error
