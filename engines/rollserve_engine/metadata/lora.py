"""Which PEFT adapters can be applied per request, as far as their adapter_config.json tells."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # the first that exists counts
WEIGHT_PREFIX = "base_model.model."  # PEFT puts it before the base model's own names
HIGHEST_RANK = 1024

# The keys whose effect is implemented.
COMPUTED = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
}
# They describe the adapter or its training, or they tune a feature that another key turns on.
WITHOUT_EFFECT = {
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode", "runtime_config"),
    *("lora_dropout", "fan_in_fan_out", "eva_config", "megatron_core", "qalora_group_size"),
}
ALLOWED_VALUES: dict[str, tuple[Any, ...]] = {
    "task_type": (None, "CAUSAL_LM"),
    "bias": (None, "none"),
    # PiSSA, OLoRA, LoftQ and their like change the base model's weights too.
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal"),
}
MERGE_INSTEAD = "serve it as a model of its own, with its directory as option.model_id"


def digest_of(contents: Iterable[bytes]) -> str:
    """Of an adapter's config followed by its weights, in pieces of any size."""
    digest = hashlib.sha256()
    for content in contents:
        digest.update(content)
    return digest.hexdigest()


def _shown(key: str, value: Any) -> str:
    return f"{key[:60]}={json.dumps(value)[:80]}"


def lora_unsupported_reason(config: Mapping[str, Any], max_rank: int | None = None) -> str | None:
    """An unknown key that is turned on is refused too, since it may change the arithmetic."""
    if config.get("peft_type") != "LORA":
        return f"it has {_shown('peft_type', config.get('peft_type'))}, and only LORA is applied per request"
    for key, value in config.items():
        known = key in COMPUTED or key in WITHOUT_EFFECT or key == "peft_type"
        if not (value in ALLOWED_VALUES[key] if key in ALLOWED_VALUES else known or not value):
            return f"it has {_shown(key, value)}, which is not applied per request; {MERGE_INSTEAD}"
    if not config.get("target_modules"):
        return "it has no target_modules"
    return _invalid_number(config, max_rank)


def _invalid_number(config: Mapping[str, Any], max_rank: int | None) -> str | None:
    ranks, alphas = (config.get(key) or {} for key in ("rank_pattern", "alpha_pattern"))
    if not (isinstance(ranks, dict) and isinstance(alphas, dict)):
        return "its rank_pattern and alpha_pattern must be objects"
    for alpha in (config.get("lora_alpha"), *alphas.values()):
        if not isinstance(alpha, int | float) or not abs(alpha) < math.inf:
            return f"it has {_shown('lora_alpha', alpha)}, which is not a number"
    for rank in (config.get("r"), *ranks.values()):
        if type(rank) is not int or not 0 < rank <= HIGHEST_RANK:
            return f"it has {_shown('r', rank)}; a rank must be a whole number from 1 to {HIGHEST_RANK}"
        if max_rank and rank > max_rank:
            return f"its rank of {rank} is above option.max_lora_rank={max_rank}; raise that, or remove it"
    return None
