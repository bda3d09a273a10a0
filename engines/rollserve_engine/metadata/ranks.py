"""Among how many ranks a model can be divided, judged from its config.json."""

from .architectures import Config, read_size
from .families import stated_decoder, stated_unsupported_reason

# Those whose forward is tested under AutoTP. On others it refuses, or passes its start-up and then fails or hangs.
AUTOTP_TYPES = frozenset(
    {
        *("llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe", "gemma2", "gemma3_text"),
        *("gpt_bigcode", "starcoder2", "gpt_neox", "gptj", "opt", "phi"),
    }
)
USUAL_HEADS = 8  # A vision-language model's file leaves out what is the default, and none has fewer.


def autotp_max_ranks(config: Config) -> int | None:
    """Each rank needs a key-value head of its own, or all share the only one. None if it cannot be sharded at all."""
    model_type = config.get("model_type")
    if model_type not in AUTOTP_TYPES or (model_type == "gpt_bigcode" and config.get("multi_query") is False):
        return None
    names = ("n_head",) if model_type == "gpt_bigcode" else ("num_key_value_heads", "n_head")
    return read_size(config, *names, "num_attention_heads") or None


def fused_max_ranks(whole: Config) -> int | None:
    """Each rank needs a query head. None if the file shows that the fused runner will not take the model."""
    if stated_unsupported_reason(whole):
        return None
    config = stated_decoder(whole)
    heads = read_size(config, "num_attention_heads", "n_head") or USUAL_HEADS
    return min(heads, read_size(config, "linear_num_key_heads") or heads)
