"""What the machine lacks for a while is not held against a model."""

import contextlib
import os
import resource
import signal
import sys

import psutil
import pytest

from tests.support.server import body, is_gone, wait_until

LIMITED = ("/bin/sh", "-c", 'ulimit -n 128; exec "$@"', "sh", sys.executable, "-m", "rollserve")
PING = b"GET /ping HTTP/1.1\r\nHost: x\r\n\r\n"


def kill_worker(server):
    (worker,) = server.workers()
    os.kill(worker["pid"], signal.SIGKILL)
    wait_until(lambda: is_gone(worker["pid"]))


def test_connections_leave_descriptors_for_a_new_worker(start):
    server = start(model={"retry_threshold": 1}, command=LIMITED).ready()
    with contextlib.ExitStack() as held:
        for _ in range(300):  # Each idle one makes room for the next.
            (connection := held.enter_context(server.connect())).sendall(PING)
            assert connection.recv(4096).startswith(b"HTTP/1.1 200")
        kill_worker(server)
        assert server.generate("say=again>") == "again"
        assert server.log.count("Closing idle connections, or refusing new ones") in (1, 2, 3, 4)

        busy = [held.enter_context(server.connect()) for _ in range(97)]  # one more than there is room for
        assert b"96 open connections, all that its limit of 128 open files allows" in busy[-1].recv(4096)


def test_a_model_outlasts_a_time_without_descriptors(start):
    server = start(model={"retry_threshold": 1}).ready()
    front_end = psutil.Process(server.process.pid)
    limits = front_end.rlimit(resource.RLIMIT_NOFILE)
    (worker,) = server.workers()
    front_end.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    os.kill(worker["pid"], signal.SIGKILL)
    wait_until(lambda: server.log.count("Too many open files") >= 2)
    front_end.rlimit(resource.RLIMIT_NOFILE, limits)
    assert server.generate("say=again>") == "again"


@pytest.mark.slow
def test_a_sleeping_model_stays_healthy_after_a_shortage(start):
    server = start(model={"minWorkers": 0}).ready()
    assert server.generate("say=first>") == "first"
    kill_worker(server)
    wait_until(lambda: not server.workers(), "the worker to be missed")
    front_end = psutil.Process(server.process.pid)
    limits = front_end.rlimit(resource.RLIMIT_NOFILE)
    front_end.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    assert "Too many open files" in server.post(body("a>")).text  # on the connection that is still open
    front_end.rlimit(resource.RLIMIT_NOFILE, limits)
    assert server.describe()["status"] == "Healthy"
