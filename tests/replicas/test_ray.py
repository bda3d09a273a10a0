"""The real server, on a real Ray cluster of two nodes with two CPUs each. The front end is on the head."""

import contextlib
import os
import shutil
import signal
import time

import psutil
import pytest

from rollserve_engine.metadata.machine import available_memory, usable_cores
from tests.support.checkpoints import SERVED, assert_greedy, byte_level_tokenizer, save_tiny, transformers_model
from tests.support.cluster import Cluster, ClusterServer
from tests.support.scripted import expected_text, prompt
from tests.support.server import (
    TIMEOUT,
    body,
    handler_model,
    is_gone,
    scripted_model,
    text_of,
    wait_until,
    write_properties,
)

pytestmark = pytest.mark.slow

ACTOR, WORKER = "ray::Relay", "rollserve_engine.worker"
SAMPLING = {"seed": 5, "temperature": 1.3, "top_k": 9, "repetition_penalty": 1.4}
HANDLER = """
    from djl_python import Output

    def handle(inputs):
        return None if inputs.is_empty() else Output().add("served")
"""


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        cluster.start_node("head")
        yield cluster


@pytest.fixture
def start(cluster, tmp_path):
    if "second" not in cluster.nodes:
        cluster.start_node("second")
    with contextlib.ExitStack() as running:

        def start(model=None, **options):
            if model is not None:
                scripted_model(tmp_path / "models/m", model)
            return running.enter_context(ClusterServer(cluster, tmp_path, **options))

        yield start
    wait_until(lambda: not cluster.running(ACTOR), "the actors to end")


def nodes_of(server):
    return sorted(worker["node"] for worker in server.workers(status="READY"))


def refusal(server):
    assert server.process.wait(TIMEOUT) == 1
    return server.log


def test_workers_spread_over_the_nodes_and_scale(start, cluster):
    server = start({"min_workers": 2, "option.step_time": 0.01}).ready()
    assert nodes_of(server) == ["head", "second"]
    for worker in server.workers():
        assert worker["pid"] in [process.pid for process in cluster.processes(worker["node"])]
        assert f"runs on node {worker['node']}, pid {worker['pid']}" in server.log
        assert worker["threads"] == min(2, usable_cores())
    streams = [server.stream(f"{index}>", 100).read(1) for index in range(4)]
    assert [worker["jobs"] for worker in server.workers()] == [2, 2]
    assert [text_of(stream.read().records) for stream in streams] == [expected_text(f"{i}>", 100) for i in range(4)]
    long = ">" + "x" * 90_000  # many reads of the socket, each way
    assert server.generate(long) == expected_text(long, 8)

    server.client.put("/models/m", params={"min_worker": 3, "max_worker": 3}).raise_for_status()
    wait_until(lambda: nodes_of(server) == ["head", "second", "second"])
    assert [worker["threads"] for worker in server.workers() if worker["node"] == "second"] == [1, 1]
    server.client.put("/models/m", params={"min_worker": 1, "max_worker": 1}).raise_for_status()
    wait_until(lambda: len(server.workers()) == len(cluster.running(WORKER)) == len(cluster.running(ACTOR)) == 1)
    assert server.generate("say=still>") == "still"
    assert server.metric("worker_restarts_total") == 0


def test_a_killed_worker_is_logged_and_its_stream_resumes(start, gate):
    server = start({}).ready()
    text = prompt(hold=f"5:{gate}")
    stream, (worker,) = server.stream(text, 50).read(5), server.workers()
    os.kill(worker["pid"], signal.SIGKILL)
    server.wait_for_log(rf"\(pid {worker['pid']}\) was killed by SIGKILL")
    gate.touch()
    assert text_of(stream.read().records) == expected_text(text, 50)

    crashing = server.stream(prompt(crash=1)).read(1)
    server.wait_for_log(r"m worker 2: the script says crash(?s:.*)m worker 2 last wrote: the script says crash")
    crashing.reply.close()


@pytest.mark.parametrize("how", ["power cut", "orderly"])
def test_a_stopped_node_leaves_a_stream_complete_and_identical(start, cluster, gate, how):
    server = start({}).ready()
    (worker,) = server.workers()
    assert worker["node"] == "second"
    text = prompt(hold=f"20:{gate}")
    stream = server.stream(text, 100, **SAMPLING).read(20)
    if how == "orderly":
        (raylet,) = [process for process in cluster.processes("second") if process.name() == "raylet"]
        raylet.terminate()
        wait_until(lambda: is_gone(worker["pid"]), "the worker to end with its node")
    cluster.stop_node("second")
    gate.touch()
    assert text_of(stream.read().records) == expected_text(text, 100, **SAMPLING)
    assert (nodes_of(server), server.metric("resumptions_total")) == (["head"], 1)
    assert server.client.get("/ping").status_code == 200
    server.wait_for_log("Ray node second was lost")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_nothing_outlives_the_front_end(start, cluster, tmp_path, number):
    server = start({"option.child": tmp_path / "child", "option.step_time": 0.01}).ready()
    (actor,), (worker,) = cluster.running(ACTOR), server.workers()
    pids = [actor.pid, worker["pid"], int((tmp_path / "child").read_text())]
    stream = server.stream("a>", 100).read(1)
    server.process.send_signal(number)
    if number == signal.SIGTERM:
        assert text_of(stream.read().records) == expected_text("a>", 100)
        assert server.process.wait(5) == 0
    wait_until(lambda: all(map(is_gone, pids)), "the actor, the worker and its child to end", timeout=20)


def test_shutdown_does_not_wait_for_a_silent_node(start, cluster):
    server = start({}).ready()
    (actor,), (worker,) = cluster.running(ACTOR), server.workers()
    actor.suspend()
    server.process.terminate()
    assert server.process.wait(5) == 0
    with contextlib.suppress(psutil.NoSuchProcess):
        actor.resume()
    wait_until(lambda: is_gone(worker["pid"]), "the worker to end")


def test_a_silent_node_is_named_and_avoided_before_ray_has_noticed(start, cluster):
    server = start({"option.predict_timeout": 5}).ready()
    (actor,) = cluster.running(ACTOR)
    actor.suspend()
    server.wait_for_log(r"\(option.predict_timeout\), and was killed; node second did not answer")
    assert server.generate("say=again>") == "again"
    assert nodes_of(server) == ["head"]
    with contextlib.suppress(psutil.NoSuchProcess):
        actor.resume()


def test_a_group_that_is_too_large_for_the_last_node_waits_for_another(start, cluster, tmp_path):
    settings = {"engine": "DeepSpeed", "option.tensor_parallel_degree": 2, "retry_threshold": 1, "queue_timeout": 1}
    one_rank_fits = {"required_memory_mb": int(1.35 * available_memory()) >> 20}
    handler_model(tmp_path / "models/m", HANDLER, settings | one_rank_fits)
    server = start().ready()
    cluster.stop_node("second")
    server.wait_for_log("a new worker could not start")
    refusal = server.post({})
    assert refusal.status_code == 503
    assert "(queue_timeout): worker 1 lost rank" in refusal.text
    assert "; the next could not start: on node head: not enough memory" in refusal.text
    cluster.start_node("second")
    wait_until(lambda: server.describe()["status"] == "Healthy", "service to return")
    assert server.post({}).text == "served"


def test_a_wait_for_resources_is_not_held_against_the_model(start):
    server = start({"option.threads": 3, "option.model_loading_timeout": 2, "minWorkers": 0}).ready()
    assert "while waiting for 3 CPU(s) in the Ray cluster" in server.post(body("a>")).text
    assert server.describe()["status"] == "Healthy"


def test_waiting_for_resources_is_a_bounded_phase(start):
    server = start({"option.threads": 3, "option.model_loading_timeout": 2})
    waiting = "waiting for 3 CPU(s) in the Ray cluster"
    assert f"no progress for 2 s (option.model_loading_timeout) while {waiting}" in refusal(server)
    assert f"m worker 1: {waiting}" in server.log


def test_a_node_checks_its_own_memory(start):
    assert "on node second: not enough memory on cpu" in refusal(start({"required_memory_mb": 10**9}))


def test_a_directory_that_a_node_lacks_is_named(start, tmp_path):
    (files := tmp_path / "files").mkdir()
    server = start({"option.model_id": files, "minWorkers": 0}).ready()
    files.rmdir()
    reply = server.client.put("/models/m", params={"min_worker": 1, "synchronous": "true"})
    assert f"on node second: there is no directory {files}" in reply.text


def test_a_node_takes_a_hub_model_from_its_own_cache_at_the_same_commit(start, cluster, tmp_path):
    repository, commit = tmp_path / "hub/models--org--tiny", "a" * 40
    save_tiny(repository / "snapshots" / commit, *SERVED["llama"])
    shutil.copytree(repository, cluster.hub_cache("second") / repository.name)  # with no branch to look up
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    write_properties(tmp_path / "models/m/serving.properties", {"option.model_id": "org/tiny", "minWorkers": 0})
    server = start(variables={"HF_HUB_CACHE": str(repository.parent)}).ready()
    shutil.rmtree(repository)
    assert server.generate("The quick")
    assert nodes_of(server) == ["second"]


def test_two_ranks_on_two_nodes_give_the_tokens_of_generate(start, cluster, tmp_path):
    directory = save_tiny(tmp_path / "models/m", *SERVED["llama"])
    write_properties(directory / "serving.properties", {"engine": "DeepSpeed", "option.tensor_parallel_degree": 2})
    server = start().ready()
    (worker,) = server.workers()
    assert sorted(rank["node"] for rank in worker["ranks"]) == ["head", "second"]
    tokens = [record["token"]["id"] for record in server.stream("The quick brown", 20).read().records]
    assert_greedy(transformers_model(directory), byte_level_tokenizer().encode("The quick brown"), tokens, 20)

    # The next two ranks fit only if these give their CPUs back.
    cluster.stop_node("second")
    server.wait_for_log("lost rank")
    assert [record["token"]["id"] for record in server.stream("The quick brown", 20).read().records] == tokens
    assert [rank["node"] for rank in server.workers()[0]["ranks"]] == ["head", "head"]


def test_an_unreachable_address_is_refused_at_once(start):
    began = time.monotonic()
    assert "ray_address: nothing answers at 127.0.0.1:1 " in refusal(start({}, address="127.0.0.1:1"))
    assert time.monotonic() - began < 10


@pytest.mark.parametrize("address", ["local", "auto", "ray://127.0.0.1:1", "127.0.0.1:70000"])
def test_only_a_host_and_port_is_an_address(start, address):
    assert "the host:port of a Ray cluster's head" in refusal(start({}, address=address))


def test_without_ray_the_error_gives_the_install_command(start):
    hidden = "import sys; sys.modules['ray'] = None; from rollserve.cli import main; main()"
    assert 'pip install ".[ray]"' in refusal(start({}, python=("-c", hidden)))
