"""A tiny random checkpoint of any causal model type, made by shrinking its default config."""

import torch
import transformers

from tests.support.checkpoints import FALLBACK, SERVED, VOCABULARY, byte_level_tokenizer

MAX_PARAMETERS = 30_000_000
WINDOW = 24  # longer than the check at load sees, and shorter than the prompts here


def each(value, names):
    return dict.fromkeys(names.split(), value)


SMALL = {
    **each(VOCABULARY, "vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab"),
    **each(256, "max_position_embeddings n_positions max_seq_len context_length max_target_positions n_ctx"),
    **each(64, "hidden_size d_model n_embd embed_dim emb_dim embedding_size embedding_dim word_embed_proj_dim"),
    **each(64, "lru_width attention_hidden_size input_embedding_size output_embedding_size mm_hidden_size"),
    **each(96, "intermediate_size ffn_dim n_inner d_ff dff d_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size"),
    **each(96, "intermediate_size_mlp dense_intermediate_size mlp_dim"),
    **each(32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size"),
    **each(32, "moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank o_lora_rank"),
    **each(4, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_blocks depth"),
    **each(4, "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads"),
    **each(4, "attention_heads linear_num_value_heads linear_num_heads"),
    # With fewer, some scores are all zero, and transformers breaks those ties by the batch's shape.
    "index_n_heads": 32,
    **each(2, "num_key_value_heads linear_num_key_heads"),
    **each(16, "head_dim d_head v_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim"),
    **each(8, "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input"),
    **each(8, "state_size mamba_d_state ssm_state_size chunk_size mamba_chunk_size"),
    **each(4, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    **each(2, "num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts"),
    **each(1, "n_group topk_group first_k_dense_replace n_groups mamba_n_groups"),
    **each(8, "mamba_n_heads mamba_num_heads n_mamba_heads"),
    **each(16, "mamba_d_head mamba_head_dim"),
    **each(WINDOW, "sliding_window window_size attention_window_size attention_chunk_size sliding_window_size"),
    **each(WINDOW, "index_topk keep_window_size"),
    **each(0, "bos_token_id eos_token_id pad_token_id"),
    "is_decoder": True,
}
# What shrinking gets wrong for a type.
HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
OWN = {
    **each({"head_dim": 16}, "hunyuan_v1_dense hunyuan_v1_moe ministral"),
    **each(HYBRID, "bailing_hybrid granitemoehybrid kimi_linear"),
    "bamba": {"attn_layer_indices": [1]},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 96},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "nemotron": {"num_key_value_heads": 2},
}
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


def save(kind, directory):
    config = tiny_config(kind)
    with torch.device("meta"):
        if (count := transformers.AutoModelForCausalLM.from_config(config).num_parameters()) > MAX_PARAMETERS:
            raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).requires_grad_(False)
    for weight in model.parameters():
        if weight.is_floating_point():
            weight += torch.randn(weight.shape) * 0.15
    model.save_pretrained(directory)
    byte_level_tokenizer().save_pretrained(directory)
