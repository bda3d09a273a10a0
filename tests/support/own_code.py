"""A tiny architecture that transformers does not know. Tests copy this file into a checkpoint."""

import torch
from torch import nn
from transformers import DynamicCache, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast


class OwnConfig(PreTrainedConfig):
    model_type = "own"
    vocab_size: int = 400
    num_hidden_layers: int = 1
    initializer_range: float = 0.25
    quirk: str | None = None


class OwnForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens, self.places = nn.Embedding(config.vocab_size, 32), nn.Embedding(2048, 32)
        self.qkv, self.lm_head = nn.Linear(32, 96), nn.Linear(32, config.vocab_size)
        self.post_init()

    def forward(self, input_ids, attention_mask=None, position_ids=None, cache=None, use_cache=None, **kwargs):
        if use_cache and cache is None:
            cache = DynamicCache()
        count, seen = input_ids.shape[1], 0 if cache is None else cache.get_seq_length()
        places = torch.arange(seen, seen + count)
        x = self.embed_tokens(input_ids) + self.places(places if position_ids is None else position_ids)
        if self.config.quirk == "weight_arithmetic":
            mixed = torch.einsum("bti,oi->bto", x, self.qkv.weight * 2)
        else:
            mixed = self.qkv(x)
        q, k, v = mixed[:, None].chunk(3, dim=-1)
        if cache is not None:
            k, v = cache.update(k, v, 0)
        visible = torch.arange(seen + count) <= places[:, None]
        if self.config.quirk == "one_token_at_a_time" and seen:
            visible = torch.ones_like(visible)
        if attention_mask is not None:
            visible = visible & attention_mask[:, None, None].bool()
        x = x + nn.functional.scaled_dot_product_attention(q, k, v, visible)[:, 0]
        if self.config.quirk == "slightly_off_in_chunks" and seen and count > 1:
            x = x * 1.008
        return CausalLMOutputWithPast(logits=self.lm_head(x), cache=cache)
