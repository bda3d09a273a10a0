"""The console's files and feeds, without a browser."""

import re
import zipfile

import httpx
import pytest
from hatchling.builders.wheel import WheelBuilder

from rollserve.config.settings.value_types import ADDRESS
from rollserve.console.routes import console_url
from tests.support.server import REPOSITORY, Server, handler_model

STATIC = REPOSITORY / "serving/rollserve/console/static"
FILES = {file: file.relative_to(STATIC).as_posix() for file in sorted(STATIC.rglob("*.*"))}
USER, ADMIN = ({"authorization": f"Bearer {key}"} for key in ("user-secret", "admin-secret"))
HANDLER = "def handle(inputs):\n    inputs.get_properties().get('password')\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its model has no worker, which makes it quick to start."""
    home = tmp_path_factory.mktemp("console")
    properties = {
        "minWorkers": 0,
        "option.env": "TOKEN=env-secret",
        "option.password": "own-secret",
        "option.revision": "hub-secret",
        "option.served_model_name": "https://me:url-secret@host/admin-secret",
        "option.dtpye": "typo-secret",
        "max_batch_delay": 5,
    }
    handler_model(home / "models/m", HANDLER, properties)
    settings = {"api_key": "user-secret", "management_api_key": "admin-secret", "error_rate_any": 0}
    with Server(home, settings=settings, variables={"HF_TOKEN": "hub-secret"}) as server:
        yield server.ready()


def test_every_file_is_served_without_a_key_and_under_the_policy(server):
    types = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
    assert f"The console is at {server.url}/console\n" in server.log
    for file, name in FILES.items():
        reply = server.client.get("/console/" + name.removesuffix("index.html"), follow_redirects=True)
        assert (reply.content, reply.headers["content-type"].partition(";")[0]) == (
            file.read_bytes(),
            types[file.suffix],
        )
        policy = reply.headers["content-security-policy"]
        assert set(re.findall(r" ([^ ;]+)(?:;|$)", policy)) == {"'none'", "'self'", "'script'"}
        assert {"default-src 'none'", "frame-ancestors 'none'"} <= set(policy.split("; "))
    for name in ("missing.js", "..%2Fserver.py", "..%2Froutes.py", "lib", "index.html"):
        assert server.client.get(f"/console/{name}").status_code == 404


def test_the_page_needs_each_of_its_files_and_no_other():
    named = {STATIC / name for name in re.findall(r'"console/([\w/.]+)"', (STATIC / "index.html").read_text("utf-8"))}
    for file in FILES:
        named |= {(file.parent / name).resolve() for name in re.findall(r'from "(\.[\w/.]+)"', file.read_text("utf-8"))}
    assert named == FILES.keys() - {STATIC / "index.html"}


def test_a_wheel_has_the_files(tmp_path):
    (wheel,) = WheelBuilder(str(REPOSITORY)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        assert all(
            archive.read(f"rollserve/console/static/{name}") == file.read_bytes() for file, name in FILES.items()
        )


@pytest.mark.parametrize(
    ("headers", "statuses"),
    [
        ({}, [401, 401]),
        (USER, [200, 401]),
        (ADMIN, [200, 200]),
        (ADMIN | {"origin": "http://other.test"}, [200, 403]),
        (ADMIN | {"sec-fetch-site": "cross-site"}, [200, 403]),
    ],
)
def test_each_feed_has_the_guards_of_its_api(server, headers, statuses):
    for paths in (("/console/names", "/console/overview"), ("/v1/models", "/models")):
        assert [server.client.get(path, headers=headers).status_code for path in paths] == statuses


def test_settings_and_findings_come_without_secrets(server):
    reply = server.client.get("/console/overview", headers=ADMIN)
    assert "-secret" not in reply.text
    (model,) = reply.json()["models"]
    file = "models/m/serving.properties"
    assert {"key": "minWorkers", "value": "0", "origin": f"{file}:1"} in model["settings"]
    assert {"key": "option.password", "value": "***", "origin": f"{file}:3"} in model["settings"]
    findings = {finding["origin"]: finding for finding in model["findings"]}
    assert "option.dtype" in findings[f"{file}:6"]["fix"]
    assert "has no effect while batch_size is 1" in findings[f"{file}:7"]["problem"]


def test_only_a_browser_is_taken_from_the_root_to_the_console(server):
    reply = server.client.get("/", headers={"accept": "text/html,*/*;q=0.8"})
    assert (reply.status_code, reply.headers["location"]) == (307, "./console")
    assert "location" not in server.client.get("/", headers=USER).headers


def test_the_list_of_models_has_no_secret_in_a_source(start, server):
    host = server.url.removeprefix("http://")  # It has no such file, so the load fails at once.
    properties = {"minWorkers": 0, "option.model_id": f"http://me:url-secret@{host}/m.zip?sign=query-secret"}
    server = start("--watch", model=properties).ready()
    reply = server.client.get("/v1/models")
    assert reply.json()["data"][0]["source"] == f"http://***@{host}/m.zip?***"
    assert "-secret" not in reply.text + server.client.get("/console/overview").text


def test_polling_leaves_no_trace_but_a_refusal_does(server):
    def counted():
        lines = server.client.get("/metrics", headers=USER).text.splitlines()
        return [line for line in lines if line.startswith("rollserve_") and 'api="health"' not in line]

    before = counted()
    for path in ("", "/main.js", "/apis", "/names", "/overview"):
        assert server.client.get(f"/console{path}", headers=ADMIN | {"x-request-id": "quiet"}).status_code == 200
    assert counted() == before
    server.client.get("/console/overview", headers={"x-request-id": "refused"})
    server.wait_for_log("GET /console/overview 401 .* id=refused")
    assert "id=quiet" not in server.log
    assert server.client.get("/ping").status_code == 200


def test_each_address_has_only_the_feed_of_its_own_api(start):
    server = start(settings={"management_address": "http://localhost:0"}).ready()
    assert f"The console's playground is at {server.url}/console\n" in server.log
    with httpx.Client(base_url=server.wait_for_log(r"The console is at (\S+)/console")[1], trust_env=False) as other:
        for client, api, statuses in ((server.client, "inference", [200, 404]), (other, "management", [404, 200])):
            assert client.get("/console/apis").json() == {api: {"key": None}}
            assert [client.get(f"/console/{feed}").status_code for feed in ("names", "overview")] == statuses


@pytest.mark.parametrize(
    ("address", "url"),
    [
        ("http://0.0.0.0:81", "http://127.0.0.1:81/console"),
        ("https://[::]:81", "https://[::1]:81/console"),
        ("unix:/a", None),
    ],
)
def test_the_logged_url_is_one_that_a_browser_can_open(address, url):
    assert console_url(ADDRESS.parse(address)) == url
