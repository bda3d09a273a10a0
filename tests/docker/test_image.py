"""SageMaker's contracts, against the built image. With `-s`, its size and its time to ready are printed."""

import json
import os
import shutil
import textwrap
from pathlib import Path

import pytest

from tests.support.checkpoints import SMOLLM2, from_hub
from tests.support.origins import write_sparse_weights
from tests.support.server import TIMEOUT, body, handler_model, records, text_of, wait_until

from .container import run_to_end, serving
from .engines import Buildah, Docker, Launch, docker_runs_here
from .site_settings import Site, output_of

# The first test waits for the build.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

MODEL = "/opt/ml/model"
PROMPT, ANSWER = "The capital of France is", " Paris"
ATTRIBUTES = "X-Amzn-SageMaker-Custom-Attributes"

TELL_OF_COMPILING = """
    import sys

    if "rollserve_engine.worker" in sys.orig_argv:
        from llvmlite import binding

        def create(*arguments, original=binding.create_mcjit_compiler):
            print("a kernel is compiled")
            return original(*arguments)

        binding.create_mcjit_compiler = create
"""
GATED_HANDLER = f"""
    import os, time
    from djl_python import Output

    def wait_for(name):
        while not os.path.exists(name):
            time.sleep(0.02)

    def pieces():
        yield "before"
        wait_for("may_finish")
        yield "after"

    def handle(inputs):
        if inputs.is_empty():
            return wait_for("may_load")
        if inputs.get_as_json().get("stream"):
            return Output().add_stream_content(pieces())
        return Output().add_as_json(inputs.get_property("tenant")).add_property("{ATTRIBUTES}", "seen=yes")
"""


def readable(directory):
    output_of("chmod", "-R", "a+rX", directory)
    return directory


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("build") / "site")
    yield site
    shutil.rmtree(site.directory)


@pytest.fixture(scope="module")
def engine(site):
    engine = Docker() if docker_runs_here() else Buildah(site.directory.parent)
    try:
        engine.build(site)
        yield engine
    finally:
        engine.remove()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """SmolLM2 as `model`, a plain directory, and in `hub`, a hub cache."""
    root, snapshot = tmp_path_factory.mktemp("files"), Path(from_hub(SMOLLM2))
    repository = snapshot.parents[1]
    cached = root / "hub" / repository.name
    shutil.copytree(snapshot, root / "model")
    shutil.copytree(root / "model", cached / "snapshots" / snapshot.name, copy_function=os.link)
    shutil.copytree(repository / "refs", cached / "refs")
    yield readable(root)
    shutil.rmtree(root)


def test_what_the_image_declares(engine):
    config = engine.config
    assert config["Labels"]["com.amazonaws.sagemaker.capabilities.accept-bind-to-port"] == "true"
    assert config["Labels"]["com.amazonaws.sagemaker.capabilities.multi-models"] == "true"
    assert (config["Cmd"], list(config["ExposedPorts"]), config.get("User", "")) == (["serve"], ["8080/tcp"], "")


def test_the_image_has_no_cuda(engine):
    script = "python -c 'import boto3, torch; print(torch.version.cuda)' && pip check >/dev/null && du -sxb /"
    status, output = run_to_end(engine, Launch((script,), user=0))
    assert (status, output.split()[0]) == (0, "None"), output
    print(f"\nThe image's files take {int(output.split()[1]) / 1e9:.2f} GB")


def test_nothing_of_the_building_machine_is_left(engine, site, tmp_path):
    (tmp_path / "traces").write_text("".join(f"{trace}\n" for trace in site.traces))
    places = "/mnt /etc /root /var /usr/local /opt/rollserve/venv/lib/*/site-packages/*.dist-info/*.json"
    script = f"grep -rlFf /mnt/traces {places}; find /site /source /tmp -mindepth 1 2>/dev/null || true"
    launch = Launch((script,), {"TMPDIR": "/dev/shm"}, {"/mnt": tmp_path}, user=0, with_tmp=False)
    assert run_to_end(engine, launch) == (0, "/mnt/traces\n")
    assert not [trace for trace in site.traces if trace in engine.history + json.dumps(engine.config)]


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (("printf", "%s|", "two words", "$HOME"), 0, "two words|$HOME|"),
        (("echo $((6 * 7)) | cat; exit 3",), 3, "42\n"),
        (("rollserve", "--version"), 0, "rollserve, version"),
        (("serve", "--prot", "1"), 1, "No such option"),
        (
            ("python -c 'import getpass, pathlib; (pathlib.Path.home() / getpass.getuser()).touch()'; ls /tmp",),
            0,
            "roll",
        ),
    ],
)
def test_other_arguments_are_a_command(engine, arguments, status, text):
    actual, output = run_to_end(engine, Launch(arguments))
    assert (actual, text in output) == (status, True), output


def test_caches_go_to_tmp_unless_one_is_mounted(engine, tmp_path):
    code = "import huggingface_hub.constants as h, rollserve_engine.storage.cache as r; "
    code += "print(h.HF_HOME, r.cache_directory('x'))"
    command, mounted = ("python", "-c", code), "/root/.cache/huggingface"
    assert run_to_end(engine, Launch(command)) == (0, "/tmp/.cache/huggingface /tmp/.cache/rollserve/x\n")
    launch = Launch(command, volumes={mounted: tmp_path}, user=0)
    assert run_to_end(engine, launch) == (0, f"{mounted} /tmp/.cache/rollserve/x\n")


@pytest.fixture(scope="class")
def container(engine, files, tmp_path_factory):
    """Serves SmolLM2 with the image's own command."""
    directory = tmp_path_factory.mktemp("real_time")
    (directory / "sitecustomize.py").write_text(textwrap.dedent(TELL_OF_COMPILING))
    launch = Launch(variables={"PYTHONPATH": "/mnt"}, volumes={MODEL: files / "model", "/mnt": readable(directory)})
    with serving(engine, launch, directory) as container:
        container.first_ping = container.ping()
        yield container.ready()


class TestRealTime:
    def test_ping_fails_until_the_model_can_serve(self, container):
        assert (container.first_ping, container.ping(), container.check_health().returncode) == (503, 200, 0)
        print(f"\nReady with SmolLM2-135M after {container.seconds_to_ready:.1f} s")

    def test_a_stream_has_the_text_of_a_buffered_reply(self, container):
        whole, reply = container.generate(PROMPT), container.post(body(PROMPT, stream=True))
        assert whole.startswith(ANSWER)
        assert (reply.headers["transfer-encoding"], len(records(reply))) == ("chunked", 8)
        assert text_of(records(reply)) == whole

    def test_no_request_compiles_a_kernel(self, container):
        container.generate(PROMPT * 40, temperature=0.8, top_p=0.9, top_k=5, repetition_penalty=1.1)
        reply = container.post(body([PROMPT * 9, "a", "b c"], top_n_tokens=2, details=True, decoder_input_details=True))
        assert reply.status_code == 200
        container.client.post("/invocations", json=body("a"), headers={"x-request-id": "the-last"})
        container.wait_for_log("the-last")
        loading, serving = container.log.split("Ready on ")
        assert ("a kernel is compiled" in loading, "a kernel is compiled" in serving) == (True, False)

    def test_it_runs_under_an_init_as_a_user_who_can_write_only_to_tmp(self, container):
        assert container.shell("cat /proc/1/comm").stdout == "tini\n"
        assert set(container.shell("stat -c %u /proc/[0-9]*/status").stdout.split()) == {"12345"}
        assert "Read-only file system" in container.shell("touch /var/tmp/file").stderr
        writable = container.shell(f"find / {MODEL} -xdev -writable ! -type l ! -type c").stdout
        assert writable.split() == ["/tmp"]


def test_a_hub_model_with_the_sdk_s_variables_no_file_and_no_tmp(engine, files, tmp_path):
    variables = {
        "HF_MODEL_ID": SMOLLM2,
        "HF_TASK": "text-generation",
        "OPTION_ENGINE": "Python",
        "OPTION_DTYPE": "fp32",
        "SERVING_JOB_QUEUE_SIZE": "77",
        "TENSOR_PARALLEL_DEGREE": "1",
        "SAGEMAKER_BIND_TO_PORT": "9123",
        "HF_HUB_CACHE": "/mnt",
        "HF_HUB_OFFLINE": "1",
    }
    launch = Launch(("serve",), variables, {"/mnt": files / "hub"}, with_tmp=False, port=9123)
    with serving(engine, launch, tmp_path) as container:
        assert container.ready().generate(PROMPT).startswith(ANSWER)
        (model,) = container.client.get("/models").json()["models"]
        assert container.describe(model["modelName"])["queueSize"] == 77
        assert container.check_health().returncode == 0
        assert "Mount a volume at /tmp" in container.log


def test_a_handler_s_life(engine, tmp_path):
    directory = readable(handler_model(tmp_path / "model", GATED_HANDLER))
    with serving(
        engine, Launch(("serve", "--port", "8123"), volumes={MODEL: directory}, port=8123), tmp_path
    ) as container:
        assert container.ping() == 503
        loading = container.check_health()
        assert (loading.returncode, "503" in loading.stderr) == (1, True)
        (directory / "may_load").touch()
        assert container.ready().check_health().returncode == 0

        reply = container.post({}, headers={ATTRIBUTES: "tenant=blue;other=1"})
        assert (reply.json(), reply.headers[ATTRIBUTES]) == ("blue", "seen=yes")

        orphan = container.shell("true & echo $!").stdout.strip()
        wait_until(lambda: container.shell(f"test -d /proc/{orphan}").returncode, "the init to reap an orphan")

        stream = container.stream("").read(1)
        engine.terminate()
        wait_until(lambda: container.ping() == 503, "the drain to begin")
        assert container.post({}).status_code == 503
        (directory / "may_finish").touch()
        assert stream.read().records == [{"outputs": "before"}, {"outputs": "after"}]
        assert container.process.wait(TIMEOUT) == 0


def test_a_multi_model_endpoint(engine, files, tmp_path):
    huge = shutil.copytree(files / "model", tmp_path / "huge", ignore=shutil.ignore_patterns("*.safetensors"))
    write_sparse_weights(huge / "model.safetensors", 4 * 10**12)
    name, url, huge_url = "3f786850e387550fdab836ed7e6dc881", "/opt/ml/models/3f78/model", "/opt/ml/models/89e6/model"
    launch = Launch(("serve",), {"SAGEMAKER_MULTI_MODEL": "true"}, {url: files / "model", huge_url: huge}, user=0)
    with serving(engine, launch, tmp_path) as container:
        client, path = container.ready().client, f"/models/{name}"

        def load(name, url):
            return client.post("/models", json={"model_name": name, "url": url}).status_code

        assert client.get("/models").json() == {"models": []}
        assert [load(name, url), load(name, url), load("huge", huge_url)] == [200, 409, 507]
        listed = client.get("/models").json()["models"]
        assert [(model["modelName"], model["modelUrl"]) for model in listed] == [(name, url)]
        assert client.get(path).json() == {"modelName": name, "modelUrl": url}
        assert container.generate(PROMPT, path=f"{path}/invoke").startswith(ANSWER)

        over_loopback = "urllib.request.Request('http://127.0.0.1:8080/models', headers={'Host': 'model.aws.local'})"
        asked = engine.execute("python", "-c", f"import urllib.request; urllib.request.urlopen({over_loopback})")
        assert asked.returncode == 0, asked.stderr

        find_worker = "grep -l 'rollserve_engine.[w]orker' /proc/[0-9]*/cmdline"
        assert container.shell(find_worker).stdout
        assert (client.delete(path).status_code, container.shell(find_worker).stdout) == (200, "")
        gone = [client.get(path), client.delete(path), container.post(body(PROMPT), f"{path}/invoke")]
        assert ([reply.status_code for reply in gone], container.ping()) == ([404] * 3, 200)


def test_a_batch_transform(engine, files, tmp_path):
    launch = Launch(("serve",), {"SAGEMAKER_BATCH": "true"}, {MODEL: files / "model"}, user=0)
    with serving(engine, launch, tmp_path) as container:
        parameters = container.ready().client.get("/execution-parameters").json()
        assert parameters == {"MaxConcurrentTransforms": 2, "BatchStrategy": "MULTI_RECORD", "MaxPayloadInMB": 6}
        # The first takes longest, so the order of the results is not that of their ends.
        lines = [json.dumps(body(PROMPT, 12)), "{broken", json.dumps(body("One, two, three,", 1))]
        for content_type in ("application/jsonlines", "application/json"):
            headers = {"content-type": content_type}
            first, bad, last = records(container.client.post("/invocations", content="\n".join(lines), headers=headers))
            assert first["generated_text"].startswith(ANSWER)
            assert (bad["code"], "JSON" in bad["error"], last["generated_text"]) == (424, True, " four")
