"""What a model is doing. The management API's four statuses are DJL's, and call a model that grows unhealthy."""

from ..models.model import Health, Model
from ..replicas.worker import WorkerState


def state_of(model: Model) -> str:
    pool, health = model.pool, model.health
    states = {worker.state for worker in pool.workers}
    serving, leaving = WorkerState.READY in states, bool(states & {WorkerState.DRAINING, WorkerState.ENDING})
    growing = WorkerState.LOADING in states or not pool.has_min_workers
    conditions = {
        "Failed": health is Health.FAILED,
        "Draining": pool.closed or (leaving and not serving and not growing),
        "Waiting for memory": pool.waits_for_memory,
        "Loading": health is Health.PENDING,
        "Unhealthy": pool.trouble,
        "Restarting": growing and pool.lost_a_worker,
        "Scaling up": growing and serving,
        "Waking": growing,
        "Scaling down": leaving,
        "Asleep": not serving,
    }
    return next((state for state, holds in conditions.items() if holds), "Healthy")
