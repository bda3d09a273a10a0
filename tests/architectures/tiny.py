"""A tiny random checkpoint of any causal model type, made by shrinking its default config."""

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from tests.architectures.overrides import OWN, SMALL, each
from tests.support.checkpoints import FALLBACK, SERVED, VOCABULARY, byte_level_tokenizer

MAX_PARAMETERS = 30_000_000
TESTED = dict(reversed([*SERVED.values(), *FALLBACK.values()]))


def shrunk(config):
    fields = config.to_dict()
    small = {name: value for name, value in SMALL.items() if fields.get(name) is not None}
    if "qk_rope_head_dim" in small:  # Latent attention has a key for every head, and turns only a part of each.
        small |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in small else {})
    if "num_key_value_heads" in small and fields["num_key_value_heads"] == fields.get("num_attention_heads"):
        small["num_key_value_heads"] = 4
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), transformers.PreTrainedConfig):
            small[name] = shrunk(part) | ({"model_type": part.model_type} if part.model_type else {})
    return small | OWN.get(config.model_type, {})


def tiny_config(kind):
    config_class = transformers.CONFIG_MAPPING[kind]
    if kind in TESTED and not config_class().is_encoder_decoder:
        common = each(0, "bos_token_id eos_token_id pad_token_id") | {"max_position_embeddings": 256}
        return config_class(vocab_size=VOCABULARY, **common | TESTED[kind])
    return config_class(**shrunk(config_class()))


def auto_class(config):
    """A vision-language model is published whole, though its causal class may be only its text model."""
    whole = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return transformers.AutoModelForImageTextToText if whole else transformers.AutoModelForCausalLM


def save(kind, directory):
    config = tiny_config(kind)
    with torch.device("meta"):
        if (count := auto_class(config).from_config(config).num_parameters()) > MAX_PARAMETERS:
            raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = auto_class(config).from_config(config, dtype=torch.float32).requires_grad_(False)
    for weight in model.parameters():
        if weight.is_floating_point():
            weight += torch.randn(weight.shape) * 0.15
    model.save_pretrained(directory)
    byte_level_tokenizer().save_pretrained(directory)


def load(directory):
    """As the class that saved it, so that no weight is left out and drawn again."""
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    return auto_class(transformers.AutoConfig.from_pretrained(directory)).from_pretrained(directory, **options)
