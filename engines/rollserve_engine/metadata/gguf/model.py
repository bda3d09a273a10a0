"""All that a GGUF file's header tells of its model, checked: a file that passes here can be loaded."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from ..architectures import Config
from .config import ARCHITECTURES, read_config
from .contents import Contents
from .header import StoredTensor, UnsupportedFile, quoted
from .shape import read_shape
from .tensor_types import FILE_TYPES
from .vocabulary import Vocabulary, read_vocabulary
from .weights.locate import locate_weights
from .weights.weight import Weight

MB = 1_000_000
# By `general.type`, or else `general.architecture`.
NOT_MODELS = {
    **dict.fromkeys(("mmproj", "clip", "clip-vision"), "a multimodal projector (mmproj)"),
    "adapter": "a LoRA adapter",
    "imatrix": "an importance matrix (imatrix)",
    "controlvector": "a control vector",
}
DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@dataclass(frozen=True)
class GgufModel:
    files: list[Path]
    config: Config  # what its config.json would be
    file_type: str  # such as Q4_K_M
    tensors: list[StoredTensor]  # those that hold weights
    weights: dict[str, Weight]  # by their names in a transformers checkpoint
    vocabulary: Vocabulary

    @property
    def parameters(self) -> int:
        return sum(tensor.weights for tensor in self.tensors)

    @property
    def widening_cost(self) -> str | None:
        """A sentence for the log, if any type is widened."""
        if not (widened := [tensor for tensor in self.tensors if tensor.type.is_widened]):
            return None
        stored = sum(tensor.bytes for tensor in widened) / MB
        held = sum(tensor.type.memory_bytes(tensor.weights) for tensor in widened) / MB
        cost = f"they take {held:,.0f} MB in memory, and {stored:,.0f} MB in the file"
        types = ", ".join(sorted({tensor.type.name for tensor in widened}))
        return f"{types} weights have no kernel and are widened to 8 bits: {cost}"


def _check_architecture(contents: Contents) -> None:
    if what := NOT_MODELS.get(contents.text("general.type", "")) or NOT_MODELS.get(contents.architecture):
        raise UnsupportedFile(contents.file, f"is {what}, not a model", "give the model's own GGUF file")
    if contents.text("general.architecture") not in ARCHITECTURES:
        known = ", ".join(sorted(ARCHITECTURES))
        cause = f"has the architecture {quoted(contents.architecture)}, and from a GGUF file only {known} are served"
        raise UnsupportedFile(contents.file, cause)
    if contents.keys.get(f"{contents.architecture}.pooling_type"):
        raise UnsupportedFile(contents.file, "is an embedding model, and from a GGUF file only text is generated")
    if not contents.tensors:
        raise UnsupportedFile(contents.file, "holds no weights", "give the model's own GGUF file")


def read_model(file: Path) -> GgufModel:
    """`file` may be any part of a split model. Raises DamagedFile, of which UnsupportedFile is a kind, or OSError."""
    contents = Contents(file)
    _check_architecture(contents)
    shape = read_shape(contents)
    config = read_config(contents, shape)
    weights = locate_weights(contents, shape, config)
    contents.refuse_unused()
    vocabulary = read_vocabulary(contents, shape.vocabulary)

    tensors = list({part.tensor.name: part.tensor for weight in weights.values() for part in weight.parts}.values())
    shares: Counter[str] = Counter()
    for tensor in tensors:
        shares[tensor.type.name] += tensor.weights
    ((commonest, _),) = shares.most_common(1)
    # For a quantized model it is the type of the few dense weights. Some activations overflow float16.
    wants_range = "BF16" in shares or contents.architecture.startswith(("gemma", "gpt-oss"))
    config["dtype"] = DTYPES.get(commonest, "bfloat16" if wants_range else "float16")
    config |= {f"{role}_token_id": vocabulary.ids.get(role) for role in ("bos", "eos")} | {"pad_token_id": None}
    file_type = FILE_TYPES.get(contents.integer("general.file_type", -1), commonest)
    return GgufModel(contents.files, config, file_type, tensors, weights, vocabulary)
