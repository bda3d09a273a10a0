"""TGI's request and responses, which are DJL's but for their defaults, their framing and their errors."""

from rollserve_engine.protocol.generate import GeneratedToken
from rollserve_engine.protocol.sampling_params import SamplingParams
from rollserve_engine.schemas.chat.request import REST_OF_CONTEXT
from rollserve_engine.schemas.fields import Fields
from rollserve_engine.schemas.rendering import Document, Renderer, long_json
from rollserve_engine.schemas.request import InvalidRequest

from ..djl.parsing import ignored_fields, read_generation_request
from ..djl.renderers import JsonRenderer, ResponseOptions, SseRenderer

ERROR_TYPES = {422: "validation", 429: "overloaded"}


def error_document(status: int, message: str) -> Document:
    return {"error": message, "error_type": ERROR_TYPES.get(status, "generation")}


class TgiRenderer(JsonRenderer):
    def end(self) -> str:
        return long_json(self._result(self.outputs[0], with_tokens=True))


class TgiStreamRenderer(SseRenderer):
    def _record(self, index: int, token: GeneratedToken) -> Document:
        return {"index": len(self.outputs[0].tokens), **super()._record(index, token)}

    def failure(self, code: int, message: str) -> str:
        return self.frame(error_document(code, message))


def _temperature(fields: Fields, parameters: SamplingParams) -> float:
    """TGI samples if anything reshapes the distribution, even if `do_sample` is false, as its client sends it."""
    temperature = fields.number("temperature", 1.0)
    filters = parameters.top_k or parameters.min_p or min(parameters.top_p, parameters.typical_p) < 1
    return temperature if fields.flag("do_sample") or temperature != 1 or filters else 0.0


def parse(document: object, fallback_seed: int, *, stream: bool | None) -> Renderer:
    """With `stream` unset the body decides, and an unstreamed result comes in a list, as at TGI's root."""
    body = Fields("the body", document)
    request, fields = read_generation_request(body, fallback_seed, REST_OF_CONTEXT)
    if len(request.prompts) > 1:
        raise InvalidRequest("`inputs` must be one string here; /invocations takes a list", "inputs")
    parameters = request.parameters
    parameters.temperature = _temperature(fields, parameters)
    parameters.include_stop = fields.flag("include_stop_str_in_output") is not False
    details = bool(fields.flag("details") or parameters.score_prompt or parameters.alternatives)
    options = ResponseOptions(details, bool(fields.flag("return_full_text")), tgi_compat=True)
    asked = body.flag("stream")
    request.ignored = ignored_fields(body, fields)
    if stream or (stream is None and asked):
        return TgiStreamRenderer(request, options)
    return (JsonRenderer if stream is None else TgiRenderer)(request, options)
