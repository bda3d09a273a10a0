"""How many processes make up a worker, and which back end they run. A pure function."""

from typing import NamedTuple

from rollserve_engine.metadata.architectures import Config, max_ranks

from ..config.settings.model import ModelSettings
from .mode import HandlerPlan, Mode
from .placement import Device


class ParallelConfig(NamedTuple):
    ranks: int = 1
    deepspeed: bool = False
    warning: str | None = None


def runs_on_every_rank(settings: ModelSettings, plan: HandlerPlan) -> bool:
    return plan.has_own_handler and plan.mode is not Mode.ROLLING and settings.engine in ("MPI", "DeepSpeed")


def _handler_parallelism(
    settings: ModelSettings, device: Device, degree: int, cores: int, plan: HandlerPlan
) -> ParallelConfig:
    """A user's handler shards its model itself. A built-in task runs in one process."""
    ranks = 1
    if runs_on_every_rank(settings, plan) and (device.gpus or settings.names_deepspeed):
        ranks = degree if device.gpus else min(degree, cores)
    if ranks == degree or device.gpus:
        return ParallelConfig(ranks)
    why = "the number of cores" if ranks == cores else "since on a CPU only a handler under engine=DeepSpeed gets ranks"
    return ParallelConfig(ranks, warning=f"option.tensor_parallel_degree={degree} is lowered to {ranks}, {why}")


def plan_parallelism(
    settings: ModelSettings, device: Device, config: Config, cores: int, plan: HandlerPlan | None = None
) -> ParallelConfig:
    """A file written for a machine with many GPUs must still serve on a laptop."""
    degree = len(device.gpus) or (1 if settings.degree == "max" else int(settings.degree))
    asked = f"option.tensor_parallel_degree={degree}"
    if plan and plan.mode is not Mode.ROLLING:
        return _handler_parallelism(settings, device, degree, cores, plan)
    if settings.names_petals:
        return ParallelConfig(
            warning=f"{asked} has no effect: the swarm's servers hold the blocks" if degree > 1 else None
        )
    if settings.backend_class or not (settings.names_deepspeed or len(device.gpus) > 1):
        why = "the back end is your own" if settings.backend_class else "on a CPU, only engine=DeepSpeed starts ranks"
        return ParallelConfig(warning=f"{asked} has no effect: {why}" if degree > 1 else None)

    heads = max_ranks(config)
    if heads is None or heads == 1 < len(device.gpus):
        how = f"split by layers over {degree} GPUs" if len(device.gpus) > 1 else "without DeepSpeed"
        return ParallelConfig(
            warning=f"AutoTP cannot shard this {config.get('model_type')} model: it runs in one process, {how}"
        )
    limits = {"as many as it has heads to shard": heads, "the number of cores": degree if device.gpus else cores}
    reason = min(limits, key=limits.__getitem__)
    ranks = min(degree, limits[reason])
    return ParallelConfig(ranks, True, f"{asked} is lowered to {ranks}, {reason}" if ranks < degree else None)
