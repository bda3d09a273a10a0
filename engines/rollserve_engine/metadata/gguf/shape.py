"""The sizes of a model, as its keys give them."""

from dataclasses import dataclass

from .contents import Contents

MAX_HEAD_WIDTH = 4096


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_width: int
    mlp_width: int  # of one expert, if there are experts
    experts: int
    context: int
    vocabulary: int


def read_shape(contents: Contents) -> Shape:
    width, heads = contents.size(".embedding_length"), contents.size(".attention.head_count")
    mlp_width, experts = contents.integer(".feed_forward_length"), contents.integer(".expert_count", 0)
    shape = Shape(
        layers=contents.size(".block_count"),
        width=width,
        heads=heads,
        kv_heads=contents.size(".attention.head_count_kv", heads),
        head_width=contents.size(".attention.key_length", width // heads),
        mlp_width=contents.size(".expert_feed_forward_length", mlp_width) if experts else mlp_width,
        experts=experts,
        context=contents.size(".context_length"),
        vocabulary=contents.tensor("token_embd.weight").shape[0],
    )
    contents.allow(".attention.value_length", shape.head_width)
    contents.allow(".vocab_size")
    if shape.layers > len(contents.tensors):
        raise contents.damaged(f"it claims {shape.layers:,} layers, and has {len(contents.tensors)} tensors")
    if heads % shape.kv_heads or shape.head_width > MAX_HEAD_WIDTH:
        raise contents.damaged(f"it claims {heads} heads of {shape.head_width} over {shape.kv_heads} key-value heads")
    return shape
