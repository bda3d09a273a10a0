"""The sizes of three real models, and the keys and tensors that a GGUF file of each has."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

Keys = Mapping[str, int | float | str | list[int]]
Shapes = dict[str, tuple[int, ...]]
VOCABULARY_MULTIPLE = 64


@dataclass(frozen=True)
class Family:
    name: str
    architecture: str
    layer: Callable[["Family", int], Shapes]
    layers: int
    """Whole periods of the real pattern of layer types."""
    real_layers: int
    real_vocabulary: int
    tied: bool
    width: int
    mlp_width: int
    """Of one expert, if there are experts."""
    heads: int
    kv_heads: int
    head_width: int
    experts: int = 0
    top_k: int = 0
    own_keys: Keys = field(default_factory=dict)

    @property
    def vocabulary(self) -> int:
        """Cut as the layers are, so that the head keeps its share of a step. Whole, it would outweigh a few layers."""
        return self.real_vocabulary * self.layers // self.real_layers // VOCABULARY_MULTIPLE * VOCABULARY_MULTIPLE

    @property
    def is_hybrid(self) -> bool:
        return "full_attention_interval" in self.own_keys

    @property
    def keys(self) -> Keys:
        experts = {"expert_count": self.experts, "expert_used_count": self.top_k}
        return {
            "block_count": self.layers,
            "embedding_length": self.width,
            "feed_forward_length": self.mlp_width,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_width,
            "attention.value_length": self.head_width,
            "attention.layer_norm_rms_epsilon": 1e-6,
            **(experts | {"expert_feed_forward_length": self.mlp_width} if self.experts else {}),
            **self.own_keys,
        }

    @property
    def tensors(self) -> Shapes:
        tables = ["token_embd.weight"] if self.tied else ["token_embd.weight", "output.weight"]
        shapes: Shapes = dict.fromkeys(tables, (self.vocabulary, self.width))
        for index in range(self.layers):
            shapes |= {f"blk.{index}.{name}": shape for name, shape in self.layer(self, index).items()}
        return shapes | {"output_norm.weight": (self.width,)}

    def size(self, key: str) -> int:
        size = self.own_keys[key]
        assert isinstance(size, int)
        return size


def _norms(family: Family, *names: str) -> Shapes:
    return {f"{name}_norm.weight": (family.width,) for name in names}


def _attention(family: Family, *, gated: bool = False) -> Shapes:
    queries, keys = family.heads * family.head_width, family.kv_heads * family.head_width
    return {
        "attn_q.weight": (queries * (1 + gated), family.width),
        **dict.fromkeys(("attn_k.weight", "attn_v.weight"), (keys, family.width)),
        **dict.fromkeys(("attn_q_norm.weight", "attn_k_norm.weight"), (family.head_width,)),
        "attn_output.weight": (family.width, queries),
    }


def _mlp(family: Family) -> Shapes:
    stack, ending = ((family.experts,), "_exps") if family.experts else ((), "")
    up, down = (*stack, family.mlp_width, family.width), (*stack, family.width, family.mlp_width)
    return {f"ffn_{name}{ending}.weight": shape for name, shape in {"gate": up, "up": up, "down": down}.items()}


def _delta_net(family: Family) -> Shapes:
    heads, head_width = family.size("ssm.time_step_rank"), family.size("ssm.state_size")
    values = heads * head_width
    channels = 2 * family.size("ssm.group_count") * head_width + values
    return {
        "attn_qkv.weight": (channels, family.width),
        "attn_gate.weight": (values, family.width),
        **dict.fromkeys(("ssm_alpha.weight", "ssm_beta.weight"), (heads, family.width)),
        **dict.fromkeys(("ssm_a", "ssm_dt.bias"), (heads,)),
        "ssm_conv1d.weight": (channels, family.size("ssm.conv_kernel")),
        "ssm_norm.weight": (head_width,),
        "ssm_out.weight": (family.width, values),
    }


def _gemma(family: Family, index: int) -> Shapes:
    return _norms(family, "attn", "post_attention", "ffn", "post_ffw") | _attention(family) | _mlp(family)


def _mixture(family: Family, index: int) -> Shapes:
    router: Shapes = {"ffn_gate_inp.weight": (family.experts, family.width)}
    return _norms(family, "attn", "ffn") | _attention(family) | router | _mlp(family)


def _hybrid(family: Family, index: int) -> Shapes:
    is_recurrent = (index + 1) % family.size("full_attention_interval")
    mixer = _delta_net(family) if is_recurrent else _attention(family, gated=True)
    return _norms(family, "attn", "post_attention") | mixer | _mlp(family)


FAMILIES = {
    "gemma": Family(
        "random-Gemma-3-4B",
        "gemma3",
        _gemma,
        layers=24,
        real_layers=34,
        real_vocabulary=262_208,
        tied=True,
        width=2560,
        mlp_width=10_240,
        heads=8,
        kv_heads=4,
        head_width=256,
        own_keys={
            "context_length": 131_072,
            "attention.sliding_window": 1024,
            "rope.freq_base": 1e6,
            "rope.scaling.type": "linear",
            "rope.scaling.factor": 8.0,
        },
    ),
    "mixture": Family(
        "random-Qwen3-30B-A3B",
        "qwen3moe",
        _mixture,
        layers=6,
        real_layers=48,
        real_vocabulary=151_936,
        tied=False,
        width=2048,
        mlp_width=768,
        heads=32,
        kv_heads=4,
        head_width=128,
        experts=128,
        top_k=8,
        own_keys={"context_length": 40_960, "rope.freq_base": 1e6},
    ),
    "hybrid": Family(
        "random-Qwen3.5-4B",
        "qwen35",
        _hybrid,
        layers=20,
        real_layers=32,
        real_vocabulary=248_320,
        tied=True,
        width=2560,
        mlp_width=9216,
        heads=16,
        kv_heads=4,
        head_width=256,
        own_keys={
            "context_length": 262_144,
            "full_attention_interval": 4,
            "rope.freq_base": 1e7,
            "rope.dimension_count": 64,
            "rope.dimension_sections": [11, 11, 10, 0],
            "ssm.conv_kernel": 4,
            "ssm.state_size": 128,
            "ssm.group_count": 16,
            "ssm.time_step_rank": 32,
            "ssm.inner_size": 4096,
        },
    ),
}
MODEL_NAMES = [family.name for family in FAMILIES.values()]
