"""Which runner serves which model, judged from its config.json. The probe at load can still overrule this."""

from collections.abc import Mapping
from typing import Any

from .quantization.config import QuantizationError, find_quantization

Config = Mapping[str, Any]

PAGED_LAYER_TYPES = frozenset({"full_attention", "sliding_attention"})
GENERATING_SUFFIXES = (
    *("ForCausalLM", "LMHeadModel", "WithLMHead", "GenerationDecoder"),
    *("ForConditionalGeneration", "MTModel", "EncoderDecoderModel"),
)
OTHER_INPUTS = {
    **dict.fromkeys(("whisper", "speech_to_text", "speech-encoder-decoder", "moonshine"), "sound"),
    **dict.fromkeys(("vision-encoder-decoder", "pix2struct"), "images"),
}
# transformers lists these as causal language models, but they do not continue a text.
OTHER_PURPOSES = {
    **dict.fromkeys(("musicgen", "musicgen_melody"), "its output is sound, not text"),
    **dict.fromkeys(
        ("gemma4_assistant", "gemma4_unified_assistant"),
        "it is a draft head, which reads another model's hidden states and cache",
    ),
}
ROBERTA_TYPES = frozenset(
    {"camembert", "data2vec-text", "roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "xmod"}
)
# No causal LM class of transformers reads these. Given no image they are their text model, which is tested.
VISION_LANGUAGE_TYPES = frozenset(
    {
        *("idefics3", "smolvlm", "mistral3", "llava", "llava_next", "llava_onevision", "internvl"),
        *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "emu3"),
    }
)


def read_size(config: Config, *names: str) -> int:
    """A size that architectures call by different names: the first of these that is set, or 0."""
    return next((size for name in names if isinstance(size := config.get(name), int) and size), 0)


def eos_ids(configured: int | list[int] | None, tokenizer_eos: int | None, vocabulary_size: int) -> list[int]:
    """The config's end-of-text ids and the tokenizer's, since a chat model may end its turn with either.

    One that the model cannot produce is a common leftover.
    """
    ids = [*(configured if isinstance(configured, list) else [configured]), tokenizer_eos]
    return [id for id in dict.fromkeys(ids) if id is not None and 0 <= id < vocabulary_size]


def unsupported_reason(config: Config) -> str | None:
    """Why no runner can serve this model, if that is so."""
    try:
        find_quantization(config)
    except QuantizationError as error:
        return str(error)
    reason = _unsupported_feature(config)
    if reason is None:
        return None
    return f"the architecture {config.get('model_type')!r} is not supported: {reason}"


def _unsupported_feature(config: Config) -> str | None:
    if config.get("model_type") in OTHER_INPUTS:
        return f"its input is {OTHER_INPUTS[config['model_type']]}, not text"
    if config.get("model_type") in OTHER_PURPOSES:
        return OTHER_PURPOSES[config["model_type"]]
    if "AutoModelForCausalLM" in (config.get("auto_map") or ()):
        return None
    names = config.get("architectures") or ()
    # A decoder that was saved without its head is whole if the head is its embedding.
    suffixes = (*GENERATING_SUFFIXES, "Model") if config.get("tie_word_embeddings", True) else GENERATING_SUFFIXES
    if names and not any(name.endswith(suffixes) for name in names):
        return f"{names[0]} does not generate text, and only text generation is served"
    return _why_text_is_ambiguous(config)


def _why_text_is_ambiguous(config: Config) -> str | None:
    """For these, transformers' forward and its generate() disagree. The probe sees only a short forward."""
    kind = config.get("model_type")
    if kind in ROBERTA_TYPES and config.get("is_decoder"):
        return "its forward counts positions from the padding id, and transformers' generate() counts them from 0"
    if kind == "reformer" and "lsh" in config.get("attn_layers", ["lsh"]):
        return "past one chunk, its LSH attention lets later tokens change earlier ones"
    if kind == "dory" and config.get("recurrent_kv_cache_mode") == "last_loop" and config.get("n_recurrent_loops") != 1:
        return "with recurrent_kv_cache_mode 'last_loop' its text depends on how a prompt is cut; 'per_loop' is served"
    return None


def flat_unsupported_reason(config: Config) -> str | None:
    """Why the flat runner leaves this model to the fallback runner."""
    if config.get("is_encoder_decoder"):
        return "it is an encoder-decoder"
    if others := set((config.get("text_config") or config).get("layer_types") or ()) - PAGED_LAYER_TYPES:
        return f"its {', '.join(sorted(others))} layers do not fit a paged key-value cache"
    return None


def padded_length_cap(config: Config) -> int | None:
    """Past this length Llama 4 scales its attention by the width of the batch's cache, which no short probe shows."""
    return config["floor_scale"] - 1 if config.get("attn_temperature_tuning") and "floor_scale" in config else None


def all_rope_parameters(config: Config) -> list[Config]:
    """Those of each type of layer, or the one set that all layers share. Empty without RoPE."""
    parameters = config.get("rope_parameters") or {}
    per_layer_type = [value for value in parameters.values() if isinstance(value, Mapping)]
    return per_layer_type or ([parameters] if parameters else [])


def rope_length_cap(config: Config) -> int | None:
    """Past this length some RoPE types change frequencies for a whole batch, which would alter the neighbours' text."""
    caps = []
    for rope in all_rope_parameters(config):
        if rope.get("rope_type") == "dynamic":
            caps.append(config["max_position_embeddings"])
        elif rope.get("rope_type") == "longrope":
            caps.append(rope.get("original_max_position_embeddings") or config["max_position_embeddings"])
    return min(caps, default=None)
