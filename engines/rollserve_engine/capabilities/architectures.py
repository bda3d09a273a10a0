"""Which runner serves which model, judged from its config.json. The probe at load has the last word."""

from collections.abc import Mapping
from typing import Any

Config = Mapping[str, Any]

FUSED_TYPES = frozenset({"llama", "mistral", "qwen2", "qwen3"})
FUSED_ROPE_TYPES = frozenset({"default", "linear", "llama3", "yarn", "dynamic", "longrope"})
# The fields that the fused forward honours, then those that do not bear on a forward at all.
FUSED_FIELDS = frozenset(
    {
        *("attention_bias", "head_dim", "hidden_act", "hidden_size", "intermediate_size", "layer_types"),
        *("max_position_embeddings", "max_window_layers", "mlp_bias", "num_attention_heads", "num_hidden_layers"),
        *("num_key_value_heads", "rms_norm_eps", "rope_parameters", "sliding_window", "tie_word_embeddings"),
        *("use_sliding_window", "vocab_size"),
        *("attention_dropout", "bos_token_id", "eos_token_id", "initializer_range", "model_type", "pad_token_id"),
        *("pretraining_tp", "use_cache"),
    }
)

PAGED_LAYER_TYPES = frozenset({"full_attention", "sliding_attention"})
GENERATING_SUFFIXES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "MTModel", "EncoderDecoderModel")
OTHER_INPUTS = {
    **dict.fromkeys(("whisper", "speech_to_text", "speech-encoder-decoder", "moonshine"), "sound"),
    **dict.fromkeys(("vision-encoder-decoder", "pix2struct"), "images"),
}


def refusal(config: Config) -> str | None:
    """Why no runner can serve this model, if that is so."""
    reason = _obstacle(config)
    if reason is None:
        return None
    return f"the architecture {config.get('model_type')!r} is not supported: {reason}"


def _obstacle(config: Config) -> str | None:
    if config.get("model_type") in OTHER_INPUTS:
        return f"its input is {OTHER_INPUTS[config['model_type']]}, not text"
    names = config.get("architectures") or ()
    if names and not any(name.endswith(GENERATING_SUFFIXES) for name in names):
        return f"{names[0]} does not generate text, and only text generation is served"
    if quantization := config.get("quantization_config"):
        return f"its weights are quantized ({quantization.get('quant_method')}); use the unquantized checkpoint"
    return None


def flat_objection(config: Config) -> str | None:
    """Why the flat runner leaves this model to the fallback runner."""
    if config.get("is_encoder_decoder"):
        return "it is an encoder-decoder"
    if others := set((config.get("text_config") or config).get("layer_types") or ()) - PAGED_LAYER_TYPES:
        return f"its {', '.join(sorted(others))} layers do not fit a paged key-value cache"
    return None


def padded_length_cap(config: Config) -> int | None:
    """Past this length Llama 4 scales its attention by the width of the batch's cache, which no short probe shows."""
    return config["floor_scale"] - 1 if config.get("attn_temperature_tuning") and "floor_scale" in config else None


def fused_objection(config: Config) -> str | None:
    """Why the fused runner declines. `config` holds the fields that the architecture's own config class declares."""
    if config["model_type"] not in FUSED_TYPES:
        return "it is not of the Llama family"
    if unknown := sorted(config.keys() - FUSED_FIELDS):
        return f"it does not know the config field {unknown[0]!r}"
    if config["hidden_act"] != "silu":
        return f"the activation is {config['hidden_act']!r}"
    rope = config["rope_parameters"]
    if rope.get("rope_type") not in FUSED_ROPE_TYPES or rope.get("partial_rotary_factor", 1) != 1:
        return f"it does not know the RoPE parameters {rope}"
    return None


def rope_length_cap(config: Config) -> int | None:
    """Past this length some RoPE types change frequencies for a whole batch, which would alter the neighbours' text."""
    parameters = config.get("rope_parameters") or {}
    per_layer_type = [value for value in parameters.values() if isinstance(value, Mapping)]
    caps = []
    for rope in per_layer_type or [parameters]:
        if rope.get("rope_type") == "dynamic":
            caps.append(config["max_position_embeddings"])
        elif rope.get("rope_type") == "longrope":
            caps.append(rope.get("original_max_position_embeddings") or config["max_position_embeddings"])
    return min(caps, default=None)
