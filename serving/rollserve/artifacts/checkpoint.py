"""The files of a transformers, PEFT or GGUF checkpoint, and whether they are all there."""

import json
import os
from collections.abc import Callable, Iterable
from fnmatch import filter as matching
from pathlib import Path
from typing import Any

from rollserve_engine.metadata.architectures import Config
from rollserve_engine.metadata.files import (
    INDEX,
    WEIGHT_FILES,
    DamagedFile,
    refuse_lfs_pointer,
    shards_in,
    weights_entry,
)
from rollserve_engine.metadata.gguf.model import GgufModel, read_model
from rollserve_engine.metadata.gguf.names import part_names
from rollserve_engine.metadata.lora import WEIGHT_FILES as ADAPTER_FILES

from ..errors import LoadFailed
from .gguf_choice import listed, models_among

ConfigCheck = Callable[[Config], None]  # raises LoadFailed for a config.json that cannot be served
WeightFilter = Callable[[str], bool]  # whether the weight of this name will be read

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
COPY_ALL = "copy all of the checkpoint's files"
CONVERT = "name the checkpoint in transformers' format"
# What may lie there instead of weights that transformers reads, by the first pattern that a name matches.
OTHER_WEIGHTS = {
    "consolidated*.*": ("its weights are in Mistral's or Meta's own format", CONVERT),
    "*-of-*.safetensors": (f"its shards have no {WEIGHT_FILES[1]}", COPY_ALL),
    "*-of-*.bin": (f"its shards have no {WEIGHT_FILES[3]}", COPY_ALL),
    "*.safetensors": (
        "transformers reads no file of that name",
        f"rename it to {WEIGHT_FILES[0]}, or name it as transformers_weights in {CONFIG}",
    ),
    **dict.fromkeys(("*.onnx", "*.h5", "*.msgpack"), ("its weights are not PyTorch's", CONVERT)),
}


def read_config(file: Path) -> dict[str, Any]:
    try:
        refuse_lfs_pointer(file)
        config = json.loads(file.read_bytes())
    except DamagedFile as error:
        raise LoadFailed(str(error), error.fix) from error
    except (OSError, ValueError, RecursionError) as error:
        raise LoadFailed(f"cannot read {file}: {error}") from error
    if not isinstance(config, dict):
        raise LoadFailed(f"{file} does not hold a JSON object")
    return config


def refuse_dangling_link(file: Path) -> None:
    """A snapshot that was copied or mounted without the rest of the hub's cache consists of these."""
    if file.is_symlink() and not file.exists():
        fix = "bring its target too, or copy the files with `cp -rL`"
        raise LoadFailed(f"{file} is a link to {os.readlink(file)}, which does not exist", fix)


def refuse_other_weights(names: Iterable[str], problem: str) -> None:
    """Adds the cause to `problem`, if the names of the files that are there show it."""
    visible = sorted(name for name in names if not name.startswith("."))
    for pattern, (cause, fix) in OTHER_WEIGHTS.items():
        if found := matching(visible, pattern):
            raise LoadFailed(f"{problem}, but has {found[0]}: {cause}", fix)


def has_weights(directory: Path) -> bool:
    if not (directory / CONFIG).is_file():
        return False
    return bool(weights_entry(read_config(directory / CONFIG), lambda name: (directory / name).is_file()))


def gguf_in(directory: Path) -> Path | None:
    """The GGUF model that a directory stands for. Weights that transformers reads come first."""
    models = models_among(os.listdir(directory))
    if not models or has_weights(directory):
        return None
    if len(models) > 1:
        problem = f"{directory} has {len(models)} GGUF models: {listed(models)}"
        raise LoadFailed(problem, "name one of the files, as the model or as its option.model_id")
    return directory / models[0]


def read_gguf(file: Path) -> GgufModel:
    parts = [file.with_name(name) for name in part_names(file.name)]
    for part in parts:
        refuse_dangling_link(part)
    try:
        return read_model(next(filter(Path.is_file, parts), file))  # Any part tells which others are missing.
    except DamagedFile as error:
        raise LoadFailed(str(error), error.fix) from error
    except OSError as error:
        raise LoadFailed(f"cannot read {error.filename}: {error.strerror}", "let the server's user read it") from error


def shards_of(index: Path, needs: WeightFilter | None) -> list[str]:
    try:
        return shards_in(index, needs)
    except DamagedFile as error:
        raise LoadFailed(str(error), error.fix) from error


def weights_in(directory: Path, config: Config, needs: WeightFilter | None = None) -> list[Path]:
    """Those that transformers would read."""
    named = config.get("transformers_weights")
    entry = weights_entry(config, lambda name: (directory / name).is_file())
    if entry is None:
        for name in [named] if isinstance(named, str) else WEIGHT_FILES:
            refuse_dangling_link(directory / name)
        if isinstance(named, str):
            raise LoadFailed(f"{directory} lacks {named}, which its {CONFIG} names as transformers_weights", COPY_ALL)
        problem = f"{directory} has no weights ({WEIGHT_FILES[0]}, {WEIGHT_FILES[2]}, or an index of shards)"
        refuse_other_weights(os.listdir(directory), problem)
        raise LoadFailed(problem, COPY_ALL)
    names = shards_of(directory / entry, needs) if entry.endswith(INDEX) else [entry]
    if outside := [name for name in (entry, *names) if os.path.normpath(name).startswith(("/", "../"))]:
        raise LoadFailed(f"{directory} names weights outside itself: {outside[0]}", COPY_ALL)
    if missing := [name for name in names if not (directory / name).is_file()]:
        refuse_dangling_link(directory / missing[0])
        raise LoadFailed(
            f"{directory} lacks {len(missing)} of {len(names)} weight files, such as {missing[0]}", COPY_ALL
        )
    return [directory / name for name in names]


def adapter_in(directory: Path) -> dict[str, Any] | None:
    """Its adapter_config.json. A merged checkpoint may have one left over, but then has no adapter's weights."""
    if not (directory / ADAPTER_CONFIG).is_file():
        return None
    if any((directory / name).is_file() for name in ADAPTER_FILES):
        return read_config(directory / ADAPTER_CONFIG)
    if has_weights(directory):
        return None
    raise LoadFailed(f"{directory} has an {ADAPTER_CONFIG} but no {' or '.join(ADAPTER_FILES)}")
