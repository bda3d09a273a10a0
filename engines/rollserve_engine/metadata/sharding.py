"""How many ranks DeepSpeed's AutoTP can divide a model among."""

from .architectures import Config, read_size

# Those whose sharded forward is tested. On others AutoTP refuses, or passes its start-up and then fails or hangs.
SHARDABLE_TYPES = frozenset(
    {
        *("llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe", "gemma2", "gemma3_text"),
        *("gpt_bigcode", "starcoder2", "gpt_neox", "gptj", "opt", "phi"),
    }
)


def max_ranks(config: Config) -> int | None:
    """Each rank needs a key-value head of its own, or all share the only one. None if it cannot be sharded at all."""
    model_type = config.get("model_type")
    if model_type not in SHARDABLE_TYPES or (model_type == "gpt_bigcode" and config.get("multi_query") is False):
        return None
    names = ("n_head",) if model_type == "gpt_bigcode" else ("num_key_value_heads", "n_head")
    return read_size(config, *names, "num_attention_heads") or None
