"""Models as the management API shows them: DJL's shapes, with a few fields added."""

from typing import Any

from ...models.model import Health, Model, Origin
from ...planning.mode import Mode
from ...planning.placement import WorkerGroup
from ...replicas.worker import Worker, WorkerState

Document = dict[str, Any]


def summarize(model: Model) -> Document:
    status = model.health if model.health in (Health.PENDING, Health.FAILED) else "READY"
    return {"modelName": model.name, "version": model.version, "modelUrl": model.source.url, "status": status}


def _worker(worker: Worker) -> Document:
    return {
        "id": worker.id,
        "startTime": worker.started.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        "status": worker.state,
        "pid": worker.processes[0].pid,
        "node": worker.processes[0].node,
        "ranks": [{"pid": rank.pid, "node": rank.node} for rank in worker.processes] if worker.processes[1:] else None,
        "threads": None if worker.device.gpus else worker.threads,
        "jobs": len(worker.jobs),
        "loading": vars(worker.monitor.progress) if worker.state is WorkerState.LOADING else None,
        "backend": worker.ready and worker.ready.description,
        "cacheTokens": worker.ready and worker.ready.cache_tokens,
        "cacheTokensUsed": worker.ready and worker.status.cache_tokens_used,
    }


def _group(group: WorkerGroup, workers: list[Worker]) -> Document:
    device = group.device
    return {
        "device": {"deviceType": device.kind, "deviceId": device.gpus[0] if device.gpus else -1},
        "minWorkers": group.min_workers,
        "maxWorkers": group.max_workers,
        "workers": [_worker(worker) for worker in workers if worker.device == device],
    }


def describe(model: Model) -> Document:
    settings, pool = model.settings, model.pool
    plain = model.mode is Mode.PLAIN
    details = {
        "modelName": model.name,
        "modelUrl": model.source.url,
        "mode": model.mode,
        "batchSize": settings.batch_size if plain else settings.max_rolling_batch_size,
        "maxBatchDelayMillis": settings.max_batch_delay if plain else 0,
        "maxIdleSeconds": round(settings.max_idle_time),
        "queueSize": settings.job_queue_size,
        "requestInQueue": model.waiting,
        "status": model.health,
        "loadedAtStartup": model.origin is Origin.STARTUP,
        "loading": model.progress and vars(model.progress),
        "error": str(pool.failure) if pool.failure else pool.trouble,
        "workerGroups": [_group(group, pool.workers) for group in pool.groups],
    }
    return {"workflowName": model.name, "version": model.version, "models": [details]}
