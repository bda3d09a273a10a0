"""The table of a model's settings."""

from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from rollserve_engine.metadata.tasks import TASK_ALIASES
from rollserve_engine.storage.sessions import DEFAULT_EXPIRATION, DEFAULT_LIMIT

from . import value_types
from .entry_points import ENTRY_POINT
from .table import Scope, setting
from .value_types import BOOLEAN, CODE, COUNT, POSITIVE, SECONDS, TEXT, TOKENS, InvalidValue

JAVA_ENGINES = (
    *("PyTorch", "OnnxRuntime", "TensorFlow", "TFLite", "MXNet", "PaddlePaddle", "TensorRT", "DLR"),
    *("XGBoost", "LightGBM", "Llama", "Rust"),
)
NOT_PYTHON = InvalidValue(
    "set engine=Python, and give a transformers checkpoint or a model.py that loads the model",
    "is one of DJL's Java engines, and rollserve runs only Python models",
)
ENGINES = value_types.choice(
    "Python", "MPI", "DeepSpeed", "Petals", "FasterTransformer", **dict.fromkeys(JAVA_ENGINES, NOT_PYTHON)
)
BATCHERS = value_types.choice(
    *("auto", "scheduler", "vllm", "lmi-dist", "trtllm", "tnx", "deepspeed", "petals", "disable"),
    true="auto",
    # DJL 0.24 took any value for "on", and later versions refuse these.
    **dict.fromkeys(("false", "none", "off"), InvalidValue("did you mean disable?")),
)
QUANTIZED_DTYPES = ("int8", "int4", "fp8")
DTYPES = value_types.choice(
    *("auto", "fp32", "fp16", "bf16"),
    **dict.fromkeys(("float32", "float", "torch.float32"), "fp32"),
    **dict.fromkeys(("float16", "half", "torch.float16"), "fp16"),
    **dict.fromkeys(("bfloat16", "torch.bfloat16"), "bf16"),
    **dict.fromkeys(QUANTIZED_DTYPES, "auto"),
)
GPU_UTILIZATION = 0.9
EIGHT_BIT = ("bitsandbytes", "bitsandbytes8", "dynamic_int8", "static_int8", "smoothquant", "eetq", "w8a8", "true")
# The names of other programs' schemes, and what each makes of weights that are not quantized yet.
OTHER_SCHEMES = {
    **dict.fromkeys(("awq", "awq_marlin", "gptq", "gptq_marlin", "marlin", "squeezellm"), "int4"),
    **dict.fromkeys(("bitsandbytes4", "bitsandbytes-nf4", "bitsandbytes-fp4"), "int4"),
    **dict.fromkeys(("fp8", "deepspeedfp", "compressed-tensors"), "int8"),
}
QUANTIZE = value_types.mapped(
    dict.fromkeys(("int8", *EIGHT_BIT), "int8")
    | {name: name for name in ("int4", *OTHER_SCHEMES)}
    | dict.fromkeys(("none", "false", "off", "gguf")),  # For vLLM, `gguf` only says what the file is.
    "int4, int8, none, or one of DJL's names such as bitsandbytes8 or awq",
)
OTHER_EIGHT_BIT_CACHES = ("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_inc", "q8_0")  # vLLM's and llama.cpp's
CACHE_DTYPES = value_types.choice(
    *("auto", "int8"),
    **dict.fromkeys(OTHER_EIGHT_BIT_CACHES, "int8"),
    **dict.fromkeys(("f16", "fp16", "float16", "bf16", "bfloat16"), "auto"),
)
DRAFT_QUANTIZE = value_types.choice("int4")
TASK = value_types.ValueType("the name of a task", lambda text: TASK_ALIASES.get(text.lower(), text.lower()))
VLLM_RUNNERS = ("generate", "pooling")  # They name a kind of task, not a runner of ours.
RUNNERS = value_types.choice("auto", "fused", "flat", "fallback", *VLLM_RUNNERS)
CONVERSIONS = value_types.choice("embed", "classify", "reward", auto=None, none=None)
LOWER_CASE = value_types.ValueType("text", str.lower)
STREAMING = value_types.mapped(value_types.TRUTH | {"huggingface": True, "deepspeed": True}, "true or false")
WORKER_COUNTS = ("SAGEMAKER_NUM_MODEL_WORKERS", "SAGEMAKER_MODEL_SERVER_WORKERS")


def _model_id(text: str) -> str:
    """Notebooks write `option.model_id=s3url`, and then replace the word with sed."""
    if text.lower() in ("s3url", "model_id"):
        raise InvalidValue("put the real value in its place", "is an unfilled placeholder")
    return text


MODEL_ID = value_types.ValueType("text", _model_id, free_text=True)


def _sessions_url(text: str) -> str:
    if not text.startswith("s3://") or not text.removeprefix("s3://").partition("/")[0]:
        raise InvalidValue("write s3://BUCKET/PREFIX", "is not a place in S3")
    if not find_spec("boto3"):
        raise InvalidValue("install rollserve[s3]", "needs boto3")
    return text


SESSIONS_URL = value_types.ValueType("an s3:// URL", _sessions_url, free_text=True)


def _workers(key: str, default: int | None, **details: object) -> Any:
    snake = key.replace("Workers", "_workers")
    if "." in key:
        details["refines"] = snake.partition(".")[2]
    else:
        details |= {"server_wide": True, "overrides": WORKER_COUNTS}
    return setting(key, COUNT if "min" in key else POSITIVE, default, aliases=(snake, snake[:-1]), **details)


@dataclass(frozen=True)
class ModelSettings:
    engine: str = setting("engine", ENGINES, "Python")
    """`DeepSpeed` and `Petals` select those back ends. `MPI` needs no MPI."""
    mpi_mode: bool = setting("option.mpi_mode", BOOLEAN, False)
    """Turns `engine=Python` into `engine=MPI`."""
    model_id: str | None = setting("option.model_id", MODEL_ID, None, aliases=("s3url",))
    """A hub id, a directory, an archive, a [GGUF file](sources.md#gguf-files) or [a URL](sources.md). Unset: the
    weights lie in the model directory."""
    revision: str | None = setting("option.revision", TEXT, None)
    """The hub branch, tag or commit."""
    trust_remote_code: bool = setting(
        "option.trust_remote_code", BOOLEAN, False, variables=("HF_MODEL_TRUST_REMOTE_CODE", "HF_TRUST_REMOTE_CODE")
    )
    """Run the checkpoint's own Python code."""
    served_model_name: str | None = setting("option.served_model_name", TEXT, None)
    """A further name for OpenAI's `model`."""
    entry_point: str | None = setting("option.entryPoint", ENTRY_POINT, None, variables=("DJL_ENTRY_POINT",))
    """A [handler](handlers.md)'s file, module or http(s) URL. Unset: `model.py`, if there is one."""
    handler: str = setting("option.handler", TEXT, "handle")
    """The function to call in the entry point."""
    task: str | None = setting("option.task", TASK, None)
    """The built-in [task](tasks.md). Unset: by the architecture. vLLM's `generate`, `score` and so on work too."""
    convert: str | None = setting("option.convert", CONVERSIONS, None, scope=Scope.LOADING)
    """vLLM's way to name the task. `option.task` wins."""
    pooling: str | None = setting("option.pooling", TEXT, None, scope=Scope.EMBEDDING)
    """How an [embedding](tasks.md) is made of the tokens' vectors. Unset: as the checkpoint says."""
    normalize: bool | None = setting("option.normalize", BOOLEAN, None, scope=Scope.EMBEDDING)
    """Scale embeddings to length 1. Unset: as the checkpoint says."""
    chat_template: str | None = setting("option.chat_template", CODE, None, scope=Scope.ROLLING)
    """A Jinja template, or its file, in place of the tokenizer's own."""
    chat_template_content_format: str | None = setting(
        "option.chat_template_content_format",
        value_types.choice("string", "openai", auto=None),
        None,
        scope=Scope.ROLLING,
    )
    """Gives the template each message's content as a string, or as a list of parts. Unset: whichever it reads."""
    tool_call_parser: str | None = setting("option.tool_call_parser", LOWER_CASE, None, scope=Scope.ROLLING)
    """How the model writes [tool calls](tools.md). Unset: as its chat template shows."""
    enable_auto_tool_choice: bool = setting("option.enable_auto_tool_choice", BOOLEAN, True, scope=Scope.ROLLING)
    """False refuses `tool_choice` `auto`."""
    reasoning_parser: str | None = setting("option.reasoning_parser", LOWER_CASE, None, scope=Scope.ROLLING)
    """How the model marks its [thinking](tools.md#reasoning). Unset: as its chat template shows."""
    enable_reasoning: bool = setting("option.enable_reasoning", BOOLEAN, True, scope=Scope.ROLLING)
    """False leaves the thinking in the reply's text."""
    python_executable: str | None = setting("option.pythonExecutable", TEXT, None, variables=("PYTHON_EXECUTABLE",))
    """The workers' interpreter."""
    dtype: str = setting("option.dtype", DTYPES, "auto", aliases=("data_type",), scope=Scope.LOADING)
    """The weights' precision. `auto` is the checkpoint's; `fp32` is float32 throughout."""
    quantize: str | None = setting(
        "option.quantize",
        QUANTIZE,
        None,
        aliases=("quantization",),
        variables=("HF_MODEL_QUANTIZE",),
        scope=Scope.ROLLING,
    )
    """`int4` or `int8` [rounds the weights](quantization.md) at load. `awq`, `gptq` and DJL's other 4-bit
    names give `int4`; `fp8` and its 8-bit names give `int8`. A quantized checkpoint is served as it is stored."""
    load_in_8bit: bool = setting("option.load_in_8bit", BOOLEAN, False, scope=Scope.ROLLING)
    """Older for `int8`."""
    load_in_4bit: bool = setting("option.load_in_4bit", BOOLEAN, False, scope=Scope.ROLLING)
    """Older for `int4`."""
    enforce_eager: bool = setting("option.enforce_eager", BOOLEAN, True)
    """`false` records [CUDA graphs](gpus.md)."""
    enable_lora: bool = setting("option.enable_lora", BOOLEAN, False)
    """Requests may choose [LoRA adapters](adapters.md); `adapters/` is loaded."""
    max_cpu_loras: int | None = setting("option.max_cpu_loras", POSITIVE, None, scope=Scope.ROLLING)
    """The most adapters that a worker keeps in memory, except those that running requests use. Unset: all."""
    max_lora_rank: int | None = setting("option.max_lora_rank", POSITIVE, None, scope=Scope.ROLLING)
    """An adapter of a higher rank is refused."""
    speculative_length: int | None = setting(
        "option.speculative_length", COUNT, None, aliases=("num_speculative_tokens",), scope=Scope.ROLLING
    )
    """The most [draft tokens](models.md#speculation) in a step; 0 is off. Unset: 7 on a CPU, 15 on a swarm, and on a
    GPU only with a draft model."""
    speculative_draft_model: str | None = setting(
        "option.speculative_draft_model", TEXT, None, aliases=("speculative_model",), scope=Scope.ROLLING
    )
    """A smaller model with the same tokenizer, to propose draft tokens. It is named as `option.model_id` is."""
    speculative_model_quantization: str | None = setting(
        "option.speculative_model_quantization", value_types.or_else(DRAFT_QUANTIZE, None), None, scope=Scope.ROLLING
    )
    """`int4` quantizes the draft model. If none is named, a 4-bit copy of the model drafts for it."""

    rolling_batch: str | None = setting("option.rolling_batch", BATCHERS, None)
    """`disable` is plain mode; other names run the rolling batcher, and `deepspeed` and `petals` select those back
    ends. Unset: `auto`, unless the model has a `handle` of its own or a `batch_size` above 1."""
    async_mode: bool = setting("option.async_mode", BOOLEAN, False)
    """Calls to a `handle` overlap. Without one, the rolling batcher generates."""
    batch_size: int = setting(
        "batch_size", POSITIVE, 1, aliases=("max_dynamic_batch_size",), server_wide=True, bare_only=True
    )
    """Requests in one handler call, in plain mode. `option.batch_size` is another key, which only a handler sees."""
    max_batch_delay: int = setting("max_batch_delay", COUNT, 100, server_wide=True, scope=Scope.PLAIN)
    """Milliseconds that a request waits for its batch to fill."""
    max_rolling_batch_size: int = setting(
        "option.max_rolling_batch_size",
        POSITIVE,
        32,
        aliases=("max_num_seqs", "max_num_sequences"),
        variables=("MAX_BATCH_SIZE",),
        scope=Scope.ROLLING,
    )
    """Sequences that one worker holds at a time; in async mode, calls."""
    prefill_tokens: int | None = setting(
        "option.max_rolling_batch_prefill_tokens",
        TOKENS,
        None,
        aliases=("max_num_batched_tokens", "max_num_tokens"),
        variables=("MAX_BATCH_PREFILL_TOKENS",),
        scope=Scope.ROLLING,
    )
    """Prompt tokens in one step. Unset: 2048 on a GPU; 192 on a CPU, and 20 of a longer prompt beside streams."""
    max_model_len: int | None = setting(
        "option.max_model_len", TOKENS, None, aliases=("n_positions", "max_tokens"), scope=Scope.ROLLING
    )
    """Tokens in a prompt and its output together; `32k` is 32,000 and `32K` is 32,768. Unset, `auto` or `-1`: the
    model's limit."""
    max_input_len: int | None = setting("option.max_input_len", POSITIVE, None, scope=Scope.ROLLING)
    """Tokens in a prompt. With `max_output_len`, their sum is the default of `max_model_len`."""
    max_output_len: int | None = setting("option.max_output_len", POSITIVE, None, scope=Scope.ROLLING)
    """Tokens in an output. A longer one ends there, with the finish reason `length`."""
    prefix_caching: bool = setting(
        "option.enable_prefix_caching", BOOLEAN, True, aliases=("enable_kv_cache_reuse",), scope=Scope.ROLLING
    )
    """Reuse the cache of a prompt's beginning across requests."""
    kv_cache_tokens: int | None = setting("option.kv_cache_tokens", TOKENS, None, scope=Scope.ROLLING)
    """Each worker's cache, in tokens. Unset: sized from free memory."""
    kv_cache_dtype: str = setting(
        "option.kv_cache_dtype", value_types.or_else(CACHE_DTYPES, "auto"), "auto", scope=Scope.ROLLING
    )
    """`int8` nearly halves the cache, on a CPU. vLLM's `fp8` names and llama.cpp's `q8_0` give the same."""
    max_images: int = setting(
        "option.limit_mm_per_prompt", value_types.IMAGE_LIMIT, value_types.DEFAULT_IMAGES, scope=Scope.ROLLING
    )
    """[Images](images.md) in one chat, as `image=4` or `{"image": 4}`. With 0 the vision tower is not loaded."""
    mm_processor_kwargs: dict[str, Any] | None = setting(
        "option.mm_processor_kwargs", value_types.JSON_OBJECT, None, scope=Scope.ROLLING
    )
    """Options of transformers' image processor, such as `{"max_pixels": 1000000}`."""
    allowed_media_domains: tuple[str, ...] = setting(
        "option.allowed_media_domains", value_types.WORDS, (), server_wide=True, scope=Scope.ROLLING
    )
    """Hosts, each with a port or without, from which a chat's images may be fetched."""
    gpu_memory_utilization: float | None = setting(
        "option.gpu_memory_utilization",
        value_types.FRACTION,
        None,
        variables=("CUDA_MEMORY_FRACTION",),
        scope=Scope.ROLLING,
    )
    """The share of a GPU's memory that a worker may fill. Unset: 0.9, less [room for other models](gpus.md#memory)."""
    threads: int | None = setting("option.threads", POSITIVE, None)
    """Each CPU worker's threads. Unset: the workers divide the usable cores."""
    runner: str = setting("option.runner", RUNNERS, "auto", scope=Scope.ROLLING)
    """Forces a runner, to compare them. vLLM's `generate` and `pooling` are read as `option.task`."""
    backend_class: str | None = setting("option.backend_class", TEXT, None)
    """`module:Class` of a back end of your own."""
    env: dict[str, str] | None = setting("option.env", value_types.VARIABLES, None, secret=True)
    """Variables for the workers."""

    initial_peers: tuple[str, ...] = setting("option.initial_peers", value_types.WORDS, (), scope=Scope.PETALS)
    """Addresses in a [Petals](petals.md) swarm, or `public` for the public one."""
    dht_prefix: str | None = setting("option.dht_prefix", TEXT, None, scope=Scope.PETALS)
    """The model's name in the swarm."""
    connect_timeout: float = setting("option.connect_timeout", SECONDS, 5, scope=Scope.PETALS)
    """Time to reach a server of the swarm."""
    request_timeout: float = setting("option.request_timeout", SECONDS, 30, scope=Scope.PETALS)
    """Time for one step on a server of the swarm, before another is tried."""
    route_timeout: float = setting("option.route_timeout", SECONDS, 30, scope=Scope.PETALS)
    """The longest wait for blocks that no server of the swarm holds."""

    output_formatter: str | None = setting("option.output_formatter", value_types.FORMATTER, None, scope=Scope.ROLLING)
    """The reply's format. `none` is bare text; a function is one in the entry point. Unset: each request decides."""
    stop_sequence: str | None = setting("option.stop_sequence", CODE, None, scope=Scope.PLAIN)
    """Regular expressions that end a generation in plain mode: `["a", "b"]`."""
    enable_streaming: bool = setting("option.enable_streaming", STREAMING, False, scope=Scope.LOADING)
    """Stream to clients that do not say."""
    tgi_compat: bool = setting("option.tgi_compat", BOOLEAN, False, scope=Scope.ROLLING)
    """Reply in the shapes of Text Generation Inference."""

    enable_stateful_sessions: bool = setting("option.enable_stateful_sessions", BOOLEAN, True)
    """Open and check SageMaker's [stateful sessions](sessions.md)."""
    sessions_expiration: float = setting("option.sessions_expiration", SECONDS, DEFAULT_EXPIRATION)
    """Time from a session's opening to its end."""
    max_sessions: int = setting("option.max_sessions", POSITIVE, DEFAULT_LIMIT)
    """Sessions that may be open."""
    sessions_path: str | None = setting("option.sessions_path", TEXT, None)
    """The directory in which sessions are kept. Unset: shared memory."""
    sessions_s3url: str | None = setting("option.sessions_s3url", SESSIONS_URL, None)
    """Where sessions are saved when the model stops, and looked for later."""

    min_workers: int = _workers("minWorkers", 1)
    """Workers kept on each device; 0 scales to zero."""
    max_workers: int | None = _workers("maxWorkers", None)
    """The most workers on each device. Unset: `minWorkers`, or 1."""
    cpu_min_workers: int | None = _workers("cpu.minWorkers", None)
    """Beats `minWorkers` on the CPU."""
    cpu_max_workers: int | None = _workers("cpu.maxWorkers", None)
    """Beats `maxWorkers` on the CPU."""
    gpu_min_workers: int | None = _workers("gpu.minWorkers", None)
    """Beats `minWorkers` on a GPU."""
    gpu_max_workers: int | None = _workers("gpu.maxWorkers", None)
    """Beats `maxWorkers` on a GPU."""
    load_on_devices: str = setting("load_on_devices", value_types.DEVICES, "*", server_wide=True)
    """`*` is every GPU, or the CPU if there is none."""
    tensor_parallel_degree: int | str | None = setting(
        "option.tensor_parallel_degree",
        value_types.DEGREE,
        None,
        aliases=("tensor_parallel_size",),
        variables=("TENSOR_PARALLEL_DEGREE", "SM_NUM_GPUS"),
    )
    """The ranks, and GPUs, of each worker; `max` is all GPUs. Unset: `max` for `engine=MPI` or `DeepSpeed`, else 1."""
    pipeline_parallel_degree: int = setting(
        "option.pipeline_parallel_degree",
        POSITIVE,
        1,
        aliases=("pipeline_parallel_size",),
        variables=("PIPELINE_PARALLEL_DEGREE",),
    )
    """Multiplies `tensor_parallel_degree`. A worker gets as many GPUs as under DJL, but there is no pipeline."""
    job_queue_size: int = setting(
        "job_queue_size", POSITIVE, 1000, server_wide=True, variables=("MAX_CONCURRENT_REQUESTS",)
    )
    """Prompts that may wait for a batch slot."""
    max_idle_time: float = setting("max_idle_time", SECONDS, 60, server_wide=True)
    """Idleness after which a worker above the minimum stops."""
    retry_threshold: int = setting("retry_threshold", COUNT, 10, server_wide=True)
    """Worker failures in a row that are tolerated."""
    retry_reset_time: float = setting("retry_reset_time", SECONDS, 60, server_wide=True)
    """Healthy time after which failures are forgiven."""
    required_memory_mb: int | None = setting("required_memory_mb", COUNT, None)
    """What a worker needs, in place of our estimate."""
    reserved_memory_mb: int = setting("reserved_memory_mb", COUNT, 500, server_wide=True)
    """Memory that a load must leave free."""
    gpu_required_memory_mb: int | None = setting("gpu.required_memory_mb", COUNT, None)
    """Beats `required_memory_mb` on a GPU."""
    gpu_reserved_memory_mb: int = setting("gpu.reserved_memory_mb", COUNT, 0)
    """A GPU's memory that a load must leave free."""
    max_output_size: int | None = setting("option.max_output_size", COUNT, None, variables=("MAX_NETTY_BUFFER_SIZE",))
    """Bytes in a handler's reply, or in one piece of its stream. Unset, or 0: no limit."""

    model_loading_timeout: float = setting(
        "option.model_loading_timeout",
        SECONDS,
        240,
        variables=("MODEL_LOADING_TIMEOUT",),
        overrides=("SAGEMAKER_STARTUP_TIMEOUT",),
    )
    """Time without progress after which a load fails."""
    predict_timeout: float = setting(
        "option.predict_timeout",
        SECONDS,
        120,
        aliases=("prediction_timeout",),
        variables=("PREDICT_TIMEOUT",),
        overrides=("SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS",),
    )
    """Time for one step, after which the worker is replaced."""
    queue_timeout: float | None = setting("queue_timeout", SECONDS, None, server_wide=True)
    """The longest wait for a batch slot. Unset: `predict_timeout`."""
    chunked_read_timeout: float | None = setting("chunked_read_timeout", SECONDS, None, server_wide=True)
    """The longest silence of a running generation; never its total time. Unset: `predict_timeout` + 10."""
    log_model_metric: bool = setting("log_model_metric", BOOLEAN, False, aliases=("log_request_metric",))
    """Log latency percentiles."""
    metrics_aggregation: int = setting("metrics_aggregation", POSITIVE, 1000)
    """Requests for each such line."""

    extra: dict[str, str] = field(default_factory=dict)  # the keys that are not in this table
    # For a handler's warm-up call: the text of each key that was given, without `option.`; an alias under both names.
    given: dict[str, str] = field(default_factory=dict, compare=False, repr=False)

    @property
    def degree(self) -> int | str:
        degree = self.tensor_parallel_degree or (
            "max" if self.engine in ("MPI", "DeepSpeed", "FasterTransformer") else 1
        )
        return degree * self.pipeline_parallel_degree if isinstance(degree, int) else degree

    @property
    def rounds_to(self) -> str | None:
        """`int4` or `int8`: what `quantize` makes of weights that are not quantized yet."""
        return OTHER_SCHEMES.get(self.quantize or "", self.quantize)

    @property
    def names_deepspeed(self) -> bool:
        return (
            self.engine == "DeepSpeed"
            or self.entry_point == "djl_python.deepspeed"
            or self.rolling_batch == "deepspeed"
        )

    @property
    def names_petals(self) -> bool:
        return self.engine == "Petals" or self.rolling_batch == "petals"

    @property
    def effective_queue_timeout(self) -> float:
        return self.queue_timeout or self.predict_timeout

    @property
    def effective_read_timeout(self) -> float:
        return self.chunked_read_timeout or self.predict_timeout + 10
