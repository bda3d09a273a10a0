"""A new API is one `Dialect` in `app.DIALECTS`, and gets all that lies behind the others."""

import sys

import pytest

from tests.support.scripted import CHAT_TEMPLATE
from tests.support.server import Server, records, scripted_model

KEY, BEARER = {"x-api-key": "secret"}, {"authorization": "Bearer secret"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    scripted_model(home / "models/m", {"option.chat_template": CHAT_TEMPLATE})
    command = (sys.executable, "-m", "tests.api.toy_dialect")
    with Server(home, settings={"api_key": "secret", "max_request_size": 1000}, command=command) as server:
        yield server.ready()


def test_it_streams_the_same_chat_and_is_logged(server):
    reply = server.post({"say": "a>", "odd": 1}, "/v1/toy", headers=KEY)
    chat = {"messages": [{"role": "user", "content": "a>"}], "temperature": 0, "max_tokens": 6}
    expected = server.post(chat, "/v1/chat/completions", headers=BEARER).json()["choices"][0]["message"]["content"]
    assert "".join(line["said"] for line in records(reply)) == expected
    assert (len(records(reply)), reply.headers["x-ignored-fields"]) == (6, "odd")
    server.wait_for_log("POST /v1/toy 200 .* model='m' tokens=6")


@pytest.mark.parametrize(
    ("fields", "headers", "status", "cause"),
    [
        ({}, {}, 401, "api_key"),
        ({"say": 5}, KEY, 424, "`say` must be"),
        ({"say": "x" * 1000}, KEY, 413, "max_request_size"),
        ({"model": "other"}, KEY, 404, "other"),
        ({"adapter": "a"}, KEY, 424, "enable_lora"),
    ],
)
def test_the_shared_checks_fail_in_its_shape(server, fields, headers, status, cause):
    reply = server.post({"say": "a>", **fields}, "/v1/toy", headers=headers)
    assert reply.status_code == status
    assert cause in reply.json()["oops"]


@pytest.mark.parametrize(
    ("path", "status", "keys"),
    [
        ("/v1/toy/none", 404, {"oops"}),
        ("/v1/none", 404, {"error"}),
        ("/endpoints/none", 400, {"Message"}),
        ("/", 405, {"error", "error_type"}),
        ("/none", 404, {"code", "type", "message"}),
    ],
)
def test_an_unknown_route_fails_in_the_shape_of_the_dialect_that_claims_its_path(server, path, status, keys):
    reply = server.client.get(path)
    assert (reply.status_code, reply.json().keys()) == (status, keys)
