"""Real workers, killed and frozen."""

import os
import re
import signal

import pytest

from tests.support.checkpoints import SMOLLM2
from tests.support.scripted import expected_text, prompt
from tests.support.server import TIMEOUT, body, is_gone, records, text_of, wait_until, write_properties

SAMPLING = {"temperature": 1.3, "top_k": 9, "repetition_penalty": 1.4, "frequency_penalty": 0.3}


def signal_worker(server, number=signal.SIGKILL):
    pid = wait_until(lambda: server.workers(status="READY"))[0]["pid"]
    os.kill(pid, number)
    return pid


def test_streams_carry_on_after_kill_9_of_the_only_worker(start, gate, tmp_path):
    may_load = tmp_path / "may load"
    may_load.touch()
    server = start(
        model={
            "option.child": tmp_path / "child",
            "option.load_gate": may_load,
            "option.step_time": 0.02,
            "queue_timeout": 1,
        }
    ).ready()
    child = int((tmp_path / "child").read_text())
    greedy, sampled = server.stream("a>", 200).read(2), server.stream("b>", 200, seed=5, **SAMPLING).read(2)
    # It dies holding back half a character and half a stop string.
    held = server.stream(prompt(say="abS你STOP", hold=f"5:{gate}"), 99, stop=["S你X", "STOP"]).read(5)
    may_load.unlink()
    pid = signal_worker(server)

    wait_until(lambda: server.client.get("/ping").status_code == 503)
    assert server.client.get("/ping").json()["m"]["status"] == "Unhealthy"
    wait_until(lambda: is_gone(child), "the worker's child to be reaped")
    gate.touch()
    may_load.touch()
    assert text_of(greedy.read().records) == expected_text("a>", 200)
    assert text_of(sampled.read().records) == expected_text("b>", 200, seed=5, **SAMPLING)
    assert (text_of(held.read().records), len(held.records)) == ("abS你", 10)
    assert f"(pid {pid}) was killed by SIGKILL" in server.log
    assert server.client.get("/ping").status_code == 200
    assert (server.metric("resumptions_total"), server.metric("worker_restarts_total")) == (3, 1)


def test_a_real_model_resumes_to_the_same_text(start, tmp_path):
    write_properties(
        tmp_path / "models/m/serving.properties", {"option.model_id": SMOLLM2, "option.tgi_compat": "true"}
    )
    server = start().ready()
    options = {
        "ignore_eos": True,
        "output_formatter": "jsonlines",
        "temperature": 0.8,
        "top_p": 0.9,
        "repetition_penalty": 1.2,
    }
    stream = server.stream("Once upon a time", 100, **options).read(3)
    signal_worker(server)
    lines = stream.read().records
    assert server.metric("resumptions_total") == 1
    undisturbed = server.stream("Once upon a time", 100, seed=lines[-1]["details"]["seed"], **options).read().records
    assert [line["token"] for line in lines] == [line["token"] for line in undisturbed]


def test_a_frozen_worker_is_replaced_before_its_streams_time_out(start):
    server = start(model={"option.predict_timeout": 1.5, "option.step_time": 0.02}).ready()
    stream = server.stream("a>", 150).read(1)
    busy = signal_worker(server, signal.SIGSTOP)
    assert server.generate("say=newcomer>", 20) == "newcomer"
    assert text_of(stream.read().records) == expected_text("a>", 150)
    assert re.search(rf"pid {busy}\) was silent for 1.5 s \(option.predict_timeout\)", server.log)
    idle = signal_worker(server, signal.SIGSTOP)
    wait_until(lambda: is_gone(idle) and is_gone(busy), "an idle frozen worker to be noticed")


def test_a_poisonous_request_fails_alone(start):
    server = start(model={"option.step_time": 0.01}).ready()
    neighbour = server.stream("a>", 300).read(1)
    *tokens, last = records(server.post(body(prompt(say="abcd", crash=2), stream=True)))
    assert (text_of(tokens), last["code"]) == ("ab", 424)
    assert "died 3 times" in last["error"]
    assert text_of(neighbour.read().records) == expected_text("a>", 300)
    assert server.log.count("last wrote: the script says crash") == 3


def test_past_retry_threshold_the_model_fails_and_ping_says_so(start, tmp_path):
    server = start(
        model={"retry_threshold": 1, "option.load_error": tmp_path / "broken", "option.step_time": 0.05}
    ).ready()
    stream = server.stream("a>", 999).read(1)
    (tmp_path / "broken").touch()
    signal_worker(server)
    last = stream.read().records[-1]
    assert last["code"] == 503
    assert re.search("retry_threshold=1.*the script says no", last["error"])
    reply = server.client.get("/ping")
    assert (reply.status_code, reply.json()["m"]["status"]) == (500, "FAILED")
    assert server.post(body("a>")).status_code == 503
    assert "retry_threshold" in server.describe()["error"]


def test_fail_fast_exits_137(start):
    server = start(model={}, variables={"SERVING_FAIL_FAST": "true", "SERVING_RETRY_THRESHOLD": "0"}).ready()
    signal_worker(server, signal.SIGSEGV)
    assert server.process.wait(TIMEOUT) == 137
    assert "was killed by SIGSEGV" in server.log


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_signal_drains_and_leaves_nothing(start, gate, tmp_path_factory, number):
    path = tmp_path_factory.mktemp("s") / "m"
    server = start(model={}, settings={"management_address": f"unix:{path}"}).ready()
    pid = int(server.wait_for_log(r"pid (\d+)")[1])
    stream = server.stream(prompt(say="abc", hold=f"1:{gate}")).read(1)
    server.process.send_signal(number)
    wait_until(lambda: server.client.get("/ping").status_code == 503)
    assert "shutting down" in server.post(body("a>")).text
    assert path.exists()
    gate.touch()
    assert text_of(stream.read().records) == "abc"
    assert server.process.wait(TIMEOUT) == 0
    assert (is_gone(pid), path.exists()) == (True, False)


@pytest.mark.parametrize(("limit", "signals"), [(0.5, 1), (600, 2)])
def test_work_that_outlasts_the_drain_ends_with_a_record(start, gate, limit, signals):
    server = start(model={}, settings={"shutdown_timeout": limit}).ready()
    stream = server.stream(prompt(hold=f"1:{gate}")).read(1)
    for _ in range(signals):
        server.process.send_signal(signal.SIGINT)
        server.wait_for_log("SIGINT")
    assert stream.read().records[-1]["error"] == "the server is shutting down"
    assert server.process.wait(TIMEOUT) == 0


def test_a_stop_during_a_load_is_prompt(start, gate):
    server = start(model={"option.load_gate": gate}).listening()
    server.wait_for_log("waiting at the gate")
    server.process.terminate()
    assert server.process.wait(20) == 0


def test_workers_exit_by_themselves_after_kill_9_of_the_front_end(start, gate, tmp_path):
    server = start(model={"option.child": tmp_path / "child", "minWorkers": 3}).ready()
    server.stream(prompt(hold=f"1:{gate}")).read(1)
    workers = server.workers()
    os.kill(next(worker["pid"] for worker in workers if not worker["jobs"]), signal.SIGSTOP)
    server.process.kill()
    pids = [worker["pid"] for worker in workers] + [int((tmp_path / "child").read_text())]
    wait_until(lambda: all(map(is_gone, pids)), "a busy, an idle and a frozen worker to exit", timeout=20)


def test_too_many_errors_fail_ping_but_a_clients_mistakes_do_not(start):
    server = start(model={}, settings={"error_rate_server": "1/PT1H"}).ready()
    for document in ({}, {}, body(prompt(error=0))):
        server.post(document)
    assert server.client.get("/ping").status_code == 200
    server.post(body(prompt(error=0)))
    assert server.client.get("/ping").status_code == 503
