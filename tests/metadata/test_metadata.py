import pytest

from rollserve_engine.metadata.architectures import (
    eos_ids,
    flat_unsupported_reason,
    rope_length_cap,
    unsupported_reason,
)
from rollserve_engine.metadata.families import fused_unsupported_reason
from rollserve_engine.metadata.machine import cgroup_cores, cgroup_memory_left

LLAMA = {"model_type": "llama", "hidden_act": "silu", "rope_parameters": {"rope_type": "default"}}


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "whisper", "is_encoder_decoder": True}, "sound"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "does not generate text"),
        (LLAMA | {"quantization_config": {"quant_method": "exl2"}}, "exl2"),
        ({"model_type": "musicgen", "architectures": ["MusicgenForConditionalGeneration"]}, "output is sound"),
        ({"model_type": "gemma4_assistant", "architectures": ["Gemma4AssistantForCausalLM"]}, "draft head"),
        ({"model_type": "xmod", "architectures": ["XmodForCausalLM"], "is_decoder": True}, "counts positions"),
        ({"model_type": "reformer", "architectures": ["ReformerModelWithLMHead"]}, "LSH"),
        ({"model_type": "reformer", "attn_layers": ["local", "lsh"]}, "LSH"),
        ({"model_type": "dory", "recurrent_kv_cache_mode": "last_loop"}, "'per_loop' is served"),
    ],
)
def test_an_unsupported_checkpoint_is_told_why(config, reason):
    assert reason in unsupported_reason(config)


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "bert-generation", "architectures": ["BertGenerationDecoder"], "is_decoder": True},
        {"model_type": "reformer", "architectures": ["ReformerModelWithLMHead"], "attn_layers": ["local"]},
        {"model_type": "dory", "recurrent_kv_cache_mode": "per_loop"},
        {"model_type": "dory", "recurrent_kv_cache_mode": "last_loop", "n_recurrent_loops": 1},
    ],
)
def test_a_refusal_spares_the_configs_that_lack_its_cause(config):
    assert unsupported_reason(config) is None


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "t5", "is_encoder_decoder": True}, "encoder-decoder"),
        ({"model_type": "new", "layer_types": ["full_attention", "mamba"]}, "mamba"),
        ({"model_type": "llama4", "text_config": {"layer_types": ["chunked_attention"]}}, "chunked_attention"),
    ],
)
def test_what_the_flat_runner_declines_is_not_refused(config, reason):
    assert unsupported_reason(config) is None
    assert reason in flat_unsupported_reason(config)


def test_the_fused_runner_declines_what_it_does_not_know():
    assert (unsupported_reason(LLAMA), fused_unsupported_reason(LLAMA)) == (None, None)
    assert "logit_scale" in fused_unsupported_reason(LLAMA | {"logit_scale": 2})
    assert "use_parallel_residual" in fused_unsupported_reason(LLAMA | {"use_parallel_residual": True})
    assert "RoPE" in fused_unsupported_reason(LLAMA | {"rope_parameters": {"rope_type": "spiral"}})
    assert "'relu'" in fused_unsupported_reason({"model_type": "gpt2", "activation_function": "relu"})


def test_rope_caps_are_found_per_layer_type():
    parameters = {"sliding_attention": {"rope_type": "default"}, "full_attention": {"rope_type": "dynamic"}}
    assert rope_length_cap({"rope_parameters": parameters, "max_position_embeddings": 99}) == 99
    assert rope_length_cap(LLAMA) is None


def tree(root, files):
    for name, text in files.items():
        path = root / (name if name.startswith("proc") else f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    return root


def test_cgroup_v2_takes_the_tightest_ancestor_and_counts_file_cache_as_free(tmp_path):
    files = {
        "proc/self/cgroup": "0::/pod/app",
        "pod/app/memory.max": "max",
        "pod/app/memory.current": "10",
        "pod/app/cpu.max": "max 100000",
        "pod/memory.max": "1000",
        "pod/memory.current": "700",
        "pod/memory.stat": "anon 500\ninactive_file 150\nactive_file 50",
        "pod/cpu.max": "250000 100000",
    }
    assert (cgroup_memory_left(tree(tmp_path, files)), cgroup_cores(tmp_path)) == (500, 2)


def test_cgroup_v1_in_a_container_that_sees_only_its_own_group(tmp_path):
    files = {
        "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
        "memory/memory.limit_in_bytes": "4000",
        "memory/memory.usage_in_bytes": "1000",
        "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 200",
        "cpu/cpu.cfs_quota_us": "50000",
        "cpu/cpu.cfs_period_us": "100000",
    }
    assert (cgroup_memory_left(tree(tmp_path, files)), cgroup_cores(tmp_path)) == (3200, 1)


def test_a_machine_without_cgroups_has_no_such_limits(tmp_path):
    assert (cgroup_memory_left(tmp_path), cgroup_cores(tmp_path)) == (None, None)


@pytest.mark.parametrize(
    ("configured", "tokenizers", "ids"),
    [(4, 6, [4, 6]), ([4, 6], 6, [4, 6]), (None, 6, [6]), ([4], None, [4]), ([50256], 6, [6]), (4, 10, [4])],
)
def test_the_tokenizers_eos_ends_a_text_as_the_configs_do(configured, tokenizers, ids):
    assert eos_ids(configured, tokenizers, vocabulary_size=10) == ids
