"""What SageMaker's secure mode refuses of a model: its settings, its code and its files."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from rollserve_engine.storage.cache import version_of

from ..artifacts.adapters import IN_HUB_CACHE
from ..artifacts.checkpoint import read_config, read_gguf
from ..config.findings import Finding, error, in_order
from ..config.model import ModelConfig
from ..config.secure_mode import Control, SecureMode
from ..config.settings.entry_points import PACKAGE
from ..config.settings.model import ModelSettings
from ..config.settings.table import attribute, fold
from ..config.values import show_value
from ..errors import LoadFailed

# DJL's list, without `option.`, and then keys that only size or schedule the work. Their aliases count too.
LISTED = """
    engine mpi_mode entrypoint pythonexecutable model_id revision task trust_remote_code dtype quantize load_in_8bit
    job_queue_size max_idle_time batch_size max_batch_delay minworkers maxworkers load_on_devices parallel_loading
    tensor_parallel_degree pipeline_parallel_degree model_loading_timeout rolling_batch max_rolling_batch_size
    max_rolling_batch_prefill_tokens max_model_len max_input_len max_output_len output_formatter enable_streaming
    tgi_compat enforce_eager gpu_memory_utilization enable_prefix_caching enable_chunked_prefill load_format
    low_cpu_mem_usage cpu_offload_gb_per_gpu disable_sliding_window
    enable_lora max_loras max_lora_rank max_cpu_loras lora_extra_vocab_size
    speculative_draft_model speculative_length draft_model_tp_size draft_model_compiled_path record_acceptance_rate
    unroll neuron_optimize_level context_length_estimate load_split_model compiled_graph_path group_query_attention
    enable_mixed_precision_accumulation enable_saturate_infinity
    use_custom_all_reduce tokens_per_block batch_scheduler_policy kv_cache_free_gpu_mem_fraction enable_trt_overlap
    baichuan_model_version chatglm_model_version gpt_model_version multi_block_mode multi_query_mode use_fused_mlp
    rotary_base rotary_dim rotary_scaling_type rotary_scaling_factor logits_dtype trtllm_checkpoint_path load_by_shard
    smoothquant_alpha smoothquant_per_token smoothquant_per_channel awq_format awq_calib_size q_format calib_size
    calib_batch_size use_fp8_context_fmha
    threads kv_cache_tokens kv_cache_dtype load_in_4bit speculative_model_quantization async_mode
    limit_mm_per_prompt mm_processor_kwargs
"""
ALLOWED_KEYS = frozenset(attribute(ModelSettings, key) or key for key in LISTED.split())
ALLOWED_INTERPRETERS = ("/usr/bin/python3", "/opt/djl/vllm_venv/bin/python", sys.executable)
# These are not listed, so they are always refused. The message names the control that they would get around.
CONTROL_OF_KEY = {
    **dict.fromkeys(("backend_class", "env", "handler"), Control.SCRIPTS),
    "chat_template": Control.CHAT_TEMPLATE,
}
CODE_FILES = {
    "model.py": Control.SCRIPTS,  # Even beside a built-in entry point it is imported, for its formatters.
    "requirements.txt": Control.REQUIREMENTS,
    "requirements": Control.REQUIREMENTS,
}
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
# transformers takes a `chat_template` from any of them.
TEMPLATE_HOLDERS = ("tokenizer_config.json", "special_tokens_map.json", "processor_config.json", "chat_template.json")


def check_settings(mode: SecureMode, config: ModelConfig) -> Iterator[Finding]:
    settings = config.settings
    entries = config.sources | {name: entry for name, (entry, _) in config.refused.items()}
    for name, entry in (*entries.items(), *((fold(entry.key), entry) for entry in config.unknown.values())):
        # As under DJL, the list is for keys: not for the server's defaults, nor for variables such as PREDICT_TIMEOUT.
        is_key = name not in config.inherited and (entry.origin.startswith("$OPTION_") or entry.origin[0] != "$")
        if (control := CONTROL_OF_KEY.get(name)) in mode.controls:
            yield control.refusal(entry.origin, entry.key)
        elif is_key and name not in ALLOWED_KEYS:
            yield error(entry.origin, f"{show_value(entry.key)} is not a key that secure mode allows", "remove it")
    if Control.REMOTE_CODE in mode.controls and settings.trust_remote_code:
        yield Control.REMOTE_CODE.refusal(config.origin("trust_remote_code"), "option.trust_remote_code=true")
    if Control.SCRIPTS in mode.controls and settings.entry_point and not settings.entry_point.startswith(PACKAGE):
        yield Control.SCRIPTS.refusal(config.origin("entry_point"), "an option.entryPoint that is not built in")
    if settings.python_executable not in (None, *ALLOWED_INTERPRETERS):
        problem = f"secure mode does not allow {show_value(settings.python_executable)} as option.pythonExecutable"
        yield error(config.origin("python_executable"), problem, f"name one of {', '.join(ALLOWED_INTERPRETERS)}")


def check_code(mode: SecureMode, directory: Path | None) -> Iterator[Finding]:
    for name, control in CODE_FILES.items():
        if directory and control in mode.controls and os.path.lexists(directory / name):
            yield control.refusal(directory.absolute() / name, f"a model's own {name}")


def check_adapter(mode: SecureMode, folder: Path) -> Iterator[Finding]:
    """No adapter is trusted, wherever it lies. Its chat template is never used."""
    yield from check_code(mode, folder)
    yield from scan(mode.controls & {Control.PICKLES}, folder)


def check_checkpoint(mode: SecureMode, path: Path | None) -> Iterator[Finding]:
    """What was downloaded or unpacked came through no channel that SageMaker vouches for."""
    if path and path.is_file():
        yield from check_gguf(mode, path)
    elif path and _was_fetched(path):
        yield from scan(mode.controls, path)


def _was_fetched(path: Path) -> bool:
    return bool(version_of(real := path.resolve()) or IN_HUB_CACHE.search(f"{real}/"))


def check_gguf(mode: SecureMode, file: Path | None, unpacked: Path | None = None) -> Iterator[Finding]:
    """Its chat template lies inside it. Only a file that is to be served is read, and not all those of a channel."""
    if not (file and file.is_file() and Control.CHAT_TEMPLATE in mode.controls):
        return
    places = [place.resolve() for place in (*mode.channels, unpacked) if place]
    is_inside = any(folder.resolve().is_relative_to(place) for folder in (file, file.parent) for place in places)
    if is_inside or _was_fetched(file.parent) or _was_fetched(file):
        with suppress(LoadFailed):  # Then the load is refused for that.
            if read_gguf(file).vocabulary.chat_templates:
                fix = "remove it with the gguf package's gguf-new-metadata, or put the file in a trusted channel"
                yield Control.CHAT_TEMPLATE.refusal(file.absolute(), "the chat template inside this file", fix)


def check_channels(mode: SecureMode) -> Iterator[Finding]:
    """A channel that the server lacks stops its start. A Ray node need not have them all."""
    for channel in filter(os.path.exists, mode.channels):
        yield from scan(mode.controls, channel)


def scan(controls: frozenset[Control], folder: Path) -> Iterable[Finding]:
    """One finding for each control, however many files break it. Blocks."""
    found: dict[Control | None, Finding] = {}

    def unreadable(failure: OSError) -> None:
        problem = f"secure mode cannot look into it: {failure.strerror}"
        found.setdefault(None, error(str(failure.filename), problem, "make it readable, or remove it"))

    rules = {control: rule for control, rule in FILE_RULES.items() if control in controls}
    for parent, folders, names in os.walk(folder.absolute(), onerror=unreadable) if rules else ():
        folders.sort()
        for file in (Path(parent, name) for name in sorted(names)):
            for control in rules.keys() - found.keys():
                try:
                    what = rules[control](file)
                except LoadFailed as failure:
                    what = f"a file that it cannot check: {failure}"
                if what:
                    found[control] = control.refusal(file, what)
    return found.values()


def _pickle_in(file: Path) -> str | None:
    if file.name.lower().endswith(PICKLE_SUFFIXES):
        return "a pickle file: weights must be safetensors"
    # transformers unpickles any shard that is not named as safetensors.
    if file.name.endswith(".safetensors.index.json") and not file.name.startswith("._"):
        shards = read_config(file).get("weight_map")
        if not (isinstance(shards, dict) and all(str(shard).endswith(".safetensors") for shard in shards.values())):
            return "an index with shards that are not safetensors"
    return None


def _template_in(file: Path) -> str | None:
    name = file.name.lower()
    if name.endswith(".jinja") or (name in TEMPLATE_HOLDERS and "chat_template" in read_config(file)):
        return "a chat template"
    return None


FILE_RULES = {Control.PICKLES: _pickle_in, Control.CHAT_TEMPLATE: _template_in}


def enforce(findings: Iterable[Finding]) -> None:
    if refusals := in_order(findings):
        raise LoadFailed("\n".join(map(str, refusals)))
