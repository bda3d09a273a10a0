"""A swarm on two hosts, by the recipe in the docs. The tests share it, and run in order."""

import re

import pytest

from tests.support.checkpoints import GROUPED, save_tiny
from tests.support.network import Network
from tests.support.recipe import PROMPT, Machine, assert_as_in_one_process, shell_blocks
from tests.support.server import TIMEOUT, wait_until
from tests.support.swarm import prepared_site

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]  # The first test starts every host.

UP, JOIN, STATUS, SERVE = shell_blocks("docs/petals.md", "Two machines")
# The delay makes a stream last some seconds on any machine, so a cut finds it under way.
DELAY_MS, LENGTH = 15, 150
TIMEOUTS = {"OPTION_REQUEST_TIMEOUT": "10", "OPTION_ROUTE_TIMEOUT": "20"}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model") / "tiny", "llama", GROUPED | {"num_hidden_layers": 30})


@pytest.fixture(scope="module")
def add_machine(tmp_path_factory, checkpoint):
    directory = tmp_path_factory.mktemp("machines")
    with prepared_site(tmp_path_factory) as site, Network(DELAY_MS) as network:
        variables = site.variables | {"MODEL": str(checkpoint)}
        yield lambda **more: Machine(network, directory, variables | more)


@pytest.fixture(scope="module")
def first(add_machine):
    machine = add_machine()
    machine.type(UP).wait_for("Ctrl-C stops it")
    settings = (machine.home / "models/m/serving.properties").read_text()
    machine.variables["PEERS"] = re.search("option.initial_peers=(.*)", settings)[1]
    return machine


@pytest.fixture(scope="module")
def join(add_machine, first):
    def join():
        """A machine that serves the second half, with the name that messages give its server."""
        machine = add_machine(PEERS=first.variables["PEERS"])
        terminal = machine.type(JOIN.replace("10.0.0.2", machine.address))
        machine.server = "server " + terminal.wait_for(r"Server (.*) is ready")[1]
        return machine

    return join


@pytest.fixture(scope="module")
def second(join):
    return join()


@pytest.fixture(scope="module")
def server(first, second):
    first.variables |= TIMEOUTS
    with first.serve(SERVE) as server:
        yield server.ready()


def test_servers_on_two_hosts_give_the_tokens_of_one_process(server, second, checkpoint):
    listing = second.type(STATUS)
    assert listing.process.wait(TIMEOUT) == 0, listing.text
    assert re.findall(r"(\S+) +online", listing.text) == ["0:15", "15:30"]
    assert_as_in_one_process(server.stream(PROMPT, LENGTH), checkpoint, LENGTH)


def test_with_no_spare_the_error_names_the_server_and_service_returns_with_the_link(server, first, second, checkpoint):
    stream = server.stream(PROMPT, LENGTH).read(2)
    with second.host.outage():
        listing = first.type(STATUS)
        causes = [stream.read().records[-1]["error"], wait_until(lambda: server.describe().get("error"))]
        for cause in causes:
            assert "no server of the swarm holds blocks 15:30 of the 30" in cause
            assert second.server in cause
        assert server.describe()["status"] == "Unhealthy"
        assert listing.process.wait(TIMEOUT) == 1
        assert "no server holds 15:30" in listing.text
    wait_until(lambda: server.describe()["status"] == "Healthy", "service to return")
    assert_as_in_one_process(server.stream(PROMPT, LENGTH), checkpoint, LENGTH)


def test_with_a_spare_the_stream_goes_on(server, second, join, checkpoint):
    spare, logged = join(), len(server.log)
    with spare.host.outage():  # so that the stream begins on the other
        stream = server.stream(PROMPT, LENGTH).read(2)
        second.host.cut()
    assert_as_in_one_process(stream, checkpoint, LENGTH)
    assert f"Rerouting: {second.server}" in server.log[logged:]
