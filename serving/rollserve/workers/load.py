"""The first message to a worker's process: what it is to load."""

from rollserve_engine.protocol.messages import Load, Swarm

from ..config.model_settings import ModelSettings
from .blueprint import Blueprint
from .layout import Layout
from .placement import Device

HEARTBEATS_PER_TIMEOUT = 4
LONGEST_LOAD = 3600  # that one rank waits for another


def _swarm(settings: ModelSettings) -> Swarm:
    return Swarm(
        initial_peers=list(settings.initial_peers),
        dht_prefix=settings.dht_prefix,
        connect_timeout=settings.connect_timeout,
        request_timeout=settings.request_timeout,
        route_timeout=settings.route_timeout,
        wait_limit=settings.wait_limit,
    )


def describe_load(blueprint: Blueprint, device: Device, layout: Layout, rank: int, threads: int, sharers: int) -> Load:
    """`sharers` is the most workers, of all models, that may run on the device."""
    settings = blueprint.settings
    gpus = [f"cuda:{index}" for index in range(len(device.gpus))]
    return Load(
        model_path=str(blueprint.path),
        adapter_path=str(blueprint.adapter) if blueprint.adapter else None,
        max_batch_size=settings.max_rolling_batch_size,
        threads=threads,
        heartbeat=min(1.0, settings.predict_timeout / HEARTBEATS_PER_TIMEOUT),
        memory_share=1 / sharers / (1 if gpus else layout.ranks),
        backend_class=settings.backend_class,
        swarm=_swarm(settings) if settings.names_petals else None,
        deepspeed=layout.deepspeed,
        rank=rank,
        ranks=layout.ranks,
        rank_timeout=max(LONGEST_LOAD, 2 * settings.predict_timeout),
        device=gpus[rank] if gpus else "cpu",
        split_over=[] if layout.ranks > 1 or layout.deepspeed else gpus[1:],
        dtype=settings.dtype,
        runner=settings.runner,
        trust_remote_code=settings.trust_remote_code,
        max_length=settings.max_model_len,
        prefill_tokens=settings.prefill_tokens,
        cache_tokens=settings.kv_cache_tokens,
        gpu_memory_utilization=settings.gpu_memory_utilization,
        prefix_caching=settings.prefix_caching,
        extra=settings.extra,
    )
