"""The sizes of a model, as its keys give them."""

from dataclasses import dataclass

from .contents import Contents
from .header import INTEGERS

MAX_HEAD_WIDTH = 4096
KV_HEADS, MLP_WIDTH = ".attention.head_count_kv", ".feed_forward_length"
VARY_BY_LAYER = ("gemma4",)  # These may give those two keys as lists. A `Shape` has the first layer's.
HAVE_DRAFT_LAYERS = ("qwen3next", "qwen35", "qwen35moe")


@dataclass(frozen=True)
class Shape:
    layers: int
    draft_layers: int  # They follow the others, and are for multi-token prediction. The model is whole without them.
    width: int
    heads: int
    kv_heads: int
    head_width: int
    mlp_width: int  # It may be 0 if there are experts.
    experts: int
    expert_width: int
    context: int
    vocabulary: int

    def check_heads(self, contents: Contents, kv_heads: int, width: int) -> None:
        if kv_heads < 1 or self.heads % kv_heads or width > MAX_HEAD_WIDTH:
            raise contents.damaged(f"it claims {self.heads} heads of {width} over {kv_heads} key-value heads")


def read_shape(contents: Contents) -> Shape:
    blocks = contents.size(".block_count")
    drafts = contents.integer(".nextn_predict_layers", 0) if contents.architecture in HAVE_DRAFT_LAYERS else 0
    if blocks - drafts > len(contents.tensors):
        raise contents.damaged(f"it claims {blocks:,} layers, and has {len(contents.tensors)} tensors")
    if drafts >= min(blocks, len(contents.tensors)):
        raise contents.damaged(f"it claims that {drafts:,} of its {blocks:,} layers are for multi-token prediction")

    def first_layers(key: str, default: int) -> int:
        if contents.architecture in VARY_BY_LAYER and contents.is_list(key):
            return int(contents.for_each_layer(key, INTEGERS, blocks)[0])
        return contents.integer(key, default)

    width, heads = contents.size(".embedding_length"), contents.size(".attention.head_count")
    experts = contents.integer(".expert_count", 0)
    mlp_width = first_layers(MLP_WIDTH, 0)
    shape = Shape(
        layers=blocks - drafts,
        draft_layers=drafts,
        width=width,
        heads=heads,
        kv_heads=first_layers(KV_HEADS, heads),
        head_width=contents.size(".attention.key_length", width // heads),
        mlp_width=mlp_width if experts else mlp_width or contents.size(MLP_WIDTH),
        experts=experts,
        expert_width=contents.size(".expert_feed_forward_length", mlp_width) if experts else 0,
        context=contents.size(".context_length"),
        vocabulary=contents.tensor("token_embd.weight").shape[0],
    )
    contents.allow(".attention.value_length", shape.head_width)
    contents.allow(".vocab_size")
    shape.check_heads(contents, shape.kv_heads, shape.head_width)
    return shape
