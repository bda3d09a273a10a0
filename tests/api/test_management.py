import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import psutil
import pytest

from tests.support.scripted import expected_text, prompt
from tests.support.server import Server, body, is_gone, scripted_model, text_of, wait_until


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    scripted_model(home / "models/m", {"log_model_metric": "true", "metrics_aggregation": 2})
    scripted_model(home / "allowed/idle", {"minWorkers": 0})
    scripted_model(home / "allowed/by-device", {"cpu.minWorkers": 2, "cpu.maxWorkers": 2, "gpu.maxWorkers": 2})
    scripted_model(home / "allowed/gated", {"minWorkers": 0, "cpu.maxWorkers": 1, "option.load_gate": home / "gate"})
    scripted_model(home / "allowed/salted", {"option.salt": "s"})
    scripted_model(home / "allowed/broken", {"option.load_error": home})
    scripted_model(home / "allowed-not/secret")
    (home / "allowed/link").symlink_to(home / "allowed-not/secret")
    with Server(
        home,
        settings={"allowed_model_urls": "allowed, org/ok-*", "allowed_hosts": "my.box"},
        variables={"HF_HUB_OFFLINE": "1"},
    ) as server:
        yield server.ready()


def test_describe_has_djls_shape_and_each_workers_pid(server):
    (version,) = server.client.get("/models/m").json()
    (model,) = version["models"]
    (group,) = model["workerGroups"]
    (worker,) = group["workers"]
    assert (version["workflowName"], model["status"], model["queueSize"], model["loadedAtStartup"]) == (
        "m",
        "Healthy",
        1000,
        True,
    )
    assert (group["device"], group["minWorkers"], worker["status"]) == (
        {"deviceType": "cpu", "deviceId": -1},
        1,
        "READY",
    )
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", worker["startTime"])
    assert f"pid {worker['pid']}" in server.log


def test_versions_take_turns_and_unregistering_drains(server, gate):
    client = server.client
    reply = client.post("/models", params={"url": "models/m", "model_name": "v", "model_version": "1"})
    assert reply.text == '{\n  "status": "Model \\"v\\" registered."\n}\n'
    reply = client.post(
        "/models",
        json={
            "url": "allowed/salted",
            "model_name": "v",
            "model_version": 2,
            "synchronous": False,
            "job_queue_size": 7,
        },
    )
    assert (reply.status_code, client.get("/ping").status_code) == (202, 200)
    assert server.generate("a>", path="/predictions/v/2") == expected_text("a>", 8, "s")
    assert {server.generate("a>", path="/predictions/v") for _ in range(2)} == {
        expected_text("a>", 8, salt) for salt in ("", "s")
    }
    assert client.get("/models/v/2").json()[0]["models"][0]["queueSize"] == 7
    assert (
        client.post("/models", params={"url": "models/m", "model_name": "v", "model_version": "1"}).status_code == 409
    )
    assert server.generate("a>") == expected_text("a>", 8)  # still the default

    assert client.delete("/models/v/2").json() == {"status": 'Model or workflow "v" unregistered'}
    pid = server.workers("v")[0]["pid"]
    stream = server.stream(prompt(say="ab", hold=f"1:{gate}"), path="/models/v/invoke").read(1)
    with ThreadPoolExecutor(1) as pool:
        removal = pool.submit(client.delete, "/models/v")
        wait_until(lambda: client.get("/models/v").status_code == 404)
        assert server.post(body("a>"), "/predictions/v").status_code == 404
        assert not removal.done()
        gate.touch()
        assert (removal.result().status_code, is_gone(pid)) == (200, True)
    assert text_of(stream.read().records) == "ab"
    assert 'model="v"' not in client.get("/metrics").text


def test_listing_pages(server):
    for name in ("b", "a"):
        assert (
            server.client.post(
                "/models", params={"url": f"file://{server.home}/allowed/idle", "model_name": name}
            ).status_code
            == 200
        )
    page = server.client.get("/models", params={"limit": 2}).json()
    assert ([entry["modelName"] for entry in page["models"]], page["nextPageToken"]) == (["a", "b"], "2")
    assert server.client.get("/models", params={"next_page_token": 2}).json() == {
        "models": [{"modelName": "m", "modelUrl": f"file:{server.home}/models/m/", "status": "READY"}]
    }
    assert [server.client.delete(f"/models/{name}").status_code for name in "aab"] == [200, 404, 200]


def bounds(server, name):
    (group,) = server.describe(name)["workerGroups"]
    return group["minWorkers"], group["maxWorkers"]


@pytest.mark.parametrize(
    ("name", "parameters", "expected"),
    [
        ("by-device", {"min_worker": 0, "max_worker": 3}, (0, 3)),
        ("by-device", {"min_worker": 0}, (0, 2)),
        ("by-device", {"max_worker": 1}, (1, 1)),
        ("gated", {"min_worker": 2}, (2, 2)),
    ],
)
def test_a_registrations_worker_counts_beat_the_files(server, name, parameters, expected):
    server.client.post(
        "/models", json={"url": f"allowed/{name}", "model_name": "w", "synchronous": False, **parameters}
    )
    assert (bounds(server, "w"), server.client.delete("/models/w").status_code) == (expected, 200)


def test_scaling_reads_a_json_body_and_need_not_be_awaited(server):
    client = server.client
    assert client.post("/models", params={"url": "allowed/gated"}).status_code == 200
    assert (client.put("/models/gated", json={"max_worker": 2}).status_code, bounds(server, "gated")) == (200, (0, 2))
    for content in ('{"min_workers": 1}', '{"synchronous": "later"}', "[1]", "min_worker=1"):
        assert client.put("/models/gated", content=content).status_code == 400
    assert client.put("/models/gated?min_worker=1&synchronous=false").status_code == 202
    wait_until(lambda: server.workers("gated", "LOADING"))
    assert (bounds(server, "gated"), client.delete("/models/gated").status_code) == ((1, 2), 200)


def test_a_failed_load_is_removed_if_awaited_and_never_fails_ping(server):
    reply = server.client.post("/models", params={"url": "allowed/broken"})
    assert (reply.status_code, reply.json()["message"]) == (500, "the script says no")
    assert server.client.post("/models", params={"url": "allowed/broken", "synchronous": "false"}).status_code == 202
    wait_until(lambda: server.describe("broken")["status"] == "FAILED")
    assert server.client.get("/ping").status_code == 200
    assert server.client.put("/models/broken", params={"min_worker": 1}).status_code == 503
    assert server.client.delete("/models/broken").status_code == 200


@pytest.mark.parametrize(
    ("parameters", "status"),
    [
        ({}, 400),
        ({"url": "allowed/missing/x"}, 404),
        ({"url": "models/not-a-hub-id"}, 404),
        ({"url": "allowed/idle", "max_worker": "x"}, 400),
        ({"url": "allowed/idle", "min_worker": 3, "max_worker": 2}, 400),
        ({"url": "allowed/idle", "option.env": "A=1"}, 400),
        ({"url": "allowed/idle", "model_name": "a\nb"}, 400),
        ({"url": "allowed/idle", "device": "99"}, 400),
        ({"url": "allowed/a\0b"}, 400),
        ({"url": "org/ok-model"}, 500),
        *[
            ({"url": url}, 403)
            for url in ("allowed-not/secret", "allowed/../allowed-not/secret", "allowed/link", "/", "/no/such")
        ],
        *[({"url": url}, 403) for url in ("file:allowed/%2e%2e/allowed-not/secret", "org/other", "s3://bucket/key")],
    ],
)
def test_what_may_not_be_registered(server, parameters, status):
    assert server.client.post("/models", params=parameters).status_code == status


@pytest.mark.parametrize(
    "query", ["min_worker=x", "min_worker=3&max_worker=2", "max_worker=0", "min_workers=2", "device=99"]
)
def test_bad_scaling_is_a_400(server, query):
    assert server.client.put(f"/models/m?{query}").status_code == 400


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "http://other.example"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"host": "rebound.example:8080"}, 403),
        ({"host": "rebound.example", "origin": "http://rebound.example"}, 403),
        ({"host": "localhost:8080", "origin": "http://localhost:8080"}, 200),
        ({"host": "my.box:8080"}, 200),
        ({"host": "[::1]:8080"}, 200),
    ],
)
def test_a_foreign_web_page_cannot_manage(server, headers, status):
    assert server.client.put("/models/m", headers=headers).status_code == status


def test_metrics(server):
    before = server.metric("generated_tokens_total", model="m")
    for _ in range(2):
        server.generate("the same beginning>", 5)
    server.post({})
    assert server.metric("generated_tokens_total", model="m") == before + 10
    assert server.metric("requests_total", api="inference", status="424") == 1
    assert server.metric("prefix_hit_tokens_total") >= 16
    assert server.metric("workers", model="m", state="ready") == 1
    for name in ("queue_wait_seconds", "time_to_first_token_seconds", "time_per_token_seconds", "batch_size"):
        assert server.metric(f"{name}_count") >= 2
    filtered = server.client.get("/server/metrics", params={"name[]": "rollserve_queue_depth"}).text
    assert {line.partition("{")[0] for line in filtered.splitlines() if line[0] != "#"} == {"rollserve_queue_depth"}
    server.wait_for_log(r"m: over 2 request\(s\), in ms: RequestLatency p50=")


def test_the_log_level_can_change(server):
    assert server.client.post("/server/logging?level=debug").json() == {"status": "OK"}
    server.client.get("/ping")
    server.wait_for_log("GET /ping 200")
    assert server.client.post("/server/logging?level=loud").status_code == 400


def test_a_sagemaker_multi_model_endpoint(start, tmp_path):
    with (scripted_model(tmp_path / "models/huge") / "weights").open("wb") as file:
        file.truncate(psutil.virtual_memory().total)  # sparse
    server = start(model={}, variables={"SAGEMAKER_MULTI_MODEL": "true"}).ready()
    client, name, url = server.client, "a1-b.2 é:%41", str(tmp_path / "models/m")
    path = f"/models/{quote(name)}"

    def load(name, url):
        return client.post("/models", json={"model_name": name, "url": url}).status_code

    assert (client.get("/models").json(), client.get("/ping").status_code) == ({"models": []}, 200)
    assert [load(name, url), load(name, url), load("invoke", "models/huge")] == [200, 409, 507]
    assert client.get(path).json() == {"modelName": name, "modelUrl": url}
    assert server.generate("a>", path=f"{path}/invoke") == expected_text("a>", 8)
    (worker,) = client.get(path, params={"details": "true"}).json()[0]["models"][0]["workerGroups"][0]["workers"]
    assert (client.delete(path).status_code, is_gone(worker["pid"])) == (200, True)
    gone = [
        client.get(path),
        client.delete(path),
        server.post(body("a>"), f"{path}/invoke"),
        client.get("/models/invoke"),
    ]
    assert [reply.status_code for reply in gone] == [404] * 4


def test_the_status_command(server):
    def status(*arguments):
        return subprocess.run([sys.executable, "-m", "rollserve", "status", *arguments], capture_output=True, text=True)

    assert re.search(
        rf"^m +Healthy +0 +cpu \(1-1\) +\d+ +{server.workers()[0]['pid']} +READY",
        status(server.url).stdout,
        re.MULTILINE,
    )
    assert json.loads(status(server.url, "--json").stdout)[0]["workflowName"] == "m"
    absent = status(f"unix:{server.home}/none")
    assert (absent.returncode, "no rollserve answers" in absent.stderr) == (1, True)


def test_a_prefix_is_shared_only_under_the_same_cache_salt(start):
    server, hits = start(model={}).ready(), []
    for salt in ("", "a", "b", "a"):
        assert server.client.post("/invocations", json=body("x" * 40, 1, cache_salt=salt)).status_code == 200
        hits.append(server.metric("prefix_hit_tokens_total") > 0)
    assert hits == [False, False, False, True]
