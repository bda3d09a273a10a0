"""Real workers, started and stopped."""

from concurrent.futures import ThreadPoolExecutor

from rollserve_engine.metadata.machine import usable_cores
from tests.support.checkpoints import SERVED, save_tiny
from tests.support.origins import write_sparse_weights
from tests.support.scripted import expected_text, prompt
from tests.support.server import TIMEOUT, is_gone, text_of, wait_until, write_properties


def test_from_zero_to_two_and_back(start, gate):
    model = {
        "minWorkers": 0,
        "maxWorkers": 2,
        "option.max_rolling_batch_size": 1,
        "max_idle_time": 1,
        "queue_timeout": 1,
    }
    server = start(model=model).ready()
    assert (server.workers(), server.client.get("/ping").status_code) == ([], 200)
    stream = server.stream(prompt(say="ab", hold=f"1:{gate}")).read(1)
    assert [worker["threads"] for worker in server.workers()] == [usable_cores()]

    other = server.stream(prompt(say="cd", hold=f"1:{gate}2")).read(1)
    workers = server.workers()
    assert [worker["threads"] for worker in workers] == [max(1, usable_cores() // 2)] * 2
    gate.with_name("gate2").touch()
    assert text_of(other.read().records) == "cd"
    # The first has been silent for longer than max_idle_time, but it holds a stream.
    wait_until(lambda: [(w["pid"], w["threads"]) for w in server.workers()] == [(workers[0]["pid"], usable_cores())])

    gate.touch()
    assert text_of(stream.read().records) == "ab"
    wait_until(lambda: not server.workers() and all(is_gone(worker["pid"]) for worker in workers))
    assert (server.generate("say=again>"), server.metric("worker_restarts_total")) == ("again", 0)


def test_jobs_go_to_the_least_loaded_worker_and_scaling_down_drains(start):
    server = start(model={"min_workers": 2, "option.step_time": 0.02}).ready()
    # A long beginning goes to the worker that holds it, until that one is too far ahead.
    alike = [server.stream(f"{'x' * 200}{index}>", 5000).read(1) for index in range(6)]
    assert sorted(worker["jobs"] for worker in server.workers()) == [1, 5]
    for stream in alike:
        stream.reply.close()
    server.wait_for_metric("open_requests", 0)
    streams = [server.stream(f"{index}>", 200).read(1) for index in range(6)]
    assert [worker["jobs"] for worker in server.workers()] == [3, 3]
    reply = server.client.put("/models/m", params={"max_worker": 1})
    assert reply.json()["status"] == 'Workflow "m" worker scaled. New Worker configuration min workers:-1 max workers:1'
    assert sorted(worker["status"] for worker in server.workers()) == ["READY", "UNLOADING"]
    with ThreadPoolExecutor(6) as pool:
        texts = list(pool.map(lambda stream: text_of(stream.read().records), streams))
    assert texts == [expected_text(f"{index}>", 200) for index in range(6)]
    wait_until(lambda: len(server.workers()) == 1)
    assert server.metric("resumptions_total") == 0


def test_a_scale_up_that_cannot_start_leaves_the_model_serving(start, tmp_path):
    server = start(model={"option.load_error": tmp_path / "broken", "retry_threshold": 0}).ready()
    (tmp_path / "broken").touch()
    reply = server.client.put("/models/m", params={"min_worker": 2})
    assert (reply.status_code, reply.json()["message"]) == (500, "the script says no")
    assert server.client.put("/models/m", params={"min_worker": 1000}).status_code == 507
    assert (server.describe()["workerGroups"][0]["minWorkers"], server.describe()["status"]) == (1, "Healthy")
    assert server.generate("say=ok>") == "ok"


def test_a_model_too_large_for_memory_is_refused_with_both_numbers(start, tmp_path):
    directory = save_tiny(write_properties(tmp_path / "models/m/serving.properties", {}), *SERVED["llama"])
    write_sparse_weights(directory / "model.safetensors", 4 * 10**12)
    server = start(settings={"load_models": "NONE"}).ready()
    reply = server.client.post("/models", params={"url": "models/m"})
    assert (reply.status_code, reply.json()["type"]) == (507, "WlmOutOfMemoryException")
    assert "4000000 of weights" in reply.text
    assert "MB are free" in reply.text
    assert server.client.get("/models").json() == {"models": []}
    assert start().process.wait(TIMEOUT) == 1
