"""A file for each family of decoders, and the table of them by `model_type`."""

from ...metadata.description import Description
from .family import Family
from .gemma import GEMMA
from .gpt2 import GPT2, GPT_BIGCODE
from .gpt_neox import GPT_NEOX
from .llama import LLAMA
from .mixtures import GPT_OSS, MIXTRAL, QWEN3_MOE
from .phi import PHI, PHI3
from .qwen3_next import QWEN3_NEXT
from .starcoder2 import STARCODER2

FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), LLAMA),
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text"), LLAMA),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), QWEN3_NEXT),
    **dict.fromkeys(("gemma2", "gemma3_text", "gemma4_text"), GEMMA),
    "mixtral": MIXTRAL,
    "qwen3_moe": QWEN3_MOE,
    "gpt_oss": GPT_OSS,
    "phi": PHI,
    "phi3": PHI3,
    "starcoder2": STARCODER2,
    "gpt_neox": GPT_NEOX,
    "gpt2": GPT2,
    "gpt_bigcode": GPT_BIGCODE,
}


def family_of(description: Description) -> Family:
    """A vision-language model's decoder lies one module further in."""
    family = FAMILIES[description.model_type]
    return family._replace(decoder=f"{family.decoder}.{description.text_model}") if description.text_model else family
