"""What a model needs before a worker can be a client of a Petals swarm."""

import os
import sys
from pathlib import Path

from rollserve_engine.metadata import petals
from rollserve_engine.metadata.architectures import Config
from rollserve_engine.metadata.families import stated_decoder
from rollserve_engine.storage.cache import Report, file_digest
from rollserve_engine.storage.fingerprints import fingerprint, software_digest

from ..artifacts.checkpoint import ConfigCheck, WeightFilter
from ..artifacts.fetch import Files, fetch
from ..config.settings.model import ModelSettings
from ..errors import LoadFailed
from .memory import MemoryEstimate, unknown_weights
from .mode import HandlerPlan, Mode

TOKENIZER_FILES = (".json", ".txt", ".model", ".tiktoken", ".jinja", ".py")
EXPORT = "rollserve_engine.backends.petals.export"


def check_settings(settings: ModelSettings, plan: HandlerPlan) -> None:
    if plan.mode is not Mode.ROLLING or settings.backend_class or settings.names_deepspeed:
        other = "option.backend_class" if settings.backend_class else "DeepSpeed"
        other = other if plan.mode is Mode.ROLLING else "a handler that answers by itself"
        raise LoadFailed(f"this model asks for both Petals and {other}, which would never use the swarm")
    for name, reason in (
        ("initial_peers", petals.invalid_peers_reason(settings.initial_peers)),
        ("dht_prefix", petals.invalid_prefix_reason(settings.dht_prefix)),
    ):
        if reason:
            raise LoadFailed(f"option.{name}: {reason}", setting=name)


def prefix_of(settings: ModelSettings, directory: Path | None, config: Config) -> str:
    name = (settings.model_id or str(directory)).partition("?")[0].rstrip("/")
    from_hub = name.count("/") <= 1 and not os.path.isdir((directory or Path()) / name)
    return settings.dht_prefix or petals.default_prefix(name if from_hub else Path(name).name, config)


def weights_of(blocks: range) -> WeightFilter:
    """These blocks' weights, and those that lie outside all blocks. A client needs only the latter."""
    return lambda weight: (block := petals.block_of(weight)) is None or block in blocks


def fetch_blocks(
    settings: ModelSettings, directory: Path | None, report: Report, check: ConfigCheck, blocks: range = range(0)
) -> Files:
    files = fetch(settings, directory, report, check, weights_of(blocks))
    if files.adapter:
        raise LoadFailed("a Petals swarm cannot apply a PEFT adapter", "merge it into its base model first")
    return files


def client_memory(config: Config) -> MemoryEstimate:
    """The embedding and the head."""
    decoder = stated_decoder(config)
    matrices = 1 if config.get("tie_word_embeddings") or decoder.get("tie_word_embeddings") else 2
    itemsize = 2 if (config.get("dtype") or config.get("torch_dtype")) in ("float16", "bfloat16") else 4
    return unknown_weights(matrices * decoder.get("vocab_size", 0) * petals.width(config) * itemsize)


def export(settings: ModelSettings, checkpoint: Path, report: Report) -> Path:
    """A folder with the tokenizer, and with what today's transformers computes for the client's part of the model."""
    from ..artifacts.environments.steps import Steps, cached_build

    options = str(settings.trust_remote_code), settings.dtype

    def build(folder: Path) -> None:
        command = [sys.executable, "-P", "-m", EXPORT, str(checkpoint.absolute()), str(folder)]
        variables = os.environ | {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "error"}
        steps = Steps(folder, report, settings.model_loading_timeout)
        steps.run("reading the tokenizer and the head", [*command, *options], variables, Path.cwd())

    texts = sorted(checkpoint.iterdir()) if checkpoint.is_dir() else []
    digests = {file.name: file_digest(file) for file in texts if file.suffix in TOKENIZER_FILES and file.is_file()}
    recipe = [software_digest(), options, digests, fingerprint(checkpoint).content]
    return cached_build("tokenizer", recipe, build, report)
