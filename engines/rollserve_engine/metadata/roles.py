"""What each matrix of a model is for. Kernels and quantizers are told this, and never guess it from a shape."""

import re
from enum import StrEnum


class Role(StrEnum):
    EMBEDDING = "embedding"  # of tokens or of positions
    HEAD = "head"  # and an embedding that is tied to it
    QUERY = "query"
    KEY = "key"
    VALUE = "value"
    QKV = "qkv"  # all three in one product
    ATTENTION_OUTPUT = "attention output"
    MLP_UP = "MLP up"  # and its gate
    MLP_DOWN = "MLP down"
    ROUTER = "router"  # and other small gates, which are never rounded
    EXPERT_UP = "expert up"
    EXPERT_DOWN = "expert down"
    OTHER = "other"


# How transformers' names for linear layers end, without `.weight`. The first match counts.
_ENDINGS = {
    Role.HEAD: r"lm_head|embed_out",
    Role.EMBEDDING: r"embed_tokens|embed_in|embed_positions|wte|wpe|word_embeddings|shared",
    Role.ROUTER: r"router|gate|shared_expert_gate|in_proj_(a|b|ba)",
    Role.EXPERT_DOWN: r"experts\.(\d+\.)?(down_proj|w2)",
    Role.EXPERT_UP: r"experts\.(\d+\.)?\w+",
    Role.QKV: r"qkv_proj|query_key_value|c_attn|Wqkv|in_proj_(qkv|z|qkvz)",
    Role.QUERY: r"q_proj|q",
    Role.KEY: r"k_proj|k",
    Role.VALUE: r"v_proj|v",
    Role.ATTENTION_OUTPUT: r"o_proj|o|\w*(attn|attention)\.(out_proj|c_proj|dense)",
    Role.MLP_UP: r"gate_proj|up_proj|gate_up_proj|c_fc|fc1|fc_in|dense_h_to_4h|w1|w3|wi|wi_0|wi_1",
    Role.MLP_DOWN: r"down_proj|c_proj|fc2|fc_out|dense_4h_to_h|w2|wo",
}


def role_of(name: str) -> Role:
    """Of the matrix with this name in a checkpoint, or in a transformers model."""
    name = name.removesuffix(".weight")
    return next((role for role, ending in _ENDINGS.items() if re.search(rf"(^|\.)({ending})$", name)), Role.OTHER)


def layer_of(name: str) -> int | None:
    """The index of the layer that a tensor is in, if it is in one."""
    return next((int(part) for part in name.split(".") if part.isdecimal()), None)
