"""The first message to a worker's process: what it is to load."""

from rollserve_engine.protocol.config import EngineConfig, HandlerConfig, SwarmConfig
from rollserve_engine.schemas.rendering import OUTPUT_FORMATTERS

from ..config.settings.model import GPU_UTILIZATION
from ..planning.mode import async_style, falls_through, needs_checkpoint
from ..planning.placement import Device, ParallelConfig, runs_on_every_rank
from ..planning.spec import ModelSpec

HEARTBEATS_PER_TIMEOUT = 4
LONGEST_LOAD = 3600  # that one rank waits for another


def _handling(spec: ModelSpec) -> HandlerConfig | None:
    settings, plan = spec.settings, spec.plan
    formatter = None if settings.output_formatter in OUTPUT_FORMATTERS else settings.output_formatter
    if not (plan.calls_handler or formatter):
        return None
    return HandlerConfig(
        mode=plan.mode,
        entry=plan.code.entry if plan.code else None,
        function=settings.handler if plan.has_own_handler else None,
        falls_through=plan.has_own_handler and falls_through(settings),
        directory=str((spec.directory or spec.folder).absolute()),
        properties=settings.given,
        has_checkpoint=needs_checkpoint(settings, plan.code),
        output_formatter=formatter,
        async_style=async_style(settings),
        distributed=runs_on_every_rank(settings, plan),
        load_timeout=settings.model_loading_timeout,
        call_timeout=settings.predict_timeout,
        sessions=spec.sessions,
    )


def engine_config(
    spec: ModelSpec, device: Device, parallelism: ParallelConfig, rank: int, threads: int, neighbours: int
) -> EngineConfig:
    """`neighbours` is the most workers, of all models, that may run on the device."""
    settings = spec.settings
    gpus = [f"cuda:{index}" for index in range(len(device.gpus))]
    timeouts = settings.connect_timeout, settings.request_timeout, settings.route_timeout
    swarm = SwarmConfig(list(settings.initial_peers), settings.dht_prefix, *timeouts)
    rounds_to = spec.memory.rounds_to(settings, device, parallelism)
    return EngineConfig(
        model_path=str(spec.path),
        adapter_path=str(spec.adapter) if spec.adapter else None,
        max_batch_size=settings.max_rolling_batch_size,
        threads=threads,
        heartbeat=min(1.0, settings.predict_timeout / HEARTBEATS_PER_TIMEOUT),
        memory_share=1 / neighbours / (1 if gpus else parallelism.ranks),
        backend_class=settings.backend_class,
        swarm=swarm if settings.names_petals else None,
        handling=_handling(spec),
        chat_template=spec.chat_template,
        chat_template_content_format=settings.chat_template_content_format,
        deepspeed=parallelism.deepspeed,
        rank=rank,
        ranks=parallelism.ranks,
        rank_timeout=max(LONGEST_LOAD, 2 * settings.predict_timeout),
        device=gpus[rank] if gpus else "cpu",
        split_over=[] if parallelism.ranks > 1 or parallelism.deepspeed else gpus[1:],
        dtype=settings.dtype,
        int8=rounds_to == "int8",
        int4=rounds_to == "int4",
        int8_cache=spec.memory.has_int8_cache(settings, device),
        draft_path=str(spec.draft) if spec.draft else None,
        draft_int4=bool(settings.speculative_model_quantization),
        speculative_length=settings.speculative_length,
        lora=settings.enable_lora,
        max_cpu_loras=settings.max_cpu_loras,
        cuda_graphs=not settings.enforce_eager,
        runner=settings.runner,
        trust_remote_code=settings.trust_remote_code,
        max_length=settings.max_model_len,
        prefill_tokens=settings.prefill_tokens,
        cache_tokens=settings.kv_cache_tokens,
        gpu_memory_utilization=settings.gpu_memory_utilization or GPU_UTILIZATION,
        prefix_caching=settings.prefix_caching,
        max_images=settings.max_images,
        mm_processor_kwargs=settings.mm_processor_kwargs or {},
        packed_cache=spec.packed_cache,
        prefix_cache=spec.prefix_cache,
        extra=settings.extra,
    )
