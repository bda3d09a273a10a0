"""Scoring a text as evaluation harnesses do, and the frame of OpenAI's replies, through a server."""

import openai
import pytest

from tests.support.scripted import CHAT_TEMPLATE, prompt
from tests.support.server import Server, scripted_model

CONTEXT = 1500


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    scripted_model(home / "models/m", {"option.max_model_len": CONTEXT, "option.chat_template": CHAT_TEMPLATE})
    with Server(home) as server:
        yield openai.OpenAI(base_url=str(server.ready().client.base_url.join("/v1")), api_key="-", max_retries=0)


def test_no_new_token_gives_the_scores_of_a_prompt_that_fills_the_context(client):
    texts = ["a>".ljust(CONTEXT, "b"), "é>"]
    asked = {"model": "m", "echo": True, "logprobs": 5}
    reply = client.completions.create(**asked, prompt=texts, max_tokens=0)
    assert [(choice.text, choice.finish_reason) for choice in reply.choices] == [(text, "length") for text in texts]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (CONTEXT + 3, 0)
    assert reply.choices[0].logprobs.text_offset == list(range(CONTEXT))
    (longer,) = client.completions.create(**asked, prompt=texts[1], max_tokens=1).choices
    assert reply.choices[1].logprobs.token_logprobs == longer.logprobs.token_logprobs[:-1]
    (chunk,) = client.completions.create(**asked, prompt=texts[0], max_tokens=0, stream=True)
    assert chunk.choices[0] == reply.choices[0]
    for text, max_tokens in [(texts[0], 1), (texts[0] + "b", 0)]:
        with pytest.raises(openai.BadRequestError, match=f"context holds {CONTEXT}"):
            client.completions.create(**asked, prompt=text, max_tokens=max_tokens)
    assert client.completions.create(model="m", prompt="a>", max_tokens=0).choices[0].text == ""


def test_a_chat_stream_opens_with_the_role_once_there_is_a_token(client):
    def chat(text, **fields):
        return client.chat.completions.create(model="m", messages=[{"role": "user", "content": text}], **fields)

    chunks = list(chat(prompt(say="ab"), stream=True))
    deltas = [(chunk.choices[0].delta.role, chunk.choices[0].delta.content) for chunk in chunks]
    assert deltas == [("assistant", ""), (None, "a"), (None, "b"), (None, "")]
    replies = [*chunks, chat(prompt(say="a")), client.completions.create(model="m", prompt="a>")]
    (fingerprint,) = {reply.system_fingerprint for reply in replies}
    assert fingerprint.startswith("fp_")
    with pytest.raises(openai.InternalServerError, match="says fail"):
        chat(prompt(error=0), stream=True)
