"""Requests at and past the context's length, on each API."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from rollserve.api import inference
from rollserve.api.openai.parsing import parse_chat
from rollserve.http.bounded_json import INLINE_BYTES
from rollserve_engine.schemas.chat.parser_settings import ParserSettings
from rollserve_engine.schemas.openai.renderers import ResponseMetadata
from rollserve_engine.schemas.request import TooManyCharacters
from tests.support.scripted import prompt
from tests.support.server import Server, body, scripted_model

CHAT = "/v1/chat/completions"
EITHER_FORM = "{% set c = messages[-1].content %}{{ 'say=string>' if c is string else c[0].text }}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    settings = {"option.max_model_len": 200, "option.chat_template": EITHER_FORM}
    scripted_model(home / "models/m", settings | {"option.chat_template_content_format": "openai"})
    with Server(home) as server:
        yield server.ready()


def chat(text, count=1, **fields):
    return {"messages": [{"role": "user", "content": text}] * count, **fields}


def test_the_content_format_reaches_the_worker(server):
    assert server.post(chat("say=parts>"), CHAT).json()["choices"][0]["message"]["content"] == "parts"


def test_clients_can_tell_that_a_prompt_is_past_the_context(server):
    for path, document in (
        (CHAT, chat("x" * 200)),
        (CHAT, chat("x" * 100_000, stream=True)),
        (CHAT, chat("x", max_tokens=200)),
        (CHAT, chat("x" * 700, 10_000)),
        ("/v1/completions", {"prompt": [1] * 200}),
    ):
        reply = server.post(document, path)
        assert (reply.status_code, reply.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert server.post({"prompt": [999]}, "/v1/completions").json()["error"]["code"] is None
    assert "`truncate_prompt_tokens`" in server.post(chat("x" * 200)).text
    assert "`truncate`" in server.post(body("x" * 200), "/generate").text


def test_tgi_keeps_the_stop_string_and_fills_the_context(server):
    assert server.generate(prompt(say="5 6 7 8"), path="/generate", stop=["7"]) == "5 6 7"
    assert server.generate(prompt(say="5 6 7 8"), stop=["7"]) == "5 6 "
    assert len(server.post({"inputs": "a>"}, "/generate").json()["generated_text"]) == 198


def test_a_huge_chat_is_refused_before_all_of_it_is_read():
    document = chat("x" * 6000, 2000)
    document["messages"][-1] = "not a message"
    with pytest.raises(TooManyCharacters, match="`messages`"):
        parse_chat(document, ResponseMetadata("id", 0, "m"), 0, ParserSettings())


@pytest.mark.parametrize("size", [INLINE_BYTES, INLINE_BYTES + 1])
def test_a_large_body_is_parsed_off_the_event_loop(size):
    def parse(document):
        return SimpleNamespace(
            thread=threading.current_thread(), request=SimpleNamespace(prompts=["x"], images=[], ignored=[])
        )

    model, plan = SimpleNamespace(adapters=None), SimpleNamespace(has_own_handler=True)
    request = SimpleNamespace(adapter_as_model=None)
    parsed = asyncio.run(inference._parse_with_adapters(model, request, plan, parse, {}, size))
    assert (parsed.thread is threading.current_thread()) == (size <= INLINE_BYTES)
