"""A whole chat API, and a server that has it: `python -m tests.api.toy_dialect serve`."""

from functools import partial

from starlette.routing import Route

from rollserve import app, cli
from rollserve.api.dialect import Dialect
from rollserve.api.inference import generate
from rollserve.http.responses import compact_json_response
from rollserve_engine.protocol.sampling_params import SamplingParams
from rollserve_engine.schemas.chat.output_parser import OutputParser
from rollserve_engine.schemas.chat.request import ChatRequest, to_generation_request
from rollserve_engine.schemas.fields import Fields
from rollserve_engine.schemas.rendering import Renderer, json_line


class ToyRenderer(Renderer):
    streams, parser = True, None

    def token(self, index, token):
        self.parser = self.parser or OutputParser(self.request, self.outputs[index])
        return json_line({"said": self.parser.push(token.text, last=bool(token.finish_reason)).content})

    def failure(self, code, message):
        return json_line({"oops": message})


def parse(model, document):
    body = Fields("the body", document)
    chat = ChatRequest([{"role": "user", "content": body.text("say")}], SamplingParams(6), ignored=body.unread())
    return ToyRenderer(to_generation_request(chat, model.parsers))


class ToyApi(Dialect):
    paths = ("/v1/toy*",)

    def routes(self):
        return [Route("/v1/toy", self.chat, methods=["POST"])]

    @staticmethod
    def read_key(headers):
        return headers.get("x-api-key", "")

    @staticmethod
    def render_error(error, status, message):
        return compact_json_response({"oops": message}, status)

    async def chat(self, request):
        model, inference = await self.read_json(request)
        return await generate(model, inference, partial(parse, model))


if __name__ == "__main__":
    app.DIALECTS.append(ToyApi)
    cli.main()
