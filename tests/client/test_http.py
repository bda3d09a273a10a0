"""Plain requests and a streamed chat, against a small server on the loopback interface."""

import socket

import pytest

from rollserve.client.conversation import Conversation
from rollserve.client.endpoint import Endpoint
from rollserve.client.http import ClientError
from tests.support.foreign_server import DONE, event, foreign_server


def ask(url):
    return "".join(chunk.text for chunk in Conversation(Endpoint(url), "any", None, {}).ask("hello"))


def test_proxy_variables_are_ignored(monkeypatch):
    with socket.socket() as proxy, foreign_server(None) as url:
        proxy.bind(("127.0.0.1", 0))
        for name in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        assert Endpoint(url).only_model() == "theirs"


def test_a_refused_connection_is_named_in_the_systems_words():
    with socket.socket() as down:
        down.bind(("127.0.0.1", 0))
        with pytest.raises(ClientError, match=r"^no server answers at http://[\d.:]+: Connection refused$"):
            Endpoint(f"127.0.0.1:{down.getsockname()[1]}").only_model()


def test_a_unicode_line_separator_stays_in_the_text():
    body = 'data: {"choices": [{"text": "a\u2028b\x85c"}]}\n\n'.encode() + DONE.strip()
    with foreign_server(lambda request: (200, body)) as url:
        assert ask(url) == "a\u2028b\x85c"


def test_a_chunked_stream_that_stops_short_is_cut_off():
    line = event({"text": "half"})
    reply = (200, b"%x\r\n%s\r\n" % (len(line), line), {"Transfer-Encoding": "chunked"})
    with foreign_server(lambda request: reply) as url, pytest.raises(ClientError, match="cut off"):
        ask(url)
