"""Tiny random checkpoints of each architecture, tokenizers for them, and transformers' own answers."""

import functools
import io

import sentencepiece
import tokenizers
import torch
import transformers
from huggingface_hub import snapshot_download

SMOLLM2, DISTILGPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
FLAN_T5 = "google/flan-t5-small"
CORPUS = [
    "The quick brown fox jumps over the lazy dog, and the dog sleeps on.",
    "She sells sea shells by the sea shore; he counts one, two, three, 4, 5, 6, 7.",
    "A server streams tokens while other requests join and leave the batch.",
    "naïve café déjà vu — 你好，世界。Привет, мир!",
]
VOCABULARY = 400
# Two scores this close may change places by rounding alone.
TIE = 2e-3

SHAPE = {"hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SHAPE | {"num_key_value_heads": 2}
WINDOW = {"sliding_window": 6}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
GPT = {"n_embd": 48, "n_layer": 2, "n_head": 4}
GEMMA4 = GROUPED | MIXED | {"head_dim": 8, "global_head_dim": 16, "hidden_size_per_layer_input": 0}
GEMMA4 |= {"tie_word_embeddings": False}
HYBRID = GROUPED | {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
HYBRID |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
SHARED_EXPERT = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
SHARED_EXPERT |= {"shared_expert_intermediate_size": 20}


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, **parameters}}


FUSED = {
    "llama": ("llama", GROUPED | {"tie_word_embeddings": True}),
    "llama_biases": ("llama", SHAPE | {"attention_bias": True, "mlp_bias": True, "head_dim": 20}),
    "llama3_rope": (
        "llama",
        GROUPED
        | rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32),
    ),
    "dynamic_rope": ("llama", GROUPED | rope("dynamic", factor=2.0)),
    "mistral": ("mistral", GROUPED | WINDOW),
    "qwen2": ("qwen2", GROUPED | MIXED | {"use_sliding_window": True}),
    "qwen3": ("qwen3", GROUPED | {"head_dim": 16} | rope("yarn", factor=4.0, original_max_position_embeddings=64)),
    "phi": ("phi", SHAPE),
    "phi3": ("phi3", GROUPED),
    "gpt_neox": ("gpt_neox", SHAPE | {"hidden_size": 64}),
    "starcoder2": ("starcoder2", GROUPED | WINDOW),
    "gpt_bigcode": ("gpt_bigcode", GPT),
    "gpt_bigcode_heads": ("gpt_bigcode", GPT | {"multi_query": False}),
    "gpt2": ("gpt2", GPT | {"scale_attn_by_inverse_layer_idx": True}),
    "phi_head_norms": ("phi", GROUPED | {"qk_layernorm": True}),
    "phi3_partial": ("phi3", GROUPED | WINDOW | rope("default", partial_rotary_factor=0.5)),
    "gpt_neox_serial": ("gpt_neox", SHAPE | {"hidden_size": 64, "use_parallel_residual": False}),
    "gemma2": (
        "gemma2",
        GROUPED
        | MIXED
        | {
            "head_dim": 16,
            "attn_logit_softcapping": 2.0,
            "query_pre_attn_scalar": 9,
            "final_logit_softcapping": 4.0,
            "tie_word_embeddings": False,
        },
    ),
    "gemma3_text": ("gemma3_text", GROUPED | MIXED | {"head_dim": 16, "tie_word_embeddings": False}),
    "mixtral": ("mixtral", GROUPED | {"num_local_experts": 4}),
    "qwen3_moe": ("qwen3_moe", GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}),
    "gpt_oss": (
        "gpt_oss",
        GROUPED | MIXED | {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2} | rope("default"),
    ),
    "qwen3_moe_dense_first": (
        "qwen3_moe",
        GROUPED
        | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
        | {"norm_topk_prob": True, "mlp_only_layers": [0]},
    ),
    "gemma4_text": (
        "gemma4_text",
        GEMMA4 | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCABULARY},
    ),
    "gemma4_shared_keys": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 5, "layer_types": ["sliding_attention", *MIXED["layer_types"] * 2]}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 4.0},
    ),
    "gemma4_experts": (
        "gemma4_text",
        GEMMA4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24},
    ),
    "qwen3_next": ("qwen3_next", HYBRID | SHARED_EXPERT),
    "qwen3_5_text": (
        "qwen3_5_text",
        HYBRID
        | {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
        | {"linear_key_head_dim": 7, "linear_value_head_dim": 48, "linear_conv_kernel_dim": 3},
    ),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", HYBRID | SHARED_EXPERT),
}
FLAT = {
    "llama_gelu": ("llama", GROUPED | {"hidden_act": "gelu"}),
    "opt": (
        "opt",
        {"hidden_size": 48, "ffn_dim": 72, "num_hidden_layers": 2, "num_attention_heads": 4, "word_embed_proj_dim": 32},
    ),
    "gptj": ("gptj", GPT | {"rotary_dim": 8}),
    "deepseek_v3": (
        "deepseek_v3",
        SHAPE
        | {"num_key_value_heads": 4, "first_k_dense_replace": 2, "q_lora_rank": 16, "kv_lora_rank": 16}
        | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 12, "v_head_dim": 10},
    ),
}
SERVED = FUSED | FLAT

FALCON = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
MAMBA = {"hidden_size": 48, "num_hidden_layers": 2, "state_size": 8}
T5 = {"d_model": 48, "d_ff": 72, "d_kv": 12, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
BART = {"d_model": 48, "decoder_start_token_id": 2, "forced_eos_token_id": None} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 2, "attention_heads": 4, "ffn_dim": 72}.items()
}
FALLBACK = {
    "bloom": ("bloom", {"hidden_size": 48, "n_layer": 2, "n_head": 4}),
    "falcon": ("falcon", FALCON),
    "falcon_alibi": ("falcon", FALCON | {"alibi": True, "multi_query": False, "parallel_attn": False, "bias": True}),
    "falcon_grouped": ("falcon", FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "mpt": ("mpt", {"d_model": 48, "n_layers": 2, "n_heads": 4, "max_seq_len": 256}),
    "gpt_neo": (
        "gpt_neo",
        {"hidden_size": 48, "num_layers": 2, "num_heads": 4, "window_size": 6}
        | {"attention_types": [[["global", "local"], 1]]},
    ),
    "xglm": ("xglm", {"d_model": 48, "ffn_dim": 72, "num_layers": 2, "attention_heads": 4}),
    "llama4_text": (
        "llama4_text",
        GROUPED
        | {"head_dim": 12, "intermediate_size_mlp": 72, "num_local_experts": 4, "attention_chunk_size": 8}
        | {"no_rope_layers": [1, 0], "floor_scale": 40, "attn_scale": 2.0},
    ),
    "lfm2": ("lfm2", GROUPED | {"layer_types": ["conv", "full_attention"]}),
    "mamba": ("mamba", MAMBA),
    "mamba2": ("mamba2", MAMBA | {"num_heads": 8, "head_dim": 12, "n_groups": 2, "chunk_size": 8}),
    "jamba": (
        "jamba",
        GROUPED | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4, "use_mamba_kernels": False},
    ),
    "falcon_h1": (
        "falcon_h1",
        GROUPED | {"mamba_d_ssm": 48, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8},
    ),
    "t5": ("t5", T5 | {"feed_forward_proj": "gated-gelu"}),
    "bart": ("bart", BART),
    "mbart": ("mbart", BART),
    "marian": ("marian", BART | {"decoder_vocab_size": VOCABULARY}),
    "m2m_100": ("m2m_100", BART),
}


@functools.cache
def byte_level_tokenizer():
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(CORPUS * 2, VOCABULARY - 20, show_progress=False, special_tokens=["<|endoftext|>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token="<|endoftext|>")


def sentencepiece_tokenizer(directory):
    """Trained by SentencePiece itself, with byte fallback, and read as a Llama checkpoint's would be."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCABULARY,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (directory / "tokenizer.model").write_bytes(model.getvalue())
    return transformers.LlamaTokenizer.from_pretrained(directory)


def auto_class(config):
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def save_tiny(directory, model_type, options, dtype=torch.float32, tokenizer=None):
    common = {
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 256,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "pad_token_id": 0,
    }
    config = transformers.AutoConfig.for_model(model_type, **common | options)
    model = auto_class(config).from_config(config)
    # The default initialisation (tiny weights, norms of 1, biases of 0) would hide most mistakes.
    generator = torch.Generator().manual_seed(0)
    for weight in model.requires_grad_(False).parameters():
        noise = torch.randn(weight.shape, generator=generator) * 0.25
        weight.copy_(noise if weight.dim() > 1 else weight + noise)
    for name, scalar in model.named_buffers():
        if name.endswith("layer_scalar"):
            scalar.fill_(0.75)
    model.to(dtype).save_pretrained(directory)
    (tokenizer or byte_level_tokenizer()).save_pretrained(directory)
    return directory


def save_adapter(directory, model, config, **options):
    """A PEFT adapter of `model`, as if trained: a fresh one would change nothing."""
    import peft

    torch.manual_seed(0)
    wrapped = peft.get_peft_model(model, config)
    for weight in wrapped.parameters():
        if weight.requires_grad:
            weight.data += torch.randn(weight.shape) * 0.2
    wrapped.save_pretrained(directory, **options)
    return directory


def from_hub(model_id):
    return snapshot_download(model_id, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns=["*/*"])


def transformers_model(path, dtype=torch.float32):
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return (
        auto_class(transformers.AutoConfig.from_pretrained(path)).from_pretrained(path, dtype=dtype, **options).eval()
    )


def assert_greedy(model, prompt_ids, tokens, length, **options):
    """`tokens` must be those of `generate()`, up to a first divergence where its two best scores all but tie."""
    ids = torch.tensor([prompt_ids])
    reference = model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=length,
        do_sample=False,
        output_scores=True,
        return_dict_in_generate=True,
        **options,
    )
    expected = reference.sequences[0, -len(reference.scores) :].tolist()
    for ours, theirs, scores in zip(tokens, expected, reference.scores, strict=False):
        if ours != theirs:
            assert scores[0, theirs] - scores[0, ours] < TIE, f"{tokens} != {expected}"
            return
    assert tokens == expected
