"""Keys that DJL or its back ends read and that do nothing here, each with the reason and the fix to give the user."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from ..findings import Finding, note, warning
from ..properties import Entry
from .table import fold

OFF = "false 0 no off none"
ON = "true 1 yes on"


@dataclass(frozen=True)
class IgnoredKeys:
    keys: str  # patterns, split by blanks
    reason: str
    fix: str = "remove it"
    harmless: str = ""  # the values that ask for what rollserve does anyway
    loud: bool = False  # the replies, or the memory needed, are not what the key asks for

    def finding(self, entry: Entry) -> Finding:
        if entry.value.lower() in self.harmless.split():
            return note(entry.origin, f"{entry.key}={entry.value} changes nothing: rollserve always works that way")
        verdict = "IS NOT APPLIED" if self.loud else "has no effect"
        return warning(entry.origin, f"{entry.key} {verdict}: {self.reason}", self.fix)


MODEL_KEYS = (
    IgnoredKeys("smoothquant_* awq_* calib_* quant_format", "int4 and int8 have nothing to tune"),
    IgnoredKeys(
        "max_loras", "any number of adapters may share a batch", "bound their memory with option.max_cpu_loras"
    ),
    IgnoredKeys("lora_* long_lora_* fully_sharded_loras", "it tunes vLLM's adapters, and rollserve's need no tuning"),
    IgnoredKeys("guided_decoding_backend", "constraints are always applied by llguidance", harmless="auto guidance"),
    IgnoredKeys(
        "speculative_config speculative_* draft_model_tp_size",
        "speculation adjusts itself",
        "use option.speculative_draft_model and option.speculative_length",
    ),
    IgnoredKeys(
        "decoding_strategy",
        "generation is greedy unless the request asks for sampling",
        "send do_sample=true with each request; there is no contrastive search",
        "greedy",
        loud=True,
    ),
    IgnoredKeys(
        "tokenizer hf_overrides rope_scaling rope_theta generation_config override_generation_config",
        "the checkpoint's own tokenizer and configuration are used",
        "change the checkpoint's files instead",
        loud=True,
    ),
    IgnoredKeys(
        "batch_size",
        "with `option.` before it, it reaches only a handler, as under DJL",
        "for dynamic batches write batch_size, and for rolling batches option.max_rolling_batch_size",
    ),
    IgnoredKeys("paged_attention enable_chunked_prefill", "paging and chunking cannot be turned off", harmless=ON),
    IgnoredKeys("block_size tokens_per_block", "the cache's block size is fixed"),
    IgnoredKeys(
        "kv_cache_free_gpu_mem_fraction swap_space cpu_offload_gb cpu_offload_gb_per_gpu",
        "the cache lies on the model's device",
        "size it with option.gpu_memory_utilization or option.kv_cache_tokens",
        "auto",
    ),
    IgnoredKeys(
        "device_map",
        "a worker uses the devices that it is given",
        "choose them with load_on_devices, or spread the model with option.tensor_parallel_degree",
    ),
    IgnoredKeys("parallel_loading", "workers always load side by side", harmless=ON),
    IgnoredKeys(
        "low_cpu_mem_usage load_format",
        "weights are always memory-mapped, and their files tell their format",
        harmless=f"{ON} auto gguf bitsandbytes",
    ),
    IgnoredKeys("enable_venv", "a requirements.txt always gets an environment of its own", harmless=ON),
    IgnoredKeys("use_passive_workers", "every rank gets every request", harmless=OFF),
    IgnoredKeys("translatorFactory translator batchifier application", "it is for Java engines"),
    IgnoredKeys(
        "nc.* neuron_* enable_mixed_precision_accumulation load_split_model fuse_qkv attention_layout "
        "group_query_attention context_length_estimate compiled_graph_path unroll",
        "it is for Neuron, which is not supported",
    ),
    IgnoredKeys(
        "max_sparsity max_splits disable_flash_attn waiting_steps rolling_batch_type checkpoint deepspeed_config_path "
        "enable_cuda_graph triangular_masking return_tuple training_mp_size save_mp_checkpoint_path tokenizer_mode "
        "async_scheduling max_seq_len_to_capture disable_custom_all_reduce disable_log_* "
        "distributed_executor_backend enable_expert_parallel use_custom_all_reduce "
        "use_fused_mlp multi_block_mode enable_trt_overlap batch_scheduler_policy lmcache_* rotary_* *_model_version",
        "it tunes an engine that rollserve does not use",
    ),
)

SERVER_KEYS = (
    IgnoredKeys("number_of_netty_threads use_native_io io_ratio plugin_folder features", "it is for DJL's Java server"),
    IgnoredKeys("cluster_address", "it is for DJL's own clusters", "set ray_address to use several machines"),
    IgnoredKeys("error_rate_model timeout_http_code", "DJL ignores it too"),
    IgnoredKeys(
        "model_url_pattern",
        "an inference request never loads a model, whatever its URL",
        "load models with POST /models",
    ),
    IgnoredKeys("prometheus", "metrics are always served", harmless=ON),
)


def find(key: str, table: tuple[IgnoredKeys, ...]) -> IgnoredKeys | None:
    return next((row for row in table if any(fnmatchcase(fold(key), fold(p)) for p in row.keys.split())), None)


def names(table: tuple[IgnoredKeys, ...]) -> list[str]:
    return [key for row in table for key in row.keys.split() if "*" not in key]
