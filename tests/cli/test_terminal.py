"""`rollserve chat`, `bench` and `status`, against a real server over TLS and against servers that are not ours."""

import contextlib
import itertools
import json
import os
import pty
import select
import signal
import socket
import subprocess
import sys

import pytest
from click.testing import CliRunner

from rollserve.cli import rollserve
from tests.support.foreign_server import DONE, event, foreign_server, usage
from tests.support.scripted import expected_text, prompt
from tests.support.server import TIMEOUT, Server, scripted_model, wait_until

KEY = "s3cret"
COMMAND = [sys.executable, "-m", "rollserve"]
# The script in the last message decides the answer. A message that is only `recall` is answered with all the others.
TEMPLATE = (
    "{% if messages[-1].content == 'recall' %}"
    "say={% for m in messages[:-1] %}{{ (m.role ~ ':' ~ m.content ~ '/') | urlencode }}{% endfor %}end>"
    "{% else %}{{ messages[-1].content }}{% endif %}"
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """`m` can chat. `bare` has no template, and goes on loading until the gate is opened."""
    home = tmp_path_factory.mktemp("terminal")
    (scripted_model(home / "models/m", {"option.chat_template": "chat.jinja"}) / "chat.jinja").write_text(TEMPLATE)
    scripted_model(home / "models/bare", {"option.load_gate": home / "gate"})
    with Server(home, settings={"inference_address": "https://127.0.0.1:0", "api_key": KEY}) as running:
        yield running.listening(verify=False, headers={"authorization": f"Bearer {KEY}"})


def run(*arguments, input=None, key=KEY):
    return CliRunner().invoke(rollserve, arguments, input, {"ROLLSERVE_API_KEY": key}, catch_exceptions=False)


def ask(server, text, *options):
    return run("chat", server.url, "-k", "-m", "m", *options, input=text)


def bench(url, *options):
    result = run("bench", url, "--json", *options)
    assert result.stdout, result.stderr
    return json.loads(result.stdout)


class Terminal:
    def __init__(self, *arguments):
        self._ours, theirs = pty.openpty()
        variables = os.environ | {"ROLLSERVE_API_KEY": KEY, "TERM": "dumb"}
        self.process = subprocess.Popen(
            [*COMMAND, *arguments],
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            env=variables,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits it ignored.
        )
        os.close(theirs)
        self._unread = b""

    def expect(self, text):
        """What came before it."""
        while text.encode() not in self._unread:
            assert select.select([self._ours], [], [], TIMEOUT)[0], self._unread
            self._unread += os.read(self._ours, 4096)
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode()

    def type(self, line):
        self.expect("\n> ")
        os.write(self._ours, line.encode() + b"\n")
        self.expect(line)

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)


def test_chat_waits_for_a_load_and_continues_the_text_if_there_is_no_template(server):
    wait_until(lambda: "gate" in server.client.get("/ping").text, "the load to reach its gate")
    with contextlib.closing(Terminal("chat", server.url, "-k", "-m", "bare")) as terminal:
        terminal.expect("Waiting for bare to load: waiting at the gate")
        (server.home / "gate").touch()
        terminal.type("say=onward>")
        terminal.expect("has no chat template, so it continues your text")
        terminal.expect("onward")
        terminal.type("/exit")
        assert terminal.process.wait(TIMEOUT) == 0


def test_chat_keeps_its_history_and_ctrl_c_stops_only_the_answer(server):
    with contextlib.closing(Terminal("chat", server.url, "-k", "-m", "m", "-s", "brief")) as terminal:
        terminal.type("say=one>")
        terminal.type("error=0>")
        terminal.expect("the script says fail")
        terminal.type("recall")
        terminal.expect("system:brief/user:say=one>/assistant:one/end")
        terminal.type("/clear")
        terminal.type("delay=0.01>")
        terminal.expect("\n")
        wait_until(lambda: server.metric("running_sequences", model="m"), "the answer to begin")
        terminal.expect("e")
        terminal.process.send_signal(signal.SIGINT)
        server.wait_for_metric("open_requests", 0, model="m")
        terminal.type("recall")
        assert terminal.expect("/assistant:").strip() == "system:brief/user:delay=0.01>"
        assert terminal.expect("/end").isalpha()


def test_piped_input_is_one_message_and_only_the_answer_is_printed(server):
    options = ("--max-tokens", "12", "-t", "0.9", "--top-k", "5", "--seed", "3")
    result = ask(server, ">two\nlines\n", *options)
    assert result.stdout == expected_text(">two\nlines", 12, temperature=0.9, top_k=5, seed=3) + "\n"
    assert "cut off at the limit" in result.stderr


def test_the_models_text_cannot_drive_the_terminal(server):
    result = ask(server, prompt(say="a\x1b]0;title\x07\x9b2J\rb\tcafé\n"))
    assert result.stdout == "a\\x1b]0;title\\x07\\x9b2Jb\tcafé\n"


def test_a_failure_in_mid_answer_keeps_the_text_and_fails(server):
    result = ask(server, prompt(say="abcdef", error=3))
    assert (result.exit_code, result.stdout) == (1, "abc\n")
    assert "the script says fail" in result.stderr


@pytest.mark.parametrize("command", ["chat", "bench"])
@pytest.mark.parametrize(
    ("options", "key", "message"),
    [
        ([], KEY, "--insecure accepts"),
        (["-k"], None, "SERVING_API_KEY"),
        (["-k"], KEY, "choose a model with --model: bare, m"),
        (["-k", "-m", "absent"], KEY, "absent"),
    ],
)
def test_what_stands_in_the_way_is_named(server, command, options, key, message):
    result = run(command, server.url, *options, input="hello", key=key)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


@pytest.mark.parametrize("arguments", [["chat"], ["bench", "-m", "m"]])
def test_a_server_that_is_down_is_named(arguments):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unanswered.getsockname()[1]}"
        assert f"no server answers at http://{address}" in run(*arguments, address, input="hello").stderr


@pytest.mark.parametrize("route", [[], ["--chat"]])
def test_bench_counts_what_the_server_counts(server, route):
    wait_until(lambda: server.workers("m", "READY"), "the model")
    before = server.metric("generated_tokens_total", model="m")
    (result,) = bench(server.url, "-k", "-m", "m", "-c", "3", "--new-tokens", "5-10", *route)["results"]
    assert (result["answered"], result["output_tokens"], result["counted_from"]) == (6, 45, "usage")
    assert (result["failures"], result["notes"]) == ({}, [])
    assert result["speed"]["tokens_per_second"] == 45 / result["speed"]["seconds"]
    server.wait_for_metric("generated_tokens_total", before + 45 + 4, model="m")  # with the first request's


def test_bench_prints_a_named_workload(server):
    text = run("bench", server.url, "-k", "-m", "m", "-w", "single", "--new-tokens", "3").stdout
    assert "single: 2 requests, 1 at a time; 32 prompt and 3 new tokens" in text
    assert "2 answered and 0 failed" in text
    assert all(word in text for word in ("output tokens/s", "p99", "First token"))


def test_bench_says_what_another_server_lacks():
    def strict(request):
        if {"ignore_eos", "stream_options"} & request.keys():
            return 400, b'{"error": {"message": "unknown field"}}'
        return 200, event({"text": "two words"}) * 3 + DONE

    with foreign_server(strict) as url:
        report = bench(url, "-n", "2")
    (result,) = report["results"]
    assert (report["model"], report["refused_fields"]) == ("theirs", ["ignore_eos", "stream_options"])
    assert (result["output_tokens"], result["counted_from"], result["prompt_tokens"]) == (6, "chunks", None)
    assert "no usage" in result["notes"][0]


def test_bench_notes_short_answers_and_packed_chunks():
    with foreign_server(lambda request: (200, event({"text": "two words"}) * 2 + usage(4) + DONE)) as url:
        early, packed = bench(url, "--new-tokens", "16")["results"][0]["notes"]
    assert "at 25% of the tokens" in early
    assert "held 2.00 tokens" in packed


@pytest.mark.parametrize("answered", [0, 2])
def test_bench_counts_and_names_failures(answered):
    good = (200, event({"text": "word"}) + usage(1) + DONE)
    bad = [(429, f'{{"error": "\\u001b[2J{KEY} is busy"}}'.encode())] * 2 + [(200, event({"text": "half"}))]
    replies = itertools.chain([good] * (1 + answered), bad)
    with foreign_server(lambda request: next(replies)) as url:
        command = [*COMMAND, "bench", url, "-n", str(answered + 3), "--api-key", KEY]
        result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert f"{answered} answered and 3 failed" in result.stdout
    assert "2 failed: the server answered 429: \\x1b[2J*** is busy" in result.stdout
    assert "1 failed: the stream was cut off" in result.stdout


@pytest.mark.parametrize("lengths", ["0", "9-3", "many", "1-"])
def test_bench_refuses_bad_lengths(lengths):
    assert "such as 128 or 32-160" in run("bench", "127.0.0.1", "--new-tokens", lengths).stderr


def test_status_needs_the_certificate_accepted_and_the_key(server, monkeypatch):
    assert "certificate verify failed" in run("status", server.url).stderr
    assert f"{server.url} answered 401" in run("status", server.url, "-k", key=None).stderr
    monkeypatch.setenv("SERVING_MANAGEMENT_API_KEY", KEY)
    described = json.loads(run("status", server.url, "-k", "--json").stdout)
    assert sorted(version["workflowName"] for version in described) == ["bare", "m"]


@pytest.mark.parametrize("variable", ["SERVING_API_KEY", "ROLLSERVE_API_KEY"])
def test_one_variable_gives_every_command_its_key(server, monkeypatch, variable):
    monkeypatch.setenv(variable, KEY)
    for command in (["status"], ["chat", "-m", "m"], ["bench", "-m", "m", "-n", "1", "--new-tokens", "2"]):
        result = CliRunner().invoke(rollserve, [*command, server.url, "-k"], "say=yes>")
        assert result.exit_code == 0, result.output


def test_status_takes_an_address_as_chat_does(start):
    server = start(model={"minWorkers": 0}).ready()
    for address in (server.url.removeprefix("http://"), f"{server.url}/v1/"):
        header, row = run("status", address).stdout.splitlines()
        assert (header.split()[0], row.split()[0]) == ("Model", "m")


def test_status_reaches_a_unix_socket(tmp_path):
    address = f"unix:{tmp_path}/s"
    with Server(tmp_path, settings={"inference_address": address}) as server:
        server.wait_for_log("Ready on ")
        assert run("status", address).stdout == "No models are loaded.\n"


def test_help_imports_neither_client_nor_server():
    script = (
        "import sys; from rollserve.cli import rollserve as r; r(['-h'], standalone_mode=False); print(*sys.modules)"
    )
    words = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert {"rollserve.cli.chat", "rollserve.cli.bench"} <= set(words)
    assert not {"uvloop", "httptools", "starlette", "torch", "httpx", "rollserve.client.endpoint"} & set(words)
