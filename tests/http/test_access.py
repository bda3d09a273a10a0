"""Keys, addresses and TLS."""

import asyncio
import contextlib
import json
import socket
import ssl

import httpx
import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.serialization import pkcs12

from rollserve.app import dialect_of
from rollserve.config.settings.value_types import ADDRESS
from rollserve.errors import Unauthorized
from rollserve.http.context import RequestContext
from rollserve.http.guards import RequireKey
from rollserve.http.listener import overlaps
from rollserve.http.tls import self_signed
from tests.support.server import TIMEOUT, body, free_port

PEM = serialization.Encoding.PEM


def test_keys_open_their_routes_and_never_reach_the_log(start):
    settings = {"api_key": "user-secret", "access_log": "json"}
    server = start(model={}, settings=settings, variables={"SERVING_MANAGEMENT_API_KEY": "admin-secret"}).ready()

    def statuses(key):
        headers = {"authorization": f"Bearer {key}".encode()} if key else {}
        replies = [server.client.get(path, headers=headers) for path in ("/ping", "/metrics", "/v1/models", "/models")]
        return [reply.status_code for reply in [*replies, server.post(body("a>"), headers=headers)]]

    assert statuses(None) == statuses("wrøng") == [200, 401, 401, 401, 401]
    assert statuses("user-secret") == [200, 200, 200, 401, 200]
    assert statuses("admin-secret") == [200] * 5
    assert server.client.options("/invocations").status_code == 200
    server.client.get("/user-secret?key=admin-secret", headers={"x-request-id": "last"})
    entry = json.loads(server.wait_for_log(r'(?m)^\{.*"last".*$')[0])
    assert (entry["method"], entry["path"], entry["status"]) == ("GET", "/***", 404)
    assert "-secret" not in server.log


@pytest.mark.parametrize(
    ("path", "key_id", "accepted"),
    [
        ("/endpoints/m/invocations", "a/b,c", True),
        ("/endpoints/m/invocations", "a", False),
        ("/models", "a/b,c", False),
    ],
)
def test_an_aws_client_gives_the_key_as_its_access_key_id(path, key_id, accepted):
    request = AWSRequest("POST", f"http://127.0.0.1{path}")
    SigV4Auth(Credentials(key_id, "dummy"), "sagemaker", "us-east-1").add_auth(request)
    scope = {"path": path, "headers": [(b"authorization", request.headers["Authorization"].encode())]}
    scope["rollserve.context"] = RequestContext("id")
    guard = RequireKey(lambda *_: asyncio.sleep(0), ["a/b,c"], "api_key", dialect_of(path).read_key)
    with contextlib.nullcontext() if accepted else pytest.raises(Unauthorized):
        asyncio.run(guard(scope, None, None))


def test_each_address_serves_only_its_own_api(start, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "m"
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    server = start(settings={"management_address": f"unix:{path}"}).ready()
    with httpx.Client(transport=httpx.HTTPTransport(uds=str(path)), base_url="http://any") as management:
        assert [management.get(route).status_code for route in ("/models", "/ping", "/v1/models")] == [200, 200, 404]
        assert [server.client.get(route).status_code for route in ("/models", "/ping", "/v1/models")] == [404, 200, 200]
        assert start(settings={"management_address": f"unix:{path}"}).process.wait(TIMEOUT) == 1
        assert management.get("/models").status_code == 200


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("http://localhost:81", "http://127.0.0.1:81", True),
        ("https://127.0.0.1:81", "http://127.0.0.1:81", True),
        ("http://0.0.0.0:81", "http://127.0.0.1:81", True),
        ("http://[::]:81", "http://127.0.0.1:81", True),
        ("unix:a/../s", "unix:s", True),
        ("http://0.0.0.0:81", "http://[::1]:81", False),
        ("http://127.0.0.2:81", "http://127.0.0.1:81", False),
        ("http://localhost:0", "http://127.0.0.1:0", False),
        ("http://127.0.0.1:81", "unix:s", False),
    ],
)
def test_addresses_that_are_one_place(one, other, same):
    assert overlaps(ADDRESS.parse(one), ADDRESS.parse(other)) == same


def test_two_spellings_of_one_port_are_explained(start):
    port = free_port()
    server = start("--port", port, settings={"management_address": f"http://localhost:{port}"})
    assert server.process.wait(TIMEOUT) == 1
    assert "are the same place" in server.log


def test_certificates_without_an_https_address_are_warned_about(start):
    settings = {"keystore": "a.p12", "certificate_file": "a.pem", "private_key_file": "a.key"}
    log = start(settings=settings).ready().log
    assert all(f"{key} has no effect, and nothing is encrypted" in log for key in settings)


@pytest.mark.parametrize("source", ["pem", "keystore", "self-signed"])
def test_https(start, tmp_path, source):
    key, (certificate,) = self_signed()
    (tmp_path / "cert.pem").write_bytes(certificate.public_bytes(PEM))
    (tmp_path / "key.pem").write_bytes(
        key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    (tmp_path / "store.p12").write_bytes(
        pkcs12.serialize_key_and_certificates(
            b"a", key, certificate, None, serialization.BestAvailableEncryption(b"changeit")
        )
    )
    settings = {
        "pem": {"certificate_file": "cert.pem", "private_key_file": "key.pem"},
        "keystore": {"keystore": "store.p12"},
    }.get(source, {})
    trusted = ssl.create_default_context(cafile=tmp_path / "cert.pem") if settings else False
    server = start(settings={"inference_address": "https://127.0.0.1:0", **settings}).ready(verify=trusted)
    assert (server.url[:6], server.client.get("/ping").status_code) == ("https:", 200)


def test_an_unusable_keystore_is_named(start):
    server = start(settings={"inference_address": "https://127.0.0.1:0", "keystore": "config.properties"})
    assert server.process.wait(TIMEOUT) == 1
    assert "cannot use keystore=config.properties" in server.log


def test_allow_multi_status(start, gate):
    assert (
        start(model={"option.load_gate": gate}, settings={"allow_multi_status": "true"})
        .listening()
        .client.get("/ping")
        .status_code
        == 207
    )


def test_wait_model_loading_keeps_the_port_closed(start, gate):
    server = start(model={"option.load_gate": gate}, settings={"wait_model_loading": "true"})
    server.wait_for_log("waiting at the gate")
    assert "Listening" not in server.log
    gate.touch()
    assert server.listening().client.get("/ping").status_code == 200


def test_a_port_that_is_taken_while_the_models_load_is_explained(start, gate):
    port = free_port()
    server = start("--port", port, model={"option.load_gate": gate}, settings={"wait_model_loading": "true"})
    server.wait_for_log("started on cpu")
    with socket.create_server(("127.0.0.1", port)):
        gate.touch()
        assert server.process.wait(TIMEOUT) == 1
    assert f"cannot listen on http://127.0.0.1:{port}" in server.log
