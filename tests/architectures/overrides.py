"""The config fields that make a model tiny: those common to all types, and those that a single type needs."""

from tests.support.checkpoints import VOCABULARY, rope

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
HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
INKLING2 = {"unpadded_vocab_size": VOCABULARY - 8, "layer_types": ["hybrid_sliding", "hybrid"] * 2}
INKLING2 |= {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 16}
INKLING2 |= {"n_layers_per_attn_res_block": 2, **each(WINDOW, "rel_extent log_scaling_n_floor")}
ZAMBA = {"layers_block_type": ["linear_attention", "hybrid"] * 2, "attention_hidden_size": 128}
# What shrinking gets wrong, by the type of a config or of a part of one. Thresholds are put within the prompts' reach.
OWN = {
    **each({"head_dim": 16}, "hunyuan_v1_dense hunyuan_v1_moe ministral"),
    **each(HYBRID, "granitemoehybrid kimi_linear"),
    **each({"hidden_size_global": 64}, "blt_local_encoder blt_local_decoder"),
    "bailing_hybrid": HYBRID | {"num_expert_group": 1},
    "bamba": {"attn_layer_indices": [1]},
    # generate() cannot build a cache for it.
    "blt": {"use_cache": False, "local_attention_window_len": WINDOW},
    "cohere_compass_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "rope_parameters": {"sliding_attention": rope("default")["rope_parameters"], "full_attention": None},
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_audio_encoder": {**each(64, "adapter_input_size adapter_out_dim"), "downsample_hidden_size": 8},
    "dots3_note_text": {
        **each(4, "swa_num_attention_heads swa_num_key_value_heads"),
        **each(32, "swa_q_lora_rank swa_kv_lora_rank shared_experts_intermediate_size"),
        **each(16, "head_dim swa_head_dim swa_v_head_dim"),
        "swa_qk_nope_head_dim": 8,
    },
    "dots3_note_vision_encoder": {**each(64, "adapter_in_dim adapter_out_dim"), "pyramid_num_routed": [-1, -1, 4, 4]},
    "emu3": {"vocabulary_map": {"<image>": VOCABULARY - 1, "<|extra_200|>": VOCABULARY - 2}},
    "emu3_vqgan": {"codebook_size": 16, "base_channels": 32, "channel_multiplier": [1, 2], "embed_dim": 4},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 96},
    "inkling2_loop_text": INKLING2 | {"loop_layer_index_start": 2, "loop_layer_index_end": 4},
    "inkling2_text": INKLING2,
    "kolibri1_1": {
        "layer_types": ["sliding_attention", "indexed_attention"] * 2,
        **each(2, "index_num_heads index_num_sink_tokens"),
        **each(4, "index_compression index_num_local_tokens"),
        **each(32, "index_pool_size mlp_only_intermediate_size"),
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "mllama_vision_model": {"num_global_layers": 1, "intermediate_layers_indices": [0], "vision_output_dim": 128},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {
        "indexer_n_heads": 32,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": WINDOW,
        "indexer_compress_ratio": 4,
        "hc_lowrank": 8,
        "ple_layer_ids": [2],
        "ple_embed_dim": 64,
        "ngram_vocab_size_base": 500,
        "split_ngram_parts": 2,
        "eos_token_id": 0,
    },
    "reformer": {
        "axial_pos_shape": [16, 16],
        "axial_pos_embds_dim": [16, 48],
        "attention_head_size": 16,
        **each(WINDOW, "local_attn_chunk_length lsh_attn_chunk_length"),
    },
    # transformers rounds the width of its state up to a multiple of 64, but not that of its keys.
    "xlstm": each(128, "hidden_size embedding_dim"),
    "xmod": {"default_language": "en_XX"},
    "zamba": ZAMBA,
    "zamba2": ZAMBA | {"use_mem_rope": True, "use_shared_attention_adapter": True, "adapter_rank": 8},
    "zaya": {"num_experts_per_tok": 1, "layer_types": ["hybrid_sliding", "hybrid"] * 2, "sliding_window": WINDOW},
}
