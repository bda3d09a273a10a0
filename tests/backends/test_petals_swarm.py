"""Real Petals on a private swarm. The tests share it and run in order, and each leaves every block with a server."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import transformers

from rollserve.swarm.addresses import LOOPBACK_PEER
from tests.support import checkpoints, gguf_files
from tests.support.checkpoints import CORPUS, GROUPED, SMOLLM2, assert_greedy, rope, save_tiny, transformers_model
from tests.support.server import TIMEOUT, body, wait_until, write_properties
from tests.support.swarm import EXAMPLE, SwarmClient, family_of, prepared_site, wait_for_end

pytestmark = pytest.mark.slow

CACHE_TOKENS, LENGTH = 512, 24
UP = ("up", SMOLLM2, "--servers", 2, "--cache-tokens", CACHE_TOKENS)
PETALS, LOCAL = "/predictions/m", "/predictions/local"
PROMPTS = ["Once upon a time", CORPUS[0] + " " + CORPUS[2], "def fibonacci(n):", CORPUS[1]]
MISSING = "no server of the swarm holds blocks 15:30 of the 30 of SmolLM2-135M-Instruct-hf"
TINY = {
    "llama": GROUPED | rope("linear", rope_theta=300.0, factor=2.0) | {"attention_bias": True},
    "llama_gelu": GROUPED | {"hidden_act": "gelu"},
    "bloom": {"hidden_size": 48, "n_layer": 2, "n_head": 4},
    "falcon": {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "num_kv_heads": 2}
    | {"new_decoder_architecture": True},
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with prepared_site(tmp_path_factory) as site:
        yield site


@pytest.fixture(scope="module")
def hosts(site):
    """The commands whose servers make up the swarm."""
    return [site.swarm(*UP).ready()]


@pytest.fixture(scope="module")
def server(site, hosts, tmp_path_factory):
    home = tmp_path_factory.mktemp("client")
    local = {"option.model_id": SMOLLM2, "option.output_formatter": "jsonlines"}
    write_properties(home / "models/local/serving.properties", local)
    file = write_properties(home / "models/m/serving.properties", {}) / "serving.properties"
    more = "option.route_timeout=8\noption.max_rolling_batch_prefill_tokens=16\n"
    file.write_text((EXAMPLE / "serving.properties").read_text() + more)
    with SwarmClient(site, home) as server:
        yield server.ready()


def ids_of(stream):
    return [record["token"]["id"] for record in stream.read().records]


def expected(server, prompt, length=LENGTH):
    return ids_of(server.stream(prompt, length, LOCAL))


def serves_again(server):
    wait_until(lambda: server.describe()["status"] == "Healthy", "service to return")
    assert "error" not in server.describe()
    assert ids_of(server.stream(PROMPTS[0], 4, PETALS)) == expected(server, PROMPTS[0], 4)


def test_up_prints_the_settings(hosts):
    assert hosts[0].pids.keys() == {"0:15", "15:30"}
    assert hosts[0].output.split() == [
        "engine=Petals",
        f"option.model_id={SMOLLM2}",
        f"option.initial_peers={LOOPBACK_PEER}",
        "option.dht_prefix=SmolLM2-135M-Instruct-hf",
    ]


def test_four_overlapping_requests_get_the_tokens_of_the_local_back_end(server):
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        first = server.stream(PROMPTS[0], LENGTH, PETALS).read(2)
        streams = [first, *pool.map(lambda prompt: server.stream(prompt, LENGTH, PETALS), PROMPTS[1:])]
        assert server.workers()[0]["jobs"] == len(PROMPTS)
    for prompt, stream in zip(PROMPTS, streams, strict=True):
        local = server.stream(prompt, LENGTH, LOCAL)
        assert ids_of(stream) == ids_of(local)
        assert stream.records[-1]["generated_text"] == local.records[-1]["generated_text"]


def test_chat_uses_the_models_template_and_ends_with_no_special_token(server):
    def chat(model):
        document = {"model": model, "messages": [{"role": "user", "content": "What is the capital of France?"}]}
        reply = server.post(document | {"temperature": 0, "stop": ["."]}, "/v1/chat/completions").json()
        return reply["choices"], reply["usage"]["prompt_tokens"]

    choices, prompt_tokens = chat("m")
    assert (choices, prompt_tokens) == chat("local")
    assert choices[0]["message"]["content"] == "The capital of France is Paris"


def test_a_constraint_holds_in_petals_own_environment(server):
    petals, local = (
        server.generate("Its code is ", 16, path, guided_regex=r"[A-Z]{2}-\d{3}") for path in (PETALS, LOCAL)
    )
    assert petals == local
    assert re.fullmatch(r"[A-Z]{2}-\d{3}", petals)


def test_a_full_cache_is_a_queue_and_a_hang_up_makes_room(server):
    hog = server.stream(PROMPTS[0], CACHE_TOKENS, PETALS, ignore_eos_token=True).read(1)
    before = server.metric("preemptions_total")
    with ThreadPoolExecutor(2) as pool:
        waiting = [pool.submit(server.stream, prompt, 6, PETALS) for prompt in PROMPTS[:2]]
        server.wait_for_metric("preemptions_total", before + 2)
        hog.read(3).reply.close()
        assert [ids_of(one.result()) for one in waiting] == [expected(server, prompt, 6) for prompt in PROMPTS[:2]]
    too_long = server.post(body("word " * CACHE_TOKENS), PETALS)
    assert f"context holds {CACHE_TOKENS}" in too_long.text


def test_killing_a_server_that_has_a_spare_leaves_the_streams_identical(site, hosts, server):
    hosts.append(site.swarm("join", SMOLLM2, "--blocks", "15:30").ready())
    victim = family_of(hosts[0].pids["15:30"])
    # Sessions are spread over the servers, so some of these are on the victim.
    streams = [server.stream(prompt, LENGTH, PETALS) for prompt in PROMPTS[:3]]
    streams[-1].read(2)
    victim[0].kill()
    assert [ids_of(stream) for stream in streams] == [expected(server, prompt) for prompt in PROMPTS[:3]]
    assert "Rerouting: server " in server.log
    assert "gave no answer" not in server.log  # No step sat out its request_timeout.
    assert "the server of blocks 15:30 was killed by SIGKILL" in hosts[0].log
    wait_for_end(victim)


def test_killing_one_that_has_none_gives_a_bounded_error_until_another_joins(site, hosts, server):
    stream = server.stream(PROMPTS[0], 400, PETALS, ignore_eos_token=True).read(2)
    os.kill(hosts[1].pids["15:30"], signal.SIGKILL)
    status = site.swarm("status")
    assert f"gave up after 8 s (option.route_timeout): {MISSING}" in json.dumps(stream.read().records[-1])
    assert server.describe()["status"] == "Unhealthy"
    assert server.describe()["error"].startswith(f"{MISSING}; server ")
    assert hosts[1].process.wait(TIMEOUT) == 1

    hosts.append(site.swarm("join", SMOLLM2))
    assert status.process.wait(TIMEOUT) == 1
    assert "SmolLM2-135M-Instruct-hf: 30 blocks, no server holds 15:30" in status.output
    assert ["0:15", "online"] in [line.split()[:2] for line in status.output.splitlines()]
    assert hosts[2].ready().pids.keys() == {"15:30"}
    serves_again(server)


def test_nothing_reaches_out_and_nothing_is_noisy(hosts, server):
    roots = [server.workers()[0]["pid"], hosts[0].process.pid, hosts[-1].process.pid]
    processes = [process for root in roots for process in family_of(root) if process.status() != psutil.STATUS_ZOMBIE]
    daemons = [process.cmdline() for process in processes if process.name() == "p2pd"]
    assert len(daemons) == 4  # the client's, the bootstrap peer's and two servers'
    assert all({"-natPortMap=0", "-autonat=0", "-relay=0", "-autoRelay=0"} <= set(flags) for flags in daemons)
    assert all("-noListenAddrs=1" in flags or "-hostAddrs=/ip4/127.0.0.1/" in str(flags) for flags in daemons)
    for word in ("hivemind", "[INFO]", "[WARN]", "Warning:", "petals.dev", "bitsandbytes", "terms of use"):
        assert word not in server.log


def test_the_client_finds_a_swarm_that_was_started_again(site, hosts, server):
    for host in hosts:
        host.stop()
    wait_until(lambda: "blocks 0:30" in server.describe().get("error", ""), "the swarm to be missed")
    hosts[:] = [site.swarm(*UP).ready()]
    serves_again(server)


def test_no_daemon_outlives_its_worker(server):
    family = family_of(server.workers()[0]["pid"])
    assert "p2pd" in [process.name() for process in family]
    server.process.kill()
    family[0].kill()
    wait_for_end(family)


def test_checkpoints_saved_by_todays_transformers_give_its_tokens(site, hosts, tmp_path):
    joined = []
    for kind, options in TINY.items():
        settings = {
            "option.rolling_batch": "petals",
            "option.initial_peers": LOOPBACK_PEER,
            "option.output_formatter": "jsonlines",
        }
        settings["option.chat_template"] = "{{ messages[0].content }}"
        folder = write_properties(tmp_path / f"models/{kind}/serving.properties", settings)
        save_tiny(
            folder,
            kind.removesuffix("_gelu"),
            options,
            tokenizer=checkpoints.sentencepiece_tokenizer(folder) if kind == "llama" else None,
        )
        if kind == "llama":
            transformers_model(folder).save_pretrained(tmp_path / "shards", max_shard_size="50KB")
            (folder / "model.safetensors").unlink()
            for file in (tmp_path / "shards").glob("model*"):
                file.rename(folder / file.name)
        joined.append(site.swarm("join", folder, "--blocks", "0:2"))
    gguf = gguf_files.tiny_model("qwen3_moe")
    folder = write_properties(tmp_path / "models/gguf/serving.properties", settings)
    gguf_files.write(folder / "m.gguf", *gguf_files.convert(gguf))
    joined.append(site.swarm("join", folder, "--blocks", "0:2"))
    for command in joined:
        command.ready()
    with SwarmClient(site, tmp_path) as server:
        server.ready()
        tokens = ids_of(server.stream(CORPUS[0], LENGTH, "/predictions/gguf"))
        assert_greedy(gguf, checkpoints.byte_level_tokenizer().encode(CORPUS[0]), tokens, LENGTH)
        for kind in TINY:
            folder, text = tmp_path / "models" / kind, " ".join(CORPUS)
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
            tokens = ids_of(server.stream(text, LENGTH, f"/predictions/{kind}"))
            assert_greedy(transformers_model(folder), tokenizer.encode(text), tokens, LENGTH)
            chat = {"model": kind, "messages": [{"role": "user", "content": text}], "max_tokens": 1}
            usage = server.post(chat, "/v1/chat/completions").json()["usage"]
            assert usage["prompt_tokens"] == len(tokenizer.encode(text, add_special_tokens=False))
