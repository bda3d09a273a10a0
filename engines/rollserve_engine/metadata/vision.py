"""Which checkpoints take images, judged from their config.json."""

import re

from .architectures import Config

IMAGE_TYPES = (
    *("idefics3", "smolvlm", "gemma3", "gemma4", "mistral3"),
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe"),
)
_TOWER_MODULE = re.compile(r"(^|\.)(visual|vision_model|vision_tower|embed_vision|multi_modal_projector|connector)\.")


def has_vision_tower(config: Config) -> bool:
    return bool(config.get("vision_config"))


def is_in_vision_tower(weight_name: str) -> bool:
    """Or in the projector that follows it."""
    return _TOWER_MODULE.search(weight_name) is not None


def no_images_reason(config: Config, max_images: int, runner: str = "auto") -> str | None:
    if not has_vision_tower(config):
        return "its checkpoint has no vision tower"
    if config.get("model_type") not in IMAGE_TYPES:
        return f"only the text of {config.get('model_type')!r} is served; these take images: {', '.join(IMAGE_TYPES)}"
    if runner not in ("auto", "fused"):
        return f"only the fused runner takes them, and it runs on the {runner} one"
    return None if max_images else "option.limit_mm_per_prompt allows none"
