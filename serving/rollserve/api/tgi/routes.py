"""Text Generation Inference's routes."""

from functools import partial
from importlib import metadata

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rollserve_engine.schemas.parameters import MAX_STOPS

from ...errors import InvalidInput, QueueFull, ServingError
from ...http.responses import compact_json_response, json_response
from ..dialect import Dialect
from ..djl.parsing import read_request
from ..inference import generate, new_seed
from ..selection import served_names
from .parsing import error_document, parse

STREAMS = {"/generate": False, "/generate_stream": True, "/": None}  # None: the body decides


class TgiApi(Dialect):
    paths = (*STREAMS, "/rerank", "/tokenize", "/detokenize")

    def routes(self) -> list[Route]:
        return [*(Route(path, self.generate, methods=["POST"]) for path in STREAMS), Route("/info", self.info)]

    @staticmethod
    def render_error(error: ServingError, status: int, message: str) -> Response:
        status = 422 if isinstance(error, InvalidInput) else 429 if isinstance(error, QueueFull) else status
        return compact_json_response(error_document(status, message), status)

    async def generate(self, request: Request) -> Response:
        inference = await read_request(request, self.settings)
        model = self.registry.choose(request.query_params.get("model_name") or inference.properties.get("model_name"))
        parser = partial(parse, fallback_seed=new_seed(), stream=STREAMS[request.scope["path"]])
        return await generate(model, inference, parser)

    async def info(self, request: Request) -> Response:
        model = self.registry.choose(request.query_params.get("model_name"))
        spec = await model.spec()
        settings, ready = model.settings, [worker.ready for worker in model.pool.workers if worker.ready]
        length = ready[0].max_length if ready else settings.max_model_len
        return json_response(
            {
                "model_id": served_names(model)[-1],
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
