"""Models whose directory itself must be fetched, through a real server."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.origins import Held, Site, properties, redirect, tar_of, write_files, zip_of
from tests.support.scripted import expected_text
from tests.support.server import TIMEOUT, Server, wait_until, write_properties

IDLE = zip_of(properties(minWorkers=0))


def test_the_port_opens_while_the_model_downloads(start, site, bucket, tmp_path):
    held = Held(tar_of(properties(option_salt="s", job_queue_size=7) | {"filler": os.urandom(50_000)}))
    url = site.put("/my-llm.tar.gz", held).replace("://", "://me:secret@") + "?sig=secret"
    variables = {"HF_MODEL_ID": bucket.put("from/s3/", properties(minWorkers=0)), "HF_REVISION": "v7"}
    server = start("-m", url, settings={"download_dir": "fetched"}, variables=variables).listening()

    progress = {"phase": "downloading my-llm.tar.gz", "done": held.half, "total": len(held.data), "unit": "bytes"}
    wait_until(lambda: server.describe("my_llm").get("loading") == progress)
    ping = server.client.get("/ping")
    assert (ping.status_code, ping.json()["my_llm"]["status"]) == (503, "PENDING")
    with ThreadPoolExecutor(1) as pool:
        early = pool.submit(server.generate, "a>", path="/predictions/my_llm")
        try:
            wait_until(lambda: server.describe("my_llm")["requestInQueue"] == 1)
            assert (server.metric("queue_depth"), server.metric("open_requests")) == (1, 1)
        finally:
            held.go.set()
        assert early.result() == expected_text("a>", 8, "s")

    described = server.ready().describe("my_llm")
    assert (described["queueSize"], described["mode"], server.describe("s3")["status"]) == (7, "rolling", "Healthy")
    assert "s3:   option.revision=v7  ($HF_REVISION)" in server.log
    assert "secret" not in server.log + server.client.get("/models").text + str(described)
    assert len(list(tmp_path.glob("fetched/*/v-*"))) == 2


def test_a_handler_from_a_url_is_given_its_weights_as_a_directory(start, site, bucket, tmp_path):
    code = """
import os
from djl_python import Output

def handle(inputs):
    global place
    if inputs.is_empty():
        place = inputs.get_properties()["model_id"]
        return None
    return Output().add_as_json(os.listdir(place) if os.path.isdir(place) else [place])
"""
    settings = {"option.entryPoint": site.put("/code.py", code) + "?sig=secret"}
    write_files(tmp_path / "models/packed", {"w.zip": zip_of({"a": ""})})
    for name, model_id in {"packed": "w.zip", "s3": bucket.put("w/", {"b": ""}), "hub": "org/m"}.items():
        write_properties(tmp_path / "models" / name / "serving.properties", settings | {"option.s3url": model_id})
    server = start().ready()
    replies = [server.post({"a": 1}, f"/predictions/{name}").json() for name in ("packed", "s3", "hub")]
    assert replies == [["a"], ["b"], ["org/m"]]
    assert "secret" not in server.log


def test_a_stalled_download_ends_the_start_and_names_its_phase(start, site):
    server = start("-m", site.put("/m.zip", Held(IDLE)), variables={"MODEL_LOADING_TIMEOUT": "2"})
    assert server.process.wait(TIMEOUT) == 1
    assert "no progress for 2 s (option.model_loading_timeout) while downloading m.zip" in server.log


@pytest.fixture(scope="module")
def files():
    with Site() as site:
        site.pages |= {
            "/ok/m.zip": IDLE,
            "/ok/moved.zip": redirect("m.zip"),
            "/ok/leaves.zip": redirect("/ok-not/m.zip"),
            "/ok/bad.zip": zip_of(properties(maxWorkers="lots")),
            "/ok/big.zip": zip_of({"big": bytes(2_000_000)}),
            "/ok-not/m.zip": IDLE,
        }
        yield site


@pytest.fixture(scope="module")
def server(tmp_path_factory, files):
    home = tmp_path_factory.mktemp("home")
    write_files(home, {"models/a.mar": IDLE, "models/b/only.zip": IDLE, "models/README.md": "", "other/c.zip": IDLE})
    settings = {"allowed_model_urls": f"{files.url}/ok", "download_dir": "fetched", "max_unpacked_size_mb": 1}
    with Server(home, settings=settings) as server:
        yield server.ready()


def test_archives_in_the_store_are_models(server):
    assert server.client.get("/ping").json() == {"a": {"status": "Healthy"}, "b": {"status": "Healthy"}}


@pytest.mark.parametrize(
    ("url", "status", "message"),
    [
        ("{}/ok/m.zip?sig=secret", 200, '"x" registered'),
        ("{}/ok/moved.zip", 200, '"x" registered'),
        ("models/a.mar", 200, '"x" registered'),
        ("other/c.zip", 403, "allowed_model_urls"),
        ("{}/ok-not/m.zip", 403, "allowed_model_urls"),
        ("{}/ok/../ok-not/m.zip", 403, "allowed_model_urls"),
        ("{}/ok/leaves.zip?sig=secret", 403, "which is not in allowed_model_urls"),
        ("{}/ok/missing.zip?sig=secret", 404, "answered 404"),
        ("{}/ok/bad.zip?sig=secret", 400, "/ok/bad.zip/serving.properties:2: maxWorkers must be"),
        ("{}/ok/big.zip", 500, "more than 1 MB (max_unpacked_size_mb)"),
        ("djl://ai.djl/bert", 400, "Java model zoo"),
    ],
)
def test_registering(server, files, url, status, message):
    reply = server.client.post("/models", params={"url": url.format(files.url), "model_name": "x"})
    assert (reply.status_code, server.client.delete("/models/x").status_code) == (status, 200 if status == 200 else 404)
    assert message in reply.json()["status" if status == 200 else "message"]
    assert "secret" not in reply.text + server.log
    assert not [path for path, _ in files.requests if "ok-not" in path]


def test_unregistering_ends_a_download(server, files):
    url = files.put("/ok/held.zip", held := Held(IDLE))
    assert server.client.post("/models", json={"url": url, "synchronous": False}).status_code == 202
    wait_until(lambda: server.describe("held").get("loading", {}).get("done"))
    assert server.client.delete("/models/held").status_code == 200
    held.go.set()
    wait_until(lambda: not list(server.home.glob("fetched/held*/partial")))
    assert not list(server.home.glob("fetched/held*/v-*"))
