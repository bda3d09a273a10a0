"""The files of a transformers or PEFT checkpoint, and whether they are all there."""

import json
from collections.abc import Callable, Iterable
from fnmatch import filter as matching
from pathlib import Path
from typing import Any

from rollserve_engine.metadata.architectures import Config

from ..errors import LoadFailed

ConfigCheck = Callable[[Config], None]  # raises LoadFailed for a config.json that cannot be served
WeightFilter = Callable[[str], bool]  # whether the weight of this name will be read

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
# Each in order of preference.
WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")
ADAPTER_PATTERNS = ("adapter_model.safetensors", "adapter_model.bin")
WHOLE = ("model.safetensors", "pytorch_model.bin")
COPY_ALL = "copy all of the checkpoint's files"


def read_config(file: Path) -> dict[str, Any]:
    try:
        config = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise LoadFailed(f"cannot read {file}: {error}") from error
    if not isinstance(config, dict):
        raise LoadFailed(f"{file} does not hold a JSON object")
    return config


def preferred(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """The names that match the first pattern which any name matches."""
    names = sorted(names)
    return next(filter(None, (matching(names, pattern) for pattern in patterns)), [])


def _present(directory: Path, patterns: Iterable[str]) -> list[Path]:
    names = (file.name for file in directory.iterdir() if file.is_file())
    return [directory / name for name in preferred(names, patterns)]


def has_weights(directory: Path) -> bool:
    return (directory / CONFIG).is_file() and bool(_present(directory, WEIGHT_PATTERNS))


def index_of(weights: list[str]) -> str | None:
    """The file that lists the shards, if these are shards."""
    return None if not weights or set(weights) & set(WHOLE) else WHOLE[weights[0].endswith(".bin")] + ".index.json"


def shards_in(index: Path, needs: WeightFilter | None) -> set[str]:
    return {shard for name, shard in read_config(index).get("weight_map", {}).items() if not needs or needs(name)}


def weights_in(directory: Path, needs: WeightFilter | None = None) -> list[Path]:
    weights = _present(directory, WEIGHT_PATTERNS)
    if not weights:
        raise LoadFailed(f"{directory} has no weights ({' or '.join(WEIGHT_PATTERNS)})", COPY_ALL)
    if (index := index_of([file.name for file in weights])) and (directory / index).is_file():
        shards = shards_in(directory / index, needs)
        if missing := sorted(shard for shard in shards if not (directory / shard).is_file()):
            raise LoadFailed(
                f"{directory} lacks {len(missing)} of {len(shards)} weight files, such as {missing[0]}", COPY_ALL
            )
    return weights


def adapter_in(directory: Path) -> dict[str, Any] | None:
    """Its adapter_config.json. A merged checkpoint may have one left over, but then has no adapter's weights."""
    if not (directory / ADAPTER_CONFIG).is_file():
        return None
    if _present(directory, ADAPTER_PATTERNS):
        return read_config(directory / ADAPTER_CONFIG)
    if has_weights(directory):
        return None
    raise LoadFailed(f"{directory} has an {ADAPTER_CONFIG} but no {' or '.join(ADAPTER_PATTERNS)}")
