"""Tiny random checkpoints of each architecture, tokenizers for them, and transformers' own answers."""

import functools
import io

import sentencepiece
import tokenizers
import torch
import transformers
from huggingface_hub import snapshot_download

SMOLLM2, DISTILGPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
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
}
FLAT = {
    "llama_gelu": ("llama", GROUPED | {"hidden_act": "gelu"}),
    "phi": ("phi", SHAPE),
    "phi3": ("phi3", GROUPED),
    "opt": (
        "opt",
        {"hidden_size": 48, "ffn_dim": 72, "num_hidden_layers": 2, "num_attention_heads": 4, "word_embed_proj_dim": 32},
    ),
    "gptj": ("gptj", GPT | {"rotary_dim": 8}),
    "gpt_neox": ("gpt_neox", SHAPE | {"hidden_size": 64}),
    "starcoder2": ("starcoder2", GROUPED | WINDOW),
    "gemma2": (
        "gemma2",
        GROUPED
        | MIXED
        | {"head_dim": 16, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9, "tie_word_embeddings": False},
    ),
    "gemma3_text": ("gemma3_text", GROUPED | MIXED | {"head_dim": 16, "tie_word_embeddings": False}),
    "gpt_bigcode": ("gpt_bigcode", GPT),
    "gpt_bigcode_heads": ("gpt_bigcode", GPT | {"multi_query": False}),
    "mixtral": ("mixtral", GROUPED | {"num_local_experts": 4}),
    "qwen3_moe": ("qwen3_moe", GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}),
    "gpt2": ("gpt2", GPT | {"scale_attn_by_inverse_layer_idx": True}),
    "gpt_oss": (
        "gpt_oss",
        GROUPED | MIXED | {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2} | rope("default"),
    ),
    "deepseek_v3": (
        "deepseek_v3",
        SHAPE
        | {"num_key_value_heads": 4, "first_k_dense_replace": 2, "q_lora_rank": 16, "kv_lora_rank": 16}
        | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 12, "v_head_dim": 10},
    ),
}
SERVED = FUSED | FLAT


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


def save_tiny(directory, model_type, options, dtype=torch.float32, tokenizer=None):
    common = {
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 256,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "pad_token_id": 0,
    }
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **common | options)
    )
    # The stock start (tiny weights, norms of 1, biases of 0) would hide most mistakes.
    generator = torch.Generator().manual_seed(0)
    for weight in model.requires_grad_(False).parameters():
        noise = torch.randn(weight.shape, generator=generator) * 0.25
        weight.copy_(noise if weight.dim() > 1 else weight + noise)
    model.to(dtype).save_pretrained(directory)
    (tokenizer or byte_level_tokenizer()).save_pretrained(directory)
    return directory


def from_hub(model_id):
    return snapshot_download(model_id, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns=["*/*"])


def stock_model(path, dtype=torch.float32):
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(path, dtype=dtype, **options).eval()


def assert_greedy(model, prompt_ids, tokens, length):
    """`tokens` must be those of `generate()`, up to a first divergence where its two best scores all but tie."""
    ids = torch.tensor([prompt_ids])
    reference = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=length,
        do_sample=False,
        output_scores=True,
        return_dict_in_generate=True,
    )
    expected = reference.sequences[0, len(prompt_ids) :].tolist()
    for ours, theirs, scores in zip(tokens, expected, reference.scores, strict=False):
        if ours != theirs:
            assert scores[0, theirs] - scores[0, ours] < TIE, f"{tokens} != {expected}"
            return
    assert tokens == expected
