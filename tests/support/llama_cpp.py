"""llama.cpp's programs, as the judge of GGUF files. They are on the PATH, or where `.ci/run` installs them."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile

import httpx

from tests.support.server import REPOSITORY, TIMEOUT, wait_until


def program(name):
    found = shutil.which(name, path=f"{os.environ['PATH']}{os.pathsep}{REPOSITORY / '.venv/llama.cpp/bin'}")
    assert found, f"{name} is missing: install llama.cpp as .ci/run does"
    return found


def run(name, *arguments, text=""):
    done = subprocess.run([program(name), *map(str, arguments)], input=text.encode(), capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done


def quantize(file, kind, *options):
    target = file.with_name(f"{file.stem}-{kind}.gguf")
    run("llama-quantize", *options, file, target, kind, 2)
    return target


def tokenize(file, text):
    return json.loads(run("llama-tokenize", "-m", file, "--ids", "--no-escape", "--stdin", text=text).stdout)


class LlamaServer:
    def __init__(self, client):
        self._client = client

    def post(self, path, **document):
        return self._client.post(path, json=document).raise_for_status().json()

    def greedy(self, prompt_ids, length, alternatives):
        """Each step's token, and the log probabilities of its best tokens."""
        options = {"n_predict": length, "n_probs": alternatives, "temperature": 0, "cache_prompt": False}
        steps = self.post("/completion", prompt=prompt_ids, **options)["completion_probabilities"]
        return [(step["id"], {one["id"]: one["logprob"] for one in step["top_logprobs"]}) for step in steps]


@contextlib.contextmanager
def serve(file, context):
    """On a Unix socket, with a float32 cache."""
    with tempfile.TemporaryDirectory() as home, open(f"{home}/log", "w+", errors="replace") as log:
        flags = f"--host {home}/s.sock --offline --no-webui --no-warmup -c {context} -np 1 -t 1 -fit off --cache-ram 0"
        command = [program("llama-server"), "-m", file, *flags.split(), "-fa", "off", "-ctk", "f32", "-ctv", "f32"]
        transport = httpx.HTTPTransport(uds=f"{home}/s.sock")
        with (
            subprocess.Popen(command, stdout=log, stderr=log) as process,
            httpx.Client(transport=transport, base_url="http://localhost", timeout=TIMEOUT, trust_env=False) as client,
        ):

            def is_ready():
                assert process.poll() is None, (log.seek(0), log.read()[-2000:])
                with contextlib.suppress(httpx.TransportError):
                    return client.get("/health").status_code == 200

            try:
                wait_until(is_ready, "llama-server")
                yield LlamaServer(client)
            finally:
                process.kill()
