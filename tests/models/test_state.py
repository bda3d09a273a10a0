"""`state_dir`, through real servers. Their models are handlers, which start quickly."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import httpx
import pytest

from rollserve.models.state.document import Damaged, decode, encode
from tests.support.origins import Site, tar_of
from tests.support.server import handler_model, wait_until

FILES = Path(__file__).with_name("state_files")
SETTINGS = {"state_dir": "state", "allowed_model_urls": "allowed", "spare_process": "false"}
ASLEEP = {"minWorkers": 0}
HANDLER = """
import os
from djl_python import Output

names = []

def register_adapter(inputs):
    if os.path.exists(inputs.get_property("src") + "/broken"):
        raise ValueError("no good")
    names.append(inputs.get_property("name"))
    return Output()

def handle(inputs):
    if not inputs.is_empty():
        return Output().add_as_json(sorted(names))
"""


@pytest.fixture
def home(tmp_path):
    handler_model(tmp_path / "models/m", HANDLER, {"option.enable_lora": "true"})
    handler_model(tmp_path / "models/old", HANDLER, ASLEEP)
    handler_model(tmp_path / "allowed/a model", HANDLER, {"option.env": "TOKEN=hunter2"})
    for folder in ("models/m/adapters/kept", "models/m/adapters/dropped", "allowed/adapter", "state"):
        (tmp_path / folder).mkdir(parents=True)
    return tmp_path


def version_1(home):
    return (FILES / "version-1.json").read_text().replace("/srv/rollserve", str(home))


def saved(home):
    return (home / "state/state.json").read_text()


def change(server, method, path, **parameters):
    reply = server.client.request(method, path, params=parameters)
    assert reply.is_success, reply.text
    return reply.json()


def kill(server):
    server.__exit__(None)


def statuses(server):
    return {model["modelName"]: model["status"] for model in change(server, "GET", "/models")["models"]}


def bounds(server, name="m"):
    (group,) = server.describe(name)["workerGroups"]
    return group["minWorkers"], group["maxWorkers"]


def adapters(server):
    return {
        one["name"]: (one["preload"], one["pin"]) for one in change(server, "GET", "/models/m/adapters")["adapters"]
    }


def check(home):
    command = [sys.executable, "-m", "rollserve", "check", "--json"]
    done = subprocess.run(command, cwd=home, capture_output=True, text=True)
    return done.returncode, json.loads(done.stdout)


def assert_version_1_is_in_force(server):
    assert server.post({}, "/predictions/zwölf/2").json() == []
    assert (server.describe("zwölf")["queueSize"], bounds(server, "zwölf")) == (7, (0, 4))
    assert statuses(server) == {"m": "READY", "zwölf": "READY"}
    assert adapters(server) == {"extra": (False, False), "kept": (True, True)}
    wait_until(lambda: len(server.workers(status="READY")) == 2)
    assert (bounds(server), server.post({}).json()) == ((2, 3), ["extra", "kept"])


def test_every_change_survives_sigkill(home, start):
    server = start(settings=SETTINGS).ready()
    given = {"model_name": "zwölf", "model_version": 2, "min_worker": 0, "job_queue_size": 7}
    assert change(server, "POST", "/models", url="allowed/a model", **given).keys() == {"status"}
    change(server, "POST", "/models", url="allowed/a model", model_name="brief", min_worker=0)
    assert server.client.post("/models", params={"url": "allowed/adapter"}).is_error
    change(server, "DELETE", "/models/brief")
    change(server, "DELETE", "/models/old")
    for name in ("extra", "brief"):
        change(server, "POST", "/adapters", name=name, src="allowed/adapter")
    for name in ("brief", "dropped"):
        change(server, "DELETE", f"/adapters/{name}")
    change(server, "POST", "/adapters/extra/update", preload=False)
    change(server, "POST", "/adapters/kept/update", pin=True)
    change(server, "PUT", "/models/zwölf", max_worker=4)
    change(server, "PUT", "/models/m", min_worker=2, max_worker=3, synchronous=False)
    kill(server)
    assert decode(saved(home).encode()) == decode(version_1(home).encode())
    assert (home / "state/state.json").stat().st_mode & 0o077 == 0

    status, report = check(home)
    assert (status, [model["name"] for model in report["models"]]) == (0, ["m", "zwölf"])
    server = start(settings=SETTINGS).ready()
    assert_version_1_is_in_force(server)

    rival = subprocess.run([sys.executable, "-m", "rollserve", "serve"], cwd=home, capture_output=True, text=True)
    assert (rival.returncode, "another server is using the state_dir" in rival.stderr) == (1, True)

    change(server, "POST", "/models", url="models/old")
    kill(server)
    assert start(settings=SETTINGS).ready().describe("old")["loadedAtStartup"]


def test_a_version_1_file_opens_and_outlasts_reloads(home, start):
    (home / "state/state.json").write_text(version_1(home))
    server = start("--watch", settings=SETTINGS).ready()
    assert_version_1_is_in_force(server)
    (home / "models/m/note").touch()
    server.wait_for_log("m now serves with its new files")
    assert_version_1_is_in_force(server)
    assert saved(home) == version_1(home)

    change(server, "PUT", "/models/m", min_worker=1)
    assert json.loads(saved(home))["models"][0]["bounds"][0]["min_worker"] == 1
    (home / "models/old/note").touch()
    shutil.rmtree(home / "models/m")
    wait_until(lambda: statuses(server).keys() == {"old", "zwölf"})
    wait_until(lambda: (state := decode(saved(home).encode())).models.keys() == {("zwölf", "2")} and not state.removed)


def test_what_no_longer_loads_shows_its_cause_and_can_be_removed(home, start):
    document = json.loads(version_1(home))
    m, registered = document["models"]
    m["bounds"] = [{"device": device, "min_worker": 900, "max_worker": None} for device in ("cpu", "gpu77")]
    for name, src in {"outside": "state", "broken": "allowed/broken"}.items():
        m["adapters"].append({"name": name, "src": str(home / src), "preload": True, "pin": False})
    handler_model(home / "allowed/a model", HANDLER)  # without option.env, which secure mode refuses
    handler_model(home / "forbidden", HANDLER)
    handler_model(home / "allowed/raises", "raise ValueError('not today')\ndef handle(inputs): ...")
    handler_model(home / "allowed/misspelt", HANDLER, {"minWorkers": "many"})
    (handler_model(home / "allowed/insecure", HANDLER) / "requirements.txt").write_text("nothing")
    (handler_model(home / "allowed/broken", HANDLER) / "broken").touch()
    causes = {
        "forbidden": "may be loaded only from",
        "allowed/gone": "there is nothing at",
        "allowed/raises": "not today",
        "allowed/misspelt": "minWorkers must be",
        "allowed/insecure": "secure mode refuses",
    }
    for place in causes:
        given = {"url": str(home / place), "parameters": {}}
        document["models"].append(registered | {"name": Path(place).name, "registration": given})
    (home / "state/state.json").write_text(json.dumps(document))
    secure = {"SAGEMAKER_SECURE_MODE": "true", "SAGEMAKER_SECURITY_CONTROLS": "DISALLOW_REQUIREMENTS_TXT"}
    server = start(settings=SETTINGS | {"memory_budget_mb": 8000}, variables=secure).ready()
    server.wait_for_log("m cannot have its saved minimum of workers")
    assert (bounds(server)[0], server.post({}).json()) == (1, ["extra", "kept"])
    assert check(home)[0] == 0

    wait_until(lambda: list(statuses(server).values()).count("FAILED") == len(causes))
    assert server.client.get("/ping").status_code == server.client.get("/console/overview").status_code == 200
    for place, cause in causes.items():
        name = Path(place).name
        assert cause in server.describe(name)["error"]
        assert cause in server.post({}, f"/predictions/{name}").text
        change(server, "DELETE", f"/models/{name}")
    lost = {one["name"]: one["error"] for one in change(server, "GET", "/adapters")["notRestored"]}
    assert "no good" in lost["broken"]
    assert "may be loaded only from" in lost["outside"]
    for name in lost:
        change(server, "DELETE", f"/adapters/{name}")
    assert "notRestored" not in change(server, "GET", "/adapters")
    state = decode(saved(home).encode())
    assert (len(state.models), state.models["m", None].adapters.keys()) == (2, {"extra", "kept"})


def test_secrets_are_not_saved_and_a_bad_disk_is_reported(home, start):
    with Site() as web:
        url = web.put("/m.tar.gz", tar_of({"model.py": HANDLER}))
        settings = SETTINGS | {"allowed_model_urls": f"allowed,{web.url}", "download_dir": "downloads"}
        server = start(settings=settings).ready()
        urls = {"signed": f"{url}?signature=hunter2", "login": url.replace("//", "//me:hunter2@")}
        for name, secret in urls.items():
            reply = change(server, "POST", "/models", url=secret, model_name=name, min_worker=0)
            assert f"the model {name} and all changes to it will not survive a restart" in reply["warning"]
            assert reply["warning"] in server.log
        assert "warning" not in change(server, "POST", "/models", url=url, model_name="public", min_worker=0)
    assert "warning" in change(server, "PUT", "/models/signed", max_worker=2)
    assert "warning" in change(server, "POST", "/models/m/adapters", name="a", src="allowed/adapter", token="hunter2")
    assert "warning" in change(server, "POST", "/models/m/adapters/a/update", pin=True)
    assert "token of kept" in change(server, "POST", "/models/m/adapters/kept/update", token="hunter2")["warning"]
    assert "hunter2" not in saved(home) + server.log
    assert decode(saved(home).encode()).models.keys() == {("m", None), ("public", None)}

    before, scratch = saved(home), home / "state/state.json.new"
    scratch.mkdir()  # It stops root too.
    reply = server.client.delete("/models/old")
    assert (reply.status_code, saved(home), server.metric("state_unsaved")) == (507, before, 1)
    assert "unregistered, but that is not saved" in reply.text
    assert "old" not in statuses(server)
    scratch.rmdir()
    server.wait_for_metric("state_unsaved", 0)
    assert ("old", None) in decode(saved(home).encode()).removed
    if os.path.exists("/dev/full"):
        scratch.symlink_to("/dev/full")
        assert "No space left on device" in server.client.put("/models/m?max_worker=2").text


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda text: text.replace('"version": 1', '"version": 2'), "a newer rollserve wrote it"),
        (lambda text: text[:200], "it is damaged: it is not JSON"),
    ],
)
def test_a_file_that_is_not_understood_stops_the_start_and_stays(home, start, edit, cause):
    (home / "state/state.json").write_text(text := edit(version_1(home)))
    server = start(settings=SETTINGS)
    assert (server.process.wait(), saved(home)) == (1, text)
    status, report = check(home)
    (finding,) = report["findings"]
    assert (status, cause in finding["problem"]) == (1, True)
    assert f"{finding['origin']}: {finding['problem']}" in server.log


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("rollserve-state", "other", "does not say"),
        ('"version": 1', '"version": true', "its version"),
        ('"job_queue_size"', '"option.env"', "unknown field 'option.env'"),
        ('"pin": true', '"pin": 1', "wrong kind of value for 'pin'"),
        ('"min_worker": 2', '"min_worker": 5', "not a range"),
        ('"cpu"', '"tpu"', "does not name a device"),
        ('"extra"', '"kept"', "repeats"),
        ('"registration": null,', "", "lacks 'registration'"),
        ('"dropped"', "[]", "not a list of names"),
    ],
)
def test_damage_is_named(old, new, cause):
    with pytest.raises(Damaged, match=cause):
        decode((FILES / "version-1.json").read_text().replace(old, new).encode())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_may_have_been_through_an_editor(encoding):
    original = (FILES / "version-1.json").read_bytes()
    assert decode(encode(decode(original.decode().replace("\n", "\r\n").encode(encoding)))) == decode(original)


def test_a_multi_model_endpoint_saves_nothing(home, start):
    server = start(settings=SETTINGS | {"sagemaker_multi_model": "true"}).ready()
    change(server, "POST", "/models", url="models/old")
    assert (os.listdir(home / "state"), "state_dir has no effect" in server.log) == ([], True)


@pytest.mark.slow
def test_a_kill_among_writes_loses_nothing_that_was_acknowledged(home, start):
    acknowledged, numbers = set(), count()

    def register(url):
        with httpx.Client(base_url=url, trust_env=False) as client, pytest.raises(httpx.TransportError):  # noqa: PT012
            while True:
                name = f"n{next(numbers)}"
                client.post("/models", params={"url": "models/old", "model_name": name}).raise_for_status()
                acknowledged.add(name)

    for total in (10, 25, 45):
        server = start(settings=SETTINGS).ready()
        with ThreadPoolExecutor(4) as pool:
            clients = [pool.submit(register, server.url) for _ in range(4)]
            wait_until(lambda total=total: len(acknowledged) > total)
            kill(server)
        for client in clients:
            client.result()
    assert acknowledged <= start(settings=SETTINGS).ready().client.get("/ping").json().keys()


@pytest.mark.slow
def test_a_restored_lora_adapter_gives_the_same_text(tmp_path, start):
    from tests.api.test_lora_served import check_mixed_batch, lora_model

    path = lora_model(tmp_path / "models/m")
    (path / "adapters").rename(folder := tmp_path / "allowed")
    server = start(settings=SETTINGS).ready()
    for name in ("one", "two"):
        change(server, "POST", "/adapters", name=name, src=f"allowed/{name}")
    kill(server)
    check_mixed_batch(start(settings=SETTINGS).listening(), path, folder=folder)
