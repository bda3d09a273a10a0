"""Stateful sessions through one real server, with boto3 as the client of its SageMaker runtime."""

import json
import os
import re
import signal
import time
from datetime import datetime
from types import SimpleNamespace

import boto3
import pytest

from djl_python.session_manager import SessionManager
from rollserve.routing.affinity import SLACK, PrefixAffinity
from tests.artifacts.conftest import aws, bucket, moto_url  # noqa: F401
from tests.support.scripted import expected_text
from tests.support.server import REPOSITORY, Server, body, handler_model, scripted_model, wait_until

HEADER, OPEN, CLOSE = "x-amzn-sagemaker-session-id", {"requestType": "NEW_SESSION"}, {"requestType": "CLOSE"}
COUNTER, CLIENT_CODE = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/sessions.md").read_text(), re.DOTALL)
OPENS_ITS_OWN = """
    from djl_python import Output
    from djl_python.session_manager import SessionManager

    def handle(inputs):
        if inputs.is_empty():
            return None
        manager, asked = SessionManager({}), inputs.get_as_json().get("requestType")
        if asked == "NEW_SESSION":
            session = manager.create_session()
            session.put("opener", "handler")
            header = f"{session.session_id}; Expires=2100-01-01T00:00:00Z"
            return Output().add("{}").add_property("X-Amzn-SageMaker-Session-Id", header)
        session = manager.get_session(inputs.get_property("X-Amzn-SageMaker-Session-Id"))
        if asked == "CLOSE":
            return Output().add("{}").add_property("X-Amzn-SageMaker-Closed-Session-Id", session.session_id)
        return Output().add_as_json(session.get("opener"))
"""


def key(name):
    return {"authorization": f"Bearer {name}-secret"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("sessions")
    place = {"option.sessions_path": "kept here"}
    (home / "keys.toml").write_text('[ann]\nkey = "ann-secret"\n[bob]\nkey = "bob-secret"\n')
    scripted_model(home / "models/m", place)
    handler_model(home / "models/counter", COUNTER, place | {"minWorkers": 2})
    handler_model(home / "models/own", OPENS_ITS_OWN, place)
    brief = {"option.sessions_path": "brief", "option.sessions_expiration": 2, "option.max_sessions": 1}
    handler_model(home / "models/brief", COUNTER, brief | {"minWorkers": 0})
    scripted_model(home / "models/off", {"option.enable_stateful_sessions": "false", "minWorkers": 0})
    settings = {"sagemaker_runtime": "true", "api_keys_file": "keys.toml", "api_key": "admin-secret"}
    with Server(home, settings=settings) as server:
        yield server.ready(headers=key("admin"))


@pytest.fixture
def runtime(server, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    session = boto3.Session(aws_access_key_id="ann-secret", aws_secret_access_key="unused", region_name="us-east-1")
    return session.client("sagemaker-runtime", endpoint_url=server.url)


def send(server, model, document, session_id=None, caller="ann"):
    return server.post(document, f"/predictions/{model}", headers=key(caller) | {HEADER: session_id or ""})


def opened(server, model):
    return send(server, model, OPEN).headers[HEADER].partition(";")[0]


def test_the_documented_example(runtime, capsys):
    exec(CLIENT_CODE, {"runtime": runtime})
    assert capsys.readouterr().out == "{'turns': 1}\n{'turns': 2}\n"


def test_boto3_opens_streams_in_and_closes_a_generating_models_session(server, runtime):
    def invoke(document, session_id, call=runtime.invoke_endpoint):
        return call(EndpointName="m", ContentType="application/json", Body=json.dumps(document), SessionId=session_id)

    before = server.metric("sessions_opened_total", model="m")
    session_id, expires = invoke(OPEN, "NEW_SESSION")["NewSessionId"].split("; Expires=")
    assert 1000 < datetime.fromisoformat(expires).timestamp() - time.time() <= 1200
    assert server.metric("sessions_opened_total", model="m") == before + 1
    events = invoke(body("a>", stream=True), session_id, runtime.invoke_endpoint_with_response_stream)["Body"]
    last = b"".join(event["PayloadPart"]["Bytes"] for event in events).splitlines()[-1]
    assert json.loads(last)["generated_text"] == expected_text("a>", 8)
    assert invoke(CLOSE, session_id)["ClosedSessionId"] == session_id
    with pytest.raises(runtime.exceptions.ModelError, match="unknown, closed or expired") as raised:
        invoke(body("a>"), session_id)
    assert raised.value.response["OriginalStatusCode"] == 424


@pytest.mark.parametrize("model", ["m", "counter", "own"])
def test_a_session_is_private_to_its_key_and_its_model(server, model):
    session_id = opened(server, model)
    for caller in ("bob", "admin"):
        for document in (body("a>"), CLOSE):
            assert "is unknown" in send(server, model, document, session_id, caller).json()["error"]
    attributes = key("bob") | {"x-amzn-sagemaker-custom-attributes": f"X-Amzn-SageMaker-Session-Id={session_id}"}
    reply = server.post({"model": model, "prompt": "a>"}, "/v1/completions", headers=attributes)
    assert "is unknown" in reply.text
    assert send(server, "brief", body("a>"), session_id).status_code == 424
    assert send(server, model, body("a>"), session_id).status_code == 200
    assert send(server, model, CLOSE, session_id).headers["x-amzn-sagemaker-closed-session-id"] == session_id
    assert send(server, model, body("a>"), session_id).status_code == 424


def test_a_handler_may_open_its_own(server):
    header = send(server, "own", OPEN, "NEW_SESSION").headers[HEADER]
    assert header.endswith("Expires=2100-01-01T00:00:00Z")
    assert "handler" in send(server, "own", {}, header).text


def test_state_outlives_the_workers(server):
    session_id = opened(server, "counter")
    assert [send(server, "counter", {}, session_id).json()["turns"] for _ in range(3)] == [1, 2, 3]
    pids = {worker["pid"] for worker in server.workers("counter")}
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not pids & {worker.get("pid") for worker in server.workers("counter")})
    assert send(server, "counter", {}, session_id).json() == {"turns": 4}


def test_sessions_are_bounded_and_expire(server):
    session_id, full = opened(server, "brief"), send(server, "brief", OPEN)
    assert (full.status_code, "option.max_sessions" in full.text) == (503, True)
    wait_until(lambda: not list(server.home.glob("brief/*/*/")), "the files to go")
    assert send(server, "brief", {}, session_id).status_code == 424
    assert opened(server, "brief") != session_id


@pytest.mark.parametrize(
    ("model", "document", "session_id", "cause"),
    [
        ("m", body("a>"), "../x", "letters, digits and hyphens"),
        ("m", body("a>"), "NEW_SESSION", "the body must be"),
        ("m", CLOSE, None, "name it in"),
        ("off", OPEN, None, "option.enable_stateful_sessions"),
    ],
)
def test_a_bad_request_names_its_cause(server, model, document, session_id, cause):
    reply = send(server, model, document, session_id)
    assert (reply.status_code, cause in reply.text) == (424, True)


@pytest.mark.slow
def test_versions_share_their_sessions(start, tmp_path):
    folder = handler_model(tmp_path / "counter", COUNTER, {"option.sessions_path": "kept"})
    server = start("-m", f"counter:v1={folder}", f"counter:v2={folder}").ready()
    session_id = opened(server, "counter/v1")
    assert [send(server, f"counter/{name}", {}, session_id).json()["turns"] for name in ("v1", "v2")] == [1, 2]


def test_the_manager_outside_a_server(tmp_path):
    first, second = (SessionManager({"sessions_path": tmp_path}) for _ in range(2))
    session = first.create_session()
    keys = ["a/b", "a-b", "../up", "record", "é" * 999]
    for name in keys:
        session.put(name, [name])
    session.get_as_numpy("array", (2, 2), "int32", create=True)[1, 1] = 7
    same = second.get_session(session.session_id)
    assert [same.get(name)[0] for name in keys] == keys
    assert (same.get("none", 3), same.get_as_numpy("array", (4,), "int32").tolist()) == (3, [0, 0, 0, 7])
    assert (same.remove(), same.remove(), first.get_session(session.session_id)) == (True, False, None)
    with pytest.raises(ValueError, match="closed"):
        session.put("late", 1)
    assert [file.name for file in tmp_path.rglob("*") if file.is_file()] == ["lock"]
    os.chmod(first.sessions_path, 0o777)
    with pytest.raises(PermissionError, match="not private"):
        first.create_session()


def test_a_session_keeps_its_worker_until_that_is_much_busier():
    affinity, workers = PrefixAffinity(), [SimpleNamespace(id=id, jobs=[]) for id in range(2)]
    holder = affinity.choose([1], workers, "s")
    holder.jobs = [0] * SLACK
    assert affinity.choose([2], workers, "s") is holder is not affinity.choose([2], workers, "t")
    holder.jobs.append(0)
    assert affinity.choose([2], workers, "s") is not holder


@pytest.mark.slow
def test_sessions_move_to_another_server_through_s3(tmp_path, bucket):  # noqa: F811
    def serve(name):
        properties = {"option.sessions_path": "kept", "option.sessions_s3url": f"s3://{bucket.name}/saved"}
        handler_model(tmp_path / name / "models/counter", COUNTER, properties)
        return Server(tmp_path / name)

    with serve("first") as server:
        session_id = opened(server.ready(), "counter")
        assert send(server, "counter", {}, session_id).json() == {"turns": 1}
        server.process.terminate()
        server.process.wait()
    with serve("second") as server:
        assert send(server.ready(), "counter", {}, session_id).json() == {"turns": 2}
        assert send(server, "counter", CLOSE, session_id).status_code == 200
        assert send(server, "counter", {}, session_id).status_code == 424
    assert not bucket.client.list_objects_v2(Bucket=bucket.name)["KeyCount"]
