"""Transcriptions and translations. The worker reads the form, so `/invocations` takes the same one."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rollserve_engine.metadata.tasks import SPEECH

from ...errors import InvalidInput
from ...http.body import MULTIPART, Body
from ...http.context import context_of
from ...models.profile import Kind
from ..dialect import Dialect
from ..inference import InferenceRequest, invoke_task, properties_of
from ..openai.routes import OpenAiApi
from ..selection import choose_model

TRANSCRIPTIONS, TRANSLATIONS = "/v1/audio/transcriptions", "/v1/audio/translations"


class AudioApi(Dialect):
    paths = ("/v1/audio/*",)
    render_error = staticmethod(OpenAiApi.render_error)

    def routes(self) -> list[Route]:
        return [Route(path, self.transcribe, methods=["POST"]) for path in (TRANSCRIPTIONS, TRANSLATIONS)]

    async def transcribe(self, request: Request) -> Response:
        body = await Body.read(request, self.settings.max_request_size)
        if body.media_type != MULTIPART or "file" not in dict(body.form):
            raise InvalidInput("the body must be a multipart form with a `file`, as from `curl -F file=@a.wav`", "file")
        model, _ = choose_model(self.registry, body.form_value("model") or None, Kind.SPEECH)
        plan = (await model.spec()).plan
        if not plan.has_own_handler and plan.task != SPEECH:
            raise InvalidInput(f"model {model.title} serves {plan.task}, not {SPEECH}", "model")
        if request.scope["path"] == TRANSLATIONS:
            body.form.append(("task", b"translate"))
        properties = properties_of(request, self.settings)
        return await invoke_task(model, InferenceRequest(body, context_of(request.scope), properties))
