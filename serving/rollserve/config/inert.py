"""Keys that DJL or its back ends read and that do nothing here, each with the reason to give the user."""

from fnmatch import fnmatchcase

from .table import fold

MODEL_KEYS = {
    "it is for Java engines": "translatorFactory translator batchifier application",
    "the weights are served unquantized": "quantize quantization load_in_?bit smoothquant_alpha awq_* calib_*",
    "adapters are not supported": "enable_lora max_loras max_cpu_loras max_lora_rank lora_*",
    "tools and reasoning are not supported": (
        "chat_template_content_format enable_auto_tool_choice tool_call_parser reasoning_parser "
        "enable_reasoning limit_mm_per_prompt"
    ),
    "speculative decoding is not supported": "speculative_* draft_model_tp_size",
    "paging and chunking are always on": "paged_attention enable_chunked_prefill block_size tokens_per_block",
    "option.max_model_len limits prompt and output together": "max_input_len max_output_len",
    "each request's parameters decide that": "decoding_strategy",
    "load_on_devices places the workers": "device_map pipeline_parallel_degree mpi_mode nc.*",
    "a requirements.txt always gets an environment of its own": "enable_venv",
    "stateful sessions are not supported": "*sessions*",
    "workers always load side by side, from memory-mapped files": "parallel_loading low_cpu_mem_usage load_format",
    "it tunes an engine that rollserve does not use": (
        "max_sparsity max_splits disable_flash_attn waiting_steps checkpoint deepspeed_config_path enable_cuda_graph "
        "triangular_masking return_tuple training_mp_size save_mp_checkpoint_path max_output_size kv_cache_dtype "
        "kv_cache_free_gpu_mem_fraction cpu_offload_gb_per_gpu tokenizer_mode enforce_eager async_scheduling "
        "use_custom_all_reduce use_fused_mlp multi_block_mode enable_trt_overlap batch_scheduler_policy lmcache_* "
        "neuron_* rotary_* *_model_version gpu.required_memory_mb gpu.reserved_memory_mb"
    ),
}

SERVER_KEYS = {
    "it is for DJL's Java server": "number_of_netty_threads use_native_io io_ratio plugin_folder cluster_address opts",
    "DJL ignores it too": "error_rate_model timeout_http_code engine",
    "an inference request never loads a model; use POST /models": "model_url_pattern",
    "metrics are always served": "prometheus",
}


def reason(key: str, table: dict[str, str]) -> str | None:
    return next(
        (why for why, keys in table.items() if any(fnmatchcase(fold(key), fold(pattern)) for pattern in keys.split())),
        None,
    )


def names(table: dict[str, str]) -> list[str]:
    return [key for keys in table.values() for key in keys.split() if not {"*", "?"} & set(key)]
