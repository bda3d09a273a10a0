"""What a model needs before a worker can be a client of a Petals swarm."""

import os
import sys
from importlib import metadata
from pathlib import Path

from rollserve_engine.metadata import petals
from rollserve_engine.metadata.architectures import Config

from ..artifacts.fetch import Files, Judge, Report, fetch
from ..config.settings.model import ModelSettings
from ..errors import LoadFailed
from .memory import MemoryEstimate
from .mode import HandlerPlan, Mode

TOKENIZER_FILES = (".json", ".txt", ".model", ".tiktoken", ".jinja", ".py")
EXPORT = "rollserve_engine.backends.petals.export"


def invalid_settings_reason(settings: ModelSettings, plan: HandlerPlan) -> str | None:
    if plan.mode is not Mode.ROLLING or settings.backend_class or settings.names_deepspeed:
        rival = "option.backend_class" if settings.backend_class else "DeepSpeed"
        rival = rival if plan.mode is Mode.ROLLING else "a handler that answers by itself"
        return f"this model asks for both Petals and {rival}, which would never use the swarm"
    if reason := petals.invalid_peers_reason(settings.initial_peers):
        return f"option.initial_peers: {reason}"
    reason = petals.invalid_prefix_reason(settings.dht_prefix)
    return reason and f"option.dht_prefix: {reason}"


def prefix_of(settings: ModelSettings, directory: Path | None, config: Config) -> str:
    name = (settings.model_id or str(directory)).partition("?")[0].rstrip("/")
    from_hub = name.count("/") <= 1 and not os.path.isdir((directory or Path()) / name)
    return settings.dht_prefix or petals.default_prefix(name if from_hub else Path(name).name, config)


def fetch_part(settings: ModelSettings, directory: Path | None, report: Report, judge: Judge, blocks: range) -> Files:
    """Of a sharded checkpoint, only the shards with these blocks, or with what lies outside the blocks."""

    def needs(weight: str) -> bool:
        block = petals.block_of(weight)
        return block is None or block in blocks

    files = fetch(settings, directory, report, judge, needs)
    if files.adapter:
        raise LoadFailed("a Petals swarm cannot apply a PEFT adapter; merge it into its base model first")
    return files


def fetch_for_client(settings: ModelSettings, directory: Path | None, report: Report, judge: Judge) -> Files:
    files = fetch_part(settings, directory, report, judge, range(0))
    weights = 2 * files.config.get("vocab_size", 0) * petals.width(files.config)  # the embeddings and the head
    return files._replace(footprint=MemoryEstimate(file_bytes=4 * weights))


def export_tokenizer(settings: ModelSettings, checkpoint: Path, report: Report) -> Path:
    from ..artifacts.environments import cache as shelf
    from ..artifacts.environments.steps import Steps

    def build(folder: Path) -> None:
        command = [sys.executable, "-P", "-m", EXPORT, str(checkpoint.absolute()), str(folder)]
        variables = os.environ | {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "error"}
        steps = Steps(folder, report, settings.model_loading_timeout)
        steps.run("reading the tokenizer", [*command, str(settings.trust_remote_code)], variables, Path.cwd())

    files = [file for file in sorted(checkpoint.iterdir()) if file.suffix in TOKENIZER_FILES and file.is_file()]
    recipe = [metadata.version("transformers"), settings.trust_remote_code, {f.name: shelf.digest(f) for f in files}]
    return shelf.obtain("tokenizer", recipe, build, report)
