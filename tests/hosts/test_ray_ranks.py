"""Two DeepSpeed ranks on two hosts, by the recipe in the docs. The tests share the server, and run in order."""

import json
import secrets
import tempfile
import time
from pathlib import Path

import pytest

from tests.support.checkpoints import SERVED, save_tiny
from tests.support.network import Network
from tests.support.recipe import PROMPT, Machine, assert_as_in_one_process, shell_blocks
from tests.support.server import TIMEOUT, body, is_gone, wait_until, write_properties

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]  # The first test starts every host.

PREAMBLE, HEAD, JOIN, SERVE = shell_blocks("docs/clusters.md", "Two machines")
STARTED = "Ray runtime started"
MODEL = "deepspeed"
# The delay makes a stream last some seconds on any machine, so a cut finds it under way.
DELAY_MS, LENGTH = 3, 60
QUEUE_TIMEOUT = 10
VARIABLES = {
    "RAY_OVERRIDE_RESOURCES": json.dumps({"CPU": 1, "GPU": 0, "TPU": 0, "object_store_memory": 100 << 20}),
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_START_HOOK": "tests.support.ray_node.allow_joining",
    "RAY_USAGE_STATS_ENABLED": "0",
}


@pytest.fixture(scope="module")
def add_node():
    """Each has room for one rank. The first is the head."""
    token = secrets.token_hex(32)
    # A short path, since it holds Ray's Unix sockets.
    with tempfile.TemporaryDirectory(prefix="ray") as directory, Network(DELAY_MS) as network:

        def add_node(script):
            machine = Machine(network, Path(directory), VARIABLES)
            machine.variables["RAY_TMPDIR"] = str(machine.home)
            (machine.home / "ray-token").write_text(f"{token}\n")
            machine.type(PREAMBLE + script).wait_for(STARTED)
            return machine

        yield add_node


@pytest.fixture(scope="module")
def head(add_node):
    return add_node(HEAD)


@pytest.fixture(scope="module")
def second(head, add_node):
    return add_node(JOIN)


@pytest.fixture(scope="module")
def checkpoint(head):
    directory = save_tiny(head.home / "examples/deepspeed", *SERVED["llama"])
    settings = {"engine": "DeepSpeed", "option.tensor_parallel_degree": 2, "queue_timeout": QUEUE_TIMEOUT}
    return write_properties(directory / "serving.properties", settings)


@pytest.fixture(scope="module")
def server(head, second, checkpoint):
    with head.serve(PREAMBLE + SERVE) as server:
        yield server.ready()


def ranks_of(server):
    """Their pids, by node."""
    return {rank["node"]: rank["pid"] for worker in server.workers(MODEL, "READY") for rank in worker["ranks"]}


def test_ranks_on_two_hosts_give_the_tokens_of_one_process(server, head, second, checkpoint):
    assert ranks_of(server).keys() == {head.address, second.address}
    assert "The ranks exchange their sums through gloo" in server.log
    assert_as_in_one_process(server.stream(PROMPT, LENGTH), checkpoint, LENGTH)


def test_a_short_outage_is_only_a_pause(server, second, checkpoint):
    ranks, stream = ranks_of(server), server.stream(PROMPT, LENGTH).read(2)
    with second.host.outage():
        time.sleep(2)
        assert server.workers(MODEL)[0]["jobs"] == 1
    assert_as_in_one_process(stream, checkpoint, LENGTH)
    assert ranks_of(server) == ranks


def test_with_no_spare_the_error_names_the_node_and_service_returns_with_the_link(server, second, checkpoint):
    ranks, stream = ranks_of(server), server.stream(PROMPT, LENGTH).read(2)
    with second.host.outage():
        server.wait_for_log("lost rank")
        refusal = server.post(body(PROMPT))
        assert (refusal.status_code, server.describe(MODEL)["status"]) == (503, "Unhealthy")
        for cause in (stream.read().records[-1]["error"], refusal.text, server.describe(MODEL)["error"]):
            assert f"was lost with node {second.address} (health check failed" in cause
            assert "the next is waiting for 2 times 1 CPU(s) in the Ray cluster" in cause
    wait_until(lambda: server.describe(MODEL)["status"] == "Healthy", "service to return", 2 * TIMEOUT)
    assert "error" not in server.describe(MODEL)
    assert_as_in_one_process(server.stream(PROMPT, LENGTH), checkpoint, LENGTH)
    wait_until(lambda: all(map(is_gone, ranks.values())), "the old ranks to end")


def test_with_a_spare_the_stream_goes_on(server, head, second, add_node, checkpoint):
    spare = add_node(JOIN)
    resumptions, stream = server.metric("resumptions_total"), server.stream(PROMPT, LENGTH).read(2)
    with second.host.outage():
        assert_as_in_one_process(stream, checkpoint, LENGTH)
        assert ranks_of(server).keys() == {head.address, spare.address}
    assert server.metric("resumptions_total") == resumptions + 1
    assert "Ray says: " in server.log
    assert "\x1b" not in server.log
