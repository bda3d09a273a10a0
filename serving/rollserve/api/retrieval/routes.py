"""The routes of a cross-encoder, whose bodies `/invocations` takes too, and those of any model's tokenizer."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rollserve_engine.schemas.retrieval import asks_for_ranking, asks_for_scores
from rollserve_engine.schemas.tokenizing import ROUTE_PROPERTY

from ...errors import InvalidInput, ServingError
from ...http.responses import compact_json_response
from ...models.profile import Kind
from ...planning.mode import Mode
from ..dialect import Dialect, usual_status
from ..inference import invoke_task, submit
from .tokenizing import parse_detokenize, parse_tokenize

RANKING_FIELDS = "a `query`, and `documents` or `texts`"
SCORE_FIELDS = "`text_1` and `text_2`, or `queries` and `documents`"


class RetrievalApi(Dialect):
    """Its errors are Cohere's. `/v1/score` has OpenAI's, and the routes with no version have TGI's, as TEI does."""

    paths = ("/v1/rerank", "/v2/*")

    def routes(self) -> list[Route]:
        rank = partial(self.answer, asks_for_ranking, RANKING_FIELDS)
        score = partial(self.answer, asks_for_scores, SCORE_FIELDS)
        endpoints = {"/rerank": rank, "/v1/rerank": rank, "/v2/rerank": rank, "/v1/score": score}
        endpoints |= {path: partial(self.use_tokenizer, path) for path in ("/tokenize", "/detokenize")}
        return [Route(path, endpoint, methods=["POST"]) for path, endpoint in endpoints.items()]

    @staticmethod
    def render_error(error: ServingError, status: int, message: str) -> Response:
        status = usual_status(error, status)
        return compact_json_response({"message": message}, status)

    async def answer(self, has_form: Callable[[object], bool], fields: str, request: Request) -> Response:
        model, inference = await self.read_json(request, Kind.RERANK)
        plan = (await model.spec()).plan
        if not plan.has_own_handler:
            if plan.task != "text-classification":
                raise InvalidInput(f"model {model.title} serves {plan.task}; this route needs a cross-encoder", "model")
            if not has_form(await inference.body.document()):
                raise InvalidInput(f"the body must have {fields}")
        return await invoke_task(model, inference)

    async def use_tokenizer(self, path: str, request: Request) -> Response:
        model, inference = await self.read_json(request)
        plan = (await model.spec()).plan
        if plan.mode is Mode.ROLLING:
            parse = parse_detokenize if path == "/detokenize" else partial(parse_tokenize, model)
            return await submit(model, replace(inference, only_tokenizes=True), parse)
        if plan.has_own_handler:
            raise InvalidInput(f"model {model.title} has a handler of its own, whose tokenizer is not known", "model")
        inference.properties[ROUTE_PROPERTY] = path
        return await invoke_task(model, inference)
