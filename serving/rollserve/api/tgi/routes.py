"""Text Generation Inference's routes."""

from functools import partial
from importlib import metadata

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rollserve_engine.schemas import tgi
from rollserve_engine.schemas.parameters import MAX_STOPS

from ...http.replies import TGI_PATHS, server_json
from ...models.registry import Registry
from ..djl.routes import read_submission
from ..submission import names_of, new_seed, require_generation, submit


class TgiApi:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._settings = registry.context.config.settings

    def routes(self) -> list[Route]:
        return [*(Route(path, self.generate, methods=["POST"]) for path in TGI_PATHS), Route("/info", self.info)]

    async def generate(self, request: Request) -> Response:
        submission = await read_submission(request, self._settings)
        model = self._registry.choose(request.query_params.get("model_name") or submission.properties.get("model_name"))
        await require_generation(model)
        parse = partial(tgi.parse, fallback_seed=new_seed(), stream=TGI_PATHS[request.scope["path"]])
        return await submit(model, submission, parse)

    async def info(self, request: Request) -> Response:
        model = self._registry.choose(request.query_params.get("model_name"))
        spec = await model.spec()
        settings = model.settings
        length = next(
            (worker.ready.max_length for worker in model.pool.workers if worker.ready), settings.max_model_len
        )
        return server_json(
            {
                "model_id": names_of(model)[-1],
                "model_pipeline_tag": spec.plan.task,
                "max_concurrent_requests": settings.job_queue_size,
                "max_batch_size": settings.max_rolling_batch_size,
                "max_best_of": 1,
                "max_stop_sequences": MAX_STOPS,
                "max_input_tokens": length - 1 if length else None,
                "max_total_tokens": length or None,
                "max_client_batch_size": 1,
                "validation_workers": 1,
                "router": "rollserve",
                "version": metadata.version("rollserve"),
            }
        )
