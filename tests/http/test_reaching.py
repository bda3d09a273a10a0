"""The server as it is really reached: with compressed bodies, with URLs as people join them, and through a proxy."""

import gzip
import json
import shutil
import socket
import subprocess
import zlib

import httpx
import pytest

from tests.support.server import TIMEOUT, Server, Stream, body, handler_model, scripted_model, wait_until

ECHO = """
    from djl_python import Output

    def handle(inputs):
        if inputs.is_empty():
            return None
        if inputs.get_as_json() == "fail":
            return Output(code=500).add("no")
        return Output().add_as_json([inputs.get_as_json(), inputs.get_property("content-encoding")])
"""
HELLO = json.dumps(body("say=hello>", 8)).encode()
COMPLETION = {"model": "m", "prompt": "say=hello>"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("reaching")
    scripted_model(home / "models/m", {"option.max_rolling_batch_size": 2, "queue_timeout": 0.3})
    handler_model(home / "models/echo", ECHO)
    with Server(home, settings={"max_request_size": 10_000, "allowed_hosts": "proxy.test"}) as server:
        yield server.ready()


def send(server, data, encoding, path="/predictions/m"):
    return server.client.post(path, content=data, headers={"content-encoding": encoding})


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("Deflate", zlib.compress)])
def test_a_compressed_body_is_read_within_the_limit(server, encoding, compress):
    assert send(server, compress(HELLO), encoding).json() == {"generated_text": "hello"}
    completion = send(server, compress(json.dumps(COMPLETION).encode()), encoding, "/v1/completions")
    assert completion.json()["choices"][0]["text"] == "hello"
    assert send(server, compress(b"[1]"), encoding, "/predictions/echo").json() == [[1], None]
    bomb = send(server, compress(b" " * 5_000_000), encoding)
    assert (bomb.status_code, "max_request_size" in bomb.text) == (413, True)
    for broken in (HELLO, compress(HELLO)[:-9]):
        assert f"not valid {encoding.lower()}" in send(server, broken, encoding).json()["error"]


def test_another_encoding_is_refused_by_name(server):
    reply = send(server, HELLO, "br")
    assert (reply.status_code, "'br' is not supported" in reply.text) == (415, True)
    assert send(server, HELLO, "UTF-8").status_code == 200


@pytest.mark.parametrize("path", ["//v1/completions", "/v1//completions", "/v1/completions/"])
def test_a_slash_too_many_is_served_without_a_redirect(server, path):
    assert server.post(COMPLETION, server.url + path).json()["choices"][0]["text"] == "hello"


@pytest.mark.parametrize(
    "path", ["/completions", "/v1/v1/completions", "/v1/completions/v1/completions", "/a/v1/completions"]
)
def test_a_wrong_base_url_is_told_the_right_path(server, path):
    reply = server.post(COMPLETION, path)
    assert (reply.status_code, "did you mean /v1/completions?" in reply.text) == (404, True)


@pytest.mark.parametrize(
    ("path", "target"), [("/models/?limit=1", "./../models?limit=1"), ("/console/", "./../console")]
)
def test_other_paths_are_redirected_relatively(server, path, target):
    assert server.client.get(path).headers["location"] == target
    assert server.client.get(path, follow_redirects=True).status_code == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://proxy.test"}, 200),
        ({"origin": "http://proxy.test:8000", "host": "proxy.test"}, 200),
        ({"origin": "http://localhost", "sec-fetch-site": "same-origin"}, 200),
        ({"origin": "http://proxy.test:8000", "host": "proxy.test:9000"}, 403),
        ({"origin": "https://proxy.test", "sec-fetch-site": "cross-site"}, 403),
        ({"origin": "https://rebound.test", "sec-fetch-site": "same-origin"}, 403),
    ],
)
def test_the_console_may_manage_through_a_proxy_that_rewrites_the_host(server, headers, status):
    assert server.client.put("/models/m", headers=headers).status_code == status


def test_a_request_of_many_prompts_does_not_time_out_behind_itself(server):
    reply = server.post({"inputs": ["delay=0.05 say=abcdefgh>"] * 6}, "/predictions/m")
    assert reply.json() == [{"generated_text": "abcdefgh"}] * 6


def test_the_metrics_count_what_happened(server):
    def counts():
        requests = [server.metric("requests_total", api=api, status="400") for api in ("management", "inference")]
        return [count or 0 for count in (*requests, server.metric("request_seconds_count", model="echo"))]

    before = counts()
    assert server.client.get("/adapters").status_code == 400
    assert [server.post(text, "/predictions/echo").status_code for text in ("fail", "fine")] == [500, 200]
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [1, 0, 1]


@pytest.mark.slow
def test_through_nginx_with_its_defaults_and_a_prefix(server, tmp_path, gate):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    folders = "".join(
        f"{kind}_temp_path {tmp_path}/{kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (tmp_path / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {tmp_path}/pid; events {{}} http {{ access_log off; {folders}"
        f"server {{ listen 127.0.0.1:{port}; location /llm/ {{ proxy_pass {server.url}/; }} }} }}"
    )
    command = [shutil.which("nginx") or "/usr/sbin/nginx", "-e", "stderr", "-c", tmp_path / "nginx.conf"]
    with (
        subprocess.Popen(command) as nginx,
        httpx.Client(base_url=f"http://127.0.0.1:{port}/llm", timeout=TIMEOUT) as client,
    ):
        try:
            wait_until((tmp_path / "pid").exists)
            stream = Stream(client, "/predictions/m/", body(f"hold=2:{gate} say=abcd>", 8, stream=True))
            assert len(stream.read(2).records) == 2  # while the model is still held
            gate.touch()
            assert stream.read().records[-1]["generated_text"] == "abcd"
            page = client.get("/console/", follow_redirects=True)
            assert (page.status_code, page.url.path) == (200, "/llm/console")
            assert client.put("/models/m", headers={"origin": f"http://proxy.test:{port}"}).status_code == 200
        finally:
            nginx.terminate()
