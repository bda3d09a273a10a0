"""Reads parts of a checkpoint, whichever transformers saved it. Shards that hold no such part need not be there."""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...generation.backend import LoadError
from ...metadata.petals import BLOCK_WEIGHT, block_of

FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference


def read_ends(folder: Path) -> dict[str, Tensor]:
    """What lies outside the blocks."""
    weights = _read(folder, lambda name: block_of(name) is None)
    return {name.removeprefix("model.").removeprefix("transformer."): weight for name, weight in weights.items()}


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
