"""Gets a model's files onto this machine, and refuses at once what no worker could load."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from rollserve_engine.capabilities.architectures import Config
from rollserve_engine.protocol.messages import LoadProgress

from ..config.model_settings import ModelSettings
from ..errors import LoadFailed
from ..workers.footprint import Footprint, measure
from .sources import HUB_ID, SCHEME, local_path

Report = Callable[[LoadProgress], None]
Judge = Callable[[Config], None]  # raises LoadFailed for a config.json that cannot be served

WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")  # in order of preference


class Files(NamedTuple):
    path: Path
    footprint: Footprint
    config: dict[str, Any]
    adapter: Path | None = None  # a PEFT checkpoint, of which `path` holds the base


def read_config(file: Path) -> dict[str, Any]:
    try:
        config = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise LoadFailed(f"cannot read {file}: {error}") from error
    if not isinstance(config, dict):
        raise LoadFailed(f"{file} does not hold a JSON object")
    return config


def _find(settings: ModelSettings, directory: Path | None, report: Report, judge: Judge) -> Path:
    model_id = settings.model_id
    if model_id is None:
        assert directory
        return directory
    if SCHEME.match(model_id) and not model_id.startswith("file:"):
        raise LoadFailed(
            f"option.model_id: {model_id.partition(':')[0]}: URLs are not supported; give a hub id or a directory"
        )
    for base in filter(None, (directory, Path.cwd())):
        path = local_path(model_id, base)
        if path and path.is_dir():
            return path
    if not HUB_ID.fullmatch(model_id):
        raise LoadFailed(f"option.model_id: there is no directory {model_id!r}, and it is not a hub id")
    from .hub import download  # The hub client is slow to import, and local models do not need it.

    return download(model_id, settings, report, judge)


def fetch_for_handler(settings: ModelSettings, directory: Path | None, report: Report) -> Files:
    """For code that finds its own weights. A hub id is left to it, so the path is then the model's directory."""
    base = directory or Path.cwd()
    path = local_path(settings.model_id, base) if settings.model_id else None
    return Files(path if path and path.is_dir() else base, Footprint(), {})


def fetch(settings: ModelSettings, directory: Path | None, report: Report, judge: Judge) -> Files:
    """The directory with the checkpoint, and what loading it will take. Blocks while it downloads."""
    path = _find(settings, directory, report, judge)
    if not (path / "config.json").is_file():
        raise LoadFailed(f"{path} has no config.json: put the checkpoint there, or name one with option.model_id")
    config = read_config(path / "config.json")
    judge(config)
    weights = next(filter(None, (list(path.glob(pattern)) for pattern in WEIGHT_PATTERNS)), None)
    if not weights:
        raise LoadFailed(f"{path} has no weights ({' or '.join(WEIGHT_PATTERNS)})")
    return Files(path, measure(weights, config), config)
