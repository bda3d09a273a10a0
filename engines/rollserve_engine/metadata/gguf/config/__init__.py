"""A file's keys, as the config.json that transformers would have for the model."""

from collections.abc import Callable

from ..contents import Contents
from ..shape import Shape
from . import decoders, gemma, hybrids
from .fields import EPSILON, RMS_EPSILON, WINDOW, Fields

OFF_AT_ZERO = (
    *(WINDOW, ".pooling_type", ".nextn_predict_layers", ".expert_used_count", ".expert_group_count"),
    *(".expert_group_used_count", ".expert_shared_count", ".expert_shared_feed_forward_length"),
    ".expert_feed_forward_length",
)
# By `general.architecture`. Mistral and Mixtral are `llama` there.
ARCHITECTURES: dict[str, Callable[[Contents, Shape], Fields]] = {
    "llama": decoders.llama,
    "qwen2": decoders.qwen2,
    "qwen3": decoders.qwen3,
    "qwen3moe": decoders.qwen3_moe,
    "qwen3next": hybrids.qwen3_next,
    "qwen35": hybrids.qwen3_5,
    "qwen35moe": hybrids.qwen3_5_moe,
    "gpt-oss": decoders.gpt_oss,
    "phi2": decoders.phi2,
    "phi3": decoders.phi3,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma4": gemma.gemma4,
    "starcoder": decoders.starcoder,
    "starcoder2": decoders.starcoder2,
    "gptneox": decoders.gpt_neox,
    "gpt2": decoders.gpt2,
}


def read_config(contents: Contents, shape: Shape) -> Fields:
    for key in (RMS_EPSILON, EPSILON, ".tensor_data_layout"):  # A file may have the other kind of norm's epsilon too.
        contents.allow(key)
    for key in OFF_AT_ZERO:
        contents.allow(key, 0)
    contents.allow(".attention.causal", True)
    common = {"vocab_size": shape.vocabulary, "tie_word_embeddings": "output.weight" not in contents.tensors}
    fields = common | ARCHITECTURES[contents.architecture](contents, shape)
    if shape.experts and not fields.keys() & {"num_local_experts", "num_experts"}:
        raise contents.unsupported(f"a {contents.architecture} model with experts")
    return fields
