"""Reads the bodies of `/tokenize` and `/detokenize` for a model that runs a rolling batch."""

from dataclasses import replace

from rollserve_engine.protocol.generate import Tokenized
from rollserve_engine.protocol.sampling_params import SamplingParams
from rollserve_engine.schemas.fields import Fields
from rollserve_engine.schemas.rendering import Renderer, TokenizedRenderer
from rollserve_engine.schemas.request import GenerationRequest
from rollserve_engine.schemas.tokenizing import TokenizeRequest, read_ids

from ...models.model import Model
from ..openai.parsing import parse_openai

OWN_FIELD = "return_token_strs"


def parse_tokenize(model: Model, document: object) -> Renderer:
    body = Fields("the body", document)
    if isinstance(document, dict) and document.get("messages") is not None:
        asked = TokenizeRequest(with_pieces=bool(body.flag(OWN_FIELD)))
        chat = {name: value for name, value in document.items() if name != OWN_FIELD}
        request = parse_openai(model, chat, is_chat=True).request
    else:
        asked = TokenizeRequest.read(body)
        request = GenerationRequest([asked.text], SamplingParams(1, add_special_tokens=asked.add_special_tokens))

    def describe(event: Tokenized) -> object:
        length = next((worker.ready.max_length for worker in model.pool.workers if worker.ready), None)
        return asked.reply(event.prompt_ids[0], event.pieces, event.offsets, length)

    return TokenizedRenderer(replace(request, with_pieces=asked.with_pieces or asked.as_tgi), describe)


def parse_detokenize(document: object) -> Renderer:
    request = GenerationRequest([read_ids(Fields("the body", document))], SamplingParams(1))
    return TokenizedRenderer(request, lambda event: {"prompt": event.prompt_texts[0]})
