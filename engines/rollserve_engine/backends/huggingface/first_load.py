"""Loads a model from its checkpoint, with transformers."""

import logging
from collections.abc import Collection
from typing import Any

from ...generation.backend import Report
from ...generation.defaults import GenerationDefaults
from ...metadata.architectures import eos_ids
from ...metadata.context import LENGTH_FIELDS
from ...protocol.config import EngineConfig
from ...runners.base import open_device
from ...runners.loader import Loader
from ...runners.tensor_parallel import TensorParallelGroup
from .model import LoadedModel, ModelFiles, ModelInfo

log = logging.getLogger(__name__)

# What generate() would take from generation_config.json and we do not, each with the value that does nothing.
UNAPPLIED = {
    **dict.fromkeys(("num_beams", "repetition_penalty"), 1),
    **dict.fromkeys(("do_sample", "min_length", "min_new_tokens", "no_repeat_ngram_size", "forced_eos_token_id"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens"), 0),
}
ENCODER_DECODER_APPLIES = ("min_length", "min_new_tokens", "no_repeat_ngram_size", "forced_eos_token_id")


def _log_unapplied(generation_config: Any, applied: Collection[str]) -> None:
    changed = {name: value for name, value in generation_config.to_diff_dict().items() if name not in applied}
    if names := [name for name, neutral in UNAPPLIED.items() if (changed.get(name) or neutral) != neutral]:
        advice = "; option.rolling_batch=disable gives beam search" if "num_beams" in names else ""
        log.info("The checkpoint's generation settings %s are not applied%s", ", ".join(names), advice)


def _loader_class(config: EngineConfig) -> type[Loader]:
    if not config.lora:
        return Loader
    from ...runners.lora.loading import LoraLoader  # PEFT takes seconds to import.

    return LoraLoader


def load_checkpoint(
    files: ModelFiles, config: EngineConfig, max_rows: int, report: Report, tp_group: TensorParallelGroup
) -> LoadedModel:
    checkpoint, tokenizer = files.checkpoint, files.tokenizer
    loader = _loader_class(config)(checkpoint, tokenizer, config, open_device(config.device), report, tp_group)
    runner = loader.build_runner(max_rows)
    settings, vocabulary_size = loader.generation_config, loader.probe.vocabulary_size
    encodes_prompt = runner.decoder_start is not None
    _log_unapplied(settings, ENCODER_DECODER_APPLIES if encodes_prompt else ())
    text_config = checkpoint.config.get_text_config()
    lengths = {name: getattr(text_config, name, None) for name in LENGTH_FIELDS}  # It may have other names for them.
    info = ModelInfo(
        checkpoint.config.model_type,
        text_config.to_dict() | lengths,
        vocabulary_size,
        eos_ids(settings.eos_token_id, tokenizer.eos_token_id, vocabulary_size),
        GenerationDefaults.of_encoder_decoder(settings) if encodes_prompt else GenerationDefaults(),
        loader.describe_weights(),
        loader.weight_dtype,
        checkpoint.quantization is not None,
        loader.parameters,
        loader.weight_bytes,
    )
    return LoadedModel(info, runner, tokenizer, loader.probe, getattr(loader, "lora_unsupported_reason", None))
