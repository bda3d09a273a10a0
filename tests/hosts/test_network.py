"""The hosts that the other tests of this folder rely on."""

import subprocess
import sys

import psutil
import pytest

from tests.support.network import PIPES, HostServer, Network
from tests.support.server import REPOSITORY, is_gone, scripted_model, wait_until

pytestmark = pytest.mark.slow

ECHO = """
import socket
with socket.create_server(("", 7)) as listener:
    print(flush=True)
    while True:
        connection, _ = listener.accept()
        while data := connection.recv(1 << 16):
            connection.sendall(data)
"""
ROUND_TRIP = """
import os, socket, sys, time
try:
    connection = socket.create_connection((sys.argv[1], 7), float(sys.argv[2]))
except OSError as error:
    print(error)
else:
    sent, began = os.urandom(50_000), time.monotonic()
    connection.sendall(sent)
    assert connection.makefile("rb").read(len(sent)) == sent
    print(time.monotonic() - began)
"""
ABANDON = """
import sys
from tests.support.network import Network
with Network(delay_ms=1) as network:
    print(network.add_host().run("sh", "-c", "setsid sleep 600 >/dev/null 2>&1 & echo $!"), flush=True)
    sys.stdin.read()
"""


def round_trip(origin, target, patience=60):
    return origin.run(sys.executable, "-c", ROUND_TRIP, target.address, patience).strip()


@pytest.mark.parametrize("delay_ms", [0, 30])
def test_a_link_is_delayed_and_a_cut_is_silent(delay_ms):
    with Network(delay_ms) as network:
        first, second, third = (network.add_host() for _ in range(3))
        second.start(sys.executable, "-c", ECHO, **PIPES).stdout.readline()
        with first.outage():
            assert round_trip(first, second, patience=0.5) == "timed out"
            assert float(round_trip(third, second)) > 0
        assert float(round_trip(first, second)) > 2 * delay_ms / 1000
        assert [route.split()[0] for route in first.ip("route show").splitlines()] == ["10.0.0.0/24"]


def test_a_server_on_a_host_that_is_cut_off_still_answers_the_test(tmp_path):
    scripted_model(tmp_path / "models/m")
    with Network() as network, (host := network.add_host()).outage(), HostServer(host, tmp_path) as server:
        assert server.ready().generate("say=here>") == "here"


def test_a_killed_test_leaves_no_process(tmp_path):
    with subprocess.Popen(
        ["env", f"TMPDIR={tmp_path}", sys.executable, "-c", ABANDON], cwd=REPOSITORY, **PIPES
    ) as test:
        pids = [int(test.stdout.readline()), *(child.pid for child in psutil.Process(test.pid).children())]
        test.kill()
    wait_until(lambda: all(map(is_gone, pids)), "the hosts' processes to end")
