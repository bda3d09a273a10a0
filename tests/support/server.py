"""Runs the real `rollserve serve` as a process of its own, on loopback."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

REPOSITORY = Path(__file__).parents[2]
TIMEOUT = 120
SCRIPTED = {"option.backend_class": "tests.support.scripted:ScriptedBackend"}
OUTSIDE_SETTINGS = ("OPTION_", "SERVING_", "HF_MODEL_", "MODEL_SERVER_")


def wait_until(condition, what="the condition", timeout=TIMEOUT):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def wait_for_output(process, file, pattern):
    def found():
        ended = process.poll() is not None
        match = re.search(pattern, text := file.read_text(errors="replace"))
        assert match or not ended, f"the process exited without writing {pattern!r}:\n{text}"
        return match

    return wait_until(found, f"{pattern!r} in {file}", timeout=2 * TIMEOUT)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def write_properties(file, properties):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
    return file.parent


def scripted_model(directory, properties=None):
    return write_properties(directory / "serving.properties", SCRIPTED | (properties or {}))


def handler_model(directory, source, properties=None):
    write_properties(directory / "serving.properties", properties or {})
    (directory / "model.py").write_text(textwrap.dedent(source))
    return directory


def body(text, length=8, stream=None, **parameters):
    return {"inputs": text, "parameters": {"max_new_tokens": length, **parameters}, "stream": stream}


def json_lines(text):
    assert text.endswith("\n")
    return [json.loads(line.removeprefix("data: ")) for line in text.split("\n") if line]


def records(reply):
    return json_lines(reply.text)


def text_of(lines):
    return "".join(line["token"]["text"] for line in lines)


class Stream:
    """A streamed reply that is read a record at a time."""

    def __init__(self, client, path, document):
        self.reply = client.send(client.build_request("POST", path, json=document), stream=True)
        self.records = []
        self._lines = self.reply.iter_lines()

    def read(self, count=None):
        """That many more records, or all the rest."""
        while count != 0 and (line := next(self._lines, None)) is not None:
            self.records.append(json.loads(line))
            count = count and count - 1
        assert not count, f"the stream ended early: {self.records}"
        return self


def has_traceback_of_ours(log):
    """A handler's tracebacks are the user's own. Workers' lines interleave, so each is read after its writer's last."""
    last_lines = {}
    for line in log.splitlines():
        if " last wrote: " in line:  # a repeat, which may begin anywhere
            continue
        writer = (found := re.search(r"\S+ worker \d+[^:]*:", line)) and found[0]
        if "Traceback" in line and not re.search(
            "The (handler|output formatter|output's) ", last_lines.get(writer, "")
        ):
            return True
        last_lines[writer] = line
    return False


class Server:
    def __init__(self, home, *flags, settings=None, variables=None, command=(sys.executable, "-m", "rollserve")):
        self.home = home
        home.mkdir(parents=True, exist_ok=True)
        write_properties(home / "config.properties", {"inference_address": "http://127.0.0.1:0", **(settings or {})})
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(OUTSIDE_SETTINGS)}
        inherited["PYTHONPATH"] = os.pathsep.join(filter(None, [str(REPOSITORY), inherited.get("PYTHONPATH")]))
        self._log_file = home / "server.log"
        with self._log_file.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, "serve", *map(str, flags)],
                cwd=home,
                env=inherited | (variables or {}),
                stdout=log,
                stderr=log,
            )
        self.client = None

    @property
    def log(self):
        return self._log_file.read_text(errors="replace")

    def wait_for_log(self, pattern):
        return wait_for_output(self.process, self._log_file, pattern)

    def reachable(self, url):
        """Where the test finds what the server calls by this URL."""
        return url

    def listening(self, **options):
        self.url = self.reachable(self.wait_for_log(r"Listening on (\S+)")[1])
        if self.client is None:
            limits = httpx.Limits(max_connections=None)
            self.client = httpx.Client(base_url=self.url, timeout=TIMEOUT, limits=limits, trust_env=False, **options)
        return self

    def ready(self, **options):
        self.wait_for_log("Ready on ")
        return self.listening(**options)

    def post(self, document, path="/invocations", **options):
        return self.client.post(path, json=document, **options)

    def generate(self, text, length=8, path="/invocations", **parameters):
        reply = self.post(body(text, length, stream=False, **parameters), path)
        assert reply.status_code == 200, reply.text
        return reply.json()["generated_text"]

    def stream(self, text, length=8, path="/invocations", **parameters):
        return Stream(self.client, path, body(text, length, stream=True, **parameters))

    def connect(self, receive_buffer=None):
        connection = socket.socket()
        if receive_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.settimeout(TIMEOUT)
        connection.connect(("127.0.0.1", urlsplit(self.url).port))
        return connection

    def send_raw(self, document, path="/invocations", **options):
        """Send a request, and leave its reply unread."""
        data, connection = json.dumps(document).encode(), self.connect(**options)
        connection.sendall(f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data)
        return connection

    def metric(self, name, **labels):
        samples = [
            s for family in text_string_to_metric_families(self.client.get("/metrics").text) for s in family.samples
        ]
        named = [sample for sample in samples if sample.name == f"rollserve_{name}"]
        assert named or name == "requests_total", f"there is no metric {name}"
        return sum(sample.value for sample in named if labels.items() <= sample.labels.items())

    def wait_for_metric(self, name, value, **labels):
        wait_until(lambda: self.metric(name, **labels) == value, f"{name} to be {value}")

    def describe(self, name="m"):
        return self.client.get(f"/models/{name}").json()[0]["models"][0]

    def workers(self, name="m", status=None):
        groups = self.describe(name)["workerGroups"]
        return [worker for group in groups for worker in group["workers"] if status in (None, worker["status"])]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self.client:
            self.client.close()
        if self.process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                for child in psutil.Process(self.process.pid).children():
                    child.kill()
            self.process.kill()
        self.process.wait()
        assert error[0] or not has_traceback_of_ours(self.log), self.log
