"""How many processes make up a worker, and which back end they run. A pure function."""

from typing import NamedTuple

from rollserve_engine.capabilities.architectures import Config
from rollserve_engine.capabilities.sharding import most_ranks

from ..config.model_settings import ModelSettings
from .placement import Device


class Layout(NamedTuple):
    ranks: int = 1
    deepspeed: bool = False
    warning: str | None = None


def plan_layout(settings: ModelSettings, device: Device, config: Config, cores: int) -> Layout:
    """A file written for a machine with many GPUs must still serve on a laptop."""
    degree = len(device.gpus) or (1 if settings.degree == "max" else int(settings.degree))
    asked = f"option.tensor_parallel_degree={degree}"
    if settings.backend_class or not (settings.names_deepspeed or len(device.gpus) > 1):
        why = "the back end is your own" if settings.backend_class else "on a CPU, only engine=DeepSpeed starts ranks"
        return Layout(warning=f"{asked} has no effect: {why}" if degree > 1 else None)

    heads = most_ranks(config)
    if heads is None or heads == 1 < len(device.gpus):
        how = f"split by layers over {degree} GPUs" if len(device.gpus) > 1 else "without DeepSpeed"
        return Layout(
            warning=f"AutoTP cannot shard this {config.get('model_type')} model: it runs in one process, {how}"
        )
    limits = {"as many as it has heads to shard": heads, "the number of cores": degree if device.gpus else cores}
    reason = min(limits, key=limits.__getitem__)
    ranks = min(degree, limits[reason])
    return Layout(ranks, True, f"{asked} is lowered to {ranks}, {reason}" if ranks < degree else None)
