"""Real DeepSpeed ranks on the CPU, behind the real server."""

import os
import re
import signal
import subprocess
import sys

import peft
import psutil
import pytest
import torch
import transformers

from tests.api.test_images import chat
from tests.backends.test_served_parity import CRAMPED, check_parity
from tests.support import checkpoints
from tests.support.checkpoints import SERVED, SMOLLM2, assert_greedy, save_adapter, save_tiny, transformers_model
from tests.support.server import REPOSITORY, TIMEOUT, Stream, is_gone, text_of, wait_until, write_properties
from tests.support.vision import image_part, picture, save_vision_language

TWO_RANKS = {"engine": "DeepSpeed", "option.tensor_parallel_degree": 2}
SERVED_SHARDED = ("qwen2", "gpt_bigcode", "qwen3_next", "opt")

REPORT = {"option.max_rolling_batch_size": 32}
METRICS = {"gpu.minWorkers": 1, "gpu.maxWorkers": 1, "log_model_metric": "true", "metrics_aggregation": 10}
LMI_DIST = {"engine": "MPI", "option.rolling_batch": "lmi-dist", "option.enable_streaming": "true"}
# The settings with which DJL Serving gave "Read chunk timeout", or the whole text at once (its report 1352).
NEVER_STREAMED = [
    METRICS
    | {
        "engine": "Python",
        "option.entryPoint": "djl_python.deepspeed",
        "option.rolling_batch": "deepspeed",
        "option.enable_streaming": "deepspeed",
    },
    METRICS | LMI_DIST | {"option.entryPoint": "djl_python.deepspeed"},
    METRICS | LMI_DIST | {"option.entryPoint": "djl_python.huggingface"},
    {"engine": "MPI", "option.rolling_batch": "auto", "option.output_formatter": "jsonlines"},
]


def tiny_model(tmp_path, name, properties, **options):
    model_type, shape = SERVED[name]
    return save_tiny(
        write_properties(tmp_path / "models/m/serving.properties", properties), model_type, shape | options
    )


def ranks_of(server):
    (worker,) = wait_until(lambda: server.workers(status="READY"))
    return [psutil.Process(rank["pid"]) for rank in worker.get("ranks", [worker])]


@pytest.mark.parametrize("name", ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in SERVED_SHARDED)])
def test_two_ranks_give_the_tokens_of_one_process(start, tmp_path, name):
    directory = tiny_model(tmp_path, name, CRAMPED | TWO_RANKS)
    server = start().ready()
    assert f"DeepSpeed on 2 rank(s), {'fused' if name in checkpoints.FUSED else 'flat'} runner" in server.log
    assert "The ranks exchange their sums through shared memory" in server.log
    first, second = (
        {cpu for one in rank.threads() for cpu in os.sched_getaffinity(one.id)} for rank in ranks_of(server)
    )
    assert not first & second
    check_parity(server, directory)


@pytest.mark.slow
def test_smollm2_with_its_uneven_heads(start, tmp_path):
    write_properties(tmp_path / "models/m/serving.properties", CRAMPED | TWO_RANKS | {"option.model_id": SMOLLM2})
    server = start().ready()
    assert "DeepSpeed on 2 rank(s), fused runner" in server.log
    check_parity(server, checkpoints.from_hub(SMOLLM2))


@pytest.mark.slow
def test_the_example_serves_in_16_bits(start):
    server = start("-s", REPOSITORY / "examples/deepspeed").ready()
    assert re.search(r"DeepSpeed on 2 rank\(s\), fused runner, .* bfloat16 weights", server.log)
    assert server.generate("1, 2, 3, 4,", 2) == " 5"


@pytest.mark.slow
def test_prepare_packs_each_share_and_the_server_maps_them(start, tmp_path):
    directory, variables = (
        tiny_model(tmp_path, "llama", TWO_RANKS),
        {"SERVING_PACKED_CACHE_DIR": str(tmp_path / "packed")},
    )
    command = [sys.executable, "-m", "rollserve", "prepare", directory]
    subprocess.run(command, env=os.environ | variables, check=True, timeout=TIMEOUT)
    prepared = {str(file): file.stat().st_mtime_ns for file in (tmp_path / "packed").rglob("tensors")}
    ranks = ranks_of(start(variables=variables).ready())
    mapped = [part.path for rank in ranks for part in rank.memory_maps() if part.path.endswith("/tensors")]
    assert len(mapped) == 2
    assert {path: os.stat(path).st_mtime_ns for path in mapped} == prepared


@pytest.mark.slow
def test_an_image_under_an_adapter_of_the_tower_fails_alone(start, tmp_path):
    directory = write_properties(tmp_path / "models/m/serving.properties", TWO_RANKS | {"option.enable_lora": "true"})
    model = save_vision_language(directory, "gemma3")
    save_adapter(
        directory / "adapters/both", model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    )
    server = start().ready()
    ranks, path = ranks_of(server), "/v1/chat/completions"
    assert "changes the vision tower" in server.post(chat(image_part(picture(1)), adapters="both"), path).text
    for document in (chat(image_part(picture(1))), chat("Hello", adapters="both")):
        assert server.post(document, path).status_code == 200
    assert ranks_of(server) == ranks


@pytest.mark.slow
def test_a_float16_checkpoint_is_sharded_as_it_is(start, tmp_path):
    directory = save_tiny(
        write_properties(tmp_path / "models/m/serving.properties", TWO_RANKS), *SERVED["qwen2"], torch.float16
    )
    server = start().ready()
    assert ", float16 weights" in server.log
    tokens = [line["token"]["id"] for line in server.stream("The quick", 4).read().records]
    assert_greedy(
        transformers_model(directory),
        transformers.AutoTokenizer.from_pretrained(directory).encode("The quick"),
        tokens,
        4,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    [(1, signal.SIGKILL), (0, signal.SIGKILL), (1, signal.SIGSTOP)],
    ids=["rank 1 killed", "rank 0 killed", "rank 1 frozen"],
)
def test_a_lost_rank_takes_its_group_down_and_the_stream_resumes(start, tmp_path, fault):
    rank, number = fault
    tiny_model(tmp_path, "llama", TWO_RANKS | {"option.predict_timeout": 5}, max_position_embeddings=2048)
    server = start().ready()
    ranks, options = ranks_of(server), {"temperature": 0.8, "seed": 3, "ignore_eos": True}
    stream = server.stream("The quick", 600, **options).read(3)
    os.kill(ranks[rank].pid, number)
    lines = stream.read().records
    assert (len(lines), server.metric("resumptions_total")) == (600, 1)
    assert text_of(lines) == server.generate("The quick", 600, **options)
    assert all(is_gone(process.pid) for process in ranks)
    assert (
        f"lost rank {rank}, which was killed by SIGKILL" if number == signal.SIGKILL else "was silent for 5 s"
    ) in server.log


@pytest.mark.slow
def test_an_idle_group_stays_up_listens_on_loopback_and_notices_a_frozen_rank(start, tmp_path):
    tiny_model(tmp_path, "llama", TWO_RANKS | {"option.predict_timeout": 2})
    server = start().ready()
    ranks = ranks_of(server)
    addresses = {entry.laddr.ip for rank in ranks for entry in rank.net_connections("inet")}
    assert addresses
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert psutil.wait_procs(ranks, timeout=5)[0] == []
    # A rank that spun while it waited would always be found running.
    wait_until(lambda: all(rank.status() == psutil.STATUS_SLEEPING for rank in ranks))
    assert server.post({"inputs": "The"}).status_code == 200
    ranks[1].suspend()
    wait_until(lambda: all(is_gone(rank.pid) for rank in ranks))


@pytest.mark.slow
@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.parametrize("settings", NEVER_STREAMED, ids=range(4))
def test_starcoder_streams_under_the_settings_that_did_not(start, tmp_path, settings, degree):
    properties = REPORT | settings | {"option.tensor_parallel_degree": degree}
    directory = tiny_model(tmp_path, "gpt_bigcode", properties, max_position_embeddings=512, eos_token_id=399)
    server = start().ready()
    named = settings.get("option.entryPoint") == "djl_python.deepspeed"
    assert (len(ranks_of(server)), "DeepSpeed on" in server.log) == (degree if named else 1, named)

    document = {
        "inputs": ["The quick"],
        "parameters": {"max_new_tokens": 400, "temperature": 0.1, "top_k": 1, "top_p": 0.9},
    }
    stream = Stream(server.client, "/invocations", document).read(1)
    assert server.metric("generated_tokens_total") < 400
    tokens = [line["token"]["id"] for line in stream.read().records]
    assert len(tokens) == 400
    assert_greedy(
        transformers_model(directory),
        transformers.AutoTokenizer.from_pretrained(directory).encode("The quick"),
        tokens,
        400,
    )


@pytest.mark.slow
def test_what_autotp_cannot_shard_runs_in_one_process(start, tmp_path):
    directory = tiny_model(tmp_path, "gpt2", CRAMPED | TWO_RANKS, activation_function="relu")
    server = start().ready()
    assert "AutoTP cannot shard this gpt2 model" in server.log
    assert len(ranks_of(server)) == 1
    check_parity(server, directory)


@pytest.mark.slow
def test_without_the_extra_a_model_that_needs_autotp_gives_the_install_command(start, tmp_path):
    tiny_model(tmp_path, "opt", TWO_RANKS)
    # To Python, a module that is None is one that cannot be found.
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['deepspeed'] = None")
    server = start(variables={"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])})
    assert server.process.wait(TIMEOUT) == 1
    assert 'pip install ".[deepspeed]"' in server.log
