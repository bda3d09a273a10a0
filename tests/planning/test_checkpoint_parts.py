"""What a plan takes from a checkpoint besides its verdict: the adapters in it, and the memory that it will need."""

import fcntl
import json
import os
import signal

import pytest

from rollserve.config.server import load_server_config
from rollserve.models.adapters import registrations_at_startup
from rollserve.models.store import locate
from rollserve.planning.placement import Device, Machine, ParallelConfig
from rollserve.planning.planner import Planner
from rollserve_engine.metadata.quantization import int4
from tests.artifacts.conftest import aws, bucket, cache, moto_url  # noqa: F401
from tests.support.origins import CHECKPOINT, safetensors, write_files, zip_of
from tests.support.server import wait_until

LORA = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["q_proj"]}


def adapter(name, weights=None):
    files = {"adapter_config.json": json.dumps(LORA), "adapter_model.safetensors": weights or safetensors()}
    return {f"adapters/{name}/{file}": text for file, text in files.items()}


def planner(directory):
    return Planner(locate(str(directory), directory), directory, load_server_config(None, [], {}), Machine(2, 0))


@pytest.mark.parametrize("source", ["s3", "w.zip", "w"])
def test_the_adapters_in_a_model_id_are_registered(tmp_path, request, source):
    files = CHECKPOINT | adapter("inner") | adapter("both") | {"adapters/__MACOSX/._inner": ""}
    model_id = request.getfixturevalue("bucket").put("llama/", files) if source == "s3" else source
    settings = {"serving.properties": f"option.model_id={model_id}\noption.enable_lora=true"}
    directory = write_files(tmp_path / "m", settings | adapter("both") | {"w.zip": zip_of(files)})
    write_files(directory / "w", files)
    spec = planner(directory).prepare(lambda progress: None)
    found = {entry.name: entry.folder for entry in registrations_at_startup(spec, lambda progress: None)}
    assert found == {"both": directory / "adapters/both", "inner": spec.path / "adapters/inner"}


def test_check_sees_the_adapters_in_a_model_id(tmp_path):
    write_files(tmp_path, {"serving.properties": "option.model_id=w\noption.enable_lora=true"})
    write_files(tmp_path / "w", CHECKPOINT | adapter("a", "version https://git-lfs.github.com/spec/v1\n"))
    assert "adapter_model.safetensors is a Git LFS pointer" in planner(tmp_path).check().findings[0].problem


@pytest.mark.parametrize(
    ("lines", "on_gpu", "bytes_per_weight"),
    [
        ("", False, 2),
        ("option.quantize=int8", False, 1),
        ("option.quantize=awq", False, int4.BITS_PER_WEIGHT / 8),
        ("option.quantize=int8", True, 8.5 / 8),
        ("option.quantize=int4\noption.runner=fallback", True, 2),
        ("option.dtype=fp32", False, 4),
        ("option.rolling_batch=disable", False, 4),
        ("option.rolling_batch=disable\noption.quantize=int8", False, 4),
        ("option.rolling_batch=disable\noption.dtype=bf16", False, 2),
        ("option.rolling_batch=disable", True, 2),
    ],
)
def test_memory_is_estimated_for_the_precision_that_is_loaded(tmp_path, lines, on_gpu, bytes_per_weight):
    count = 1_000_000
    header = json.dumps({"w": {"dtype": "BF16", "shape": [1, count], "data_offsets": [0, 2 * count]}}).encode()
    weights = len(header).to_bytes(8, "little") + header + bytes(2 * count)
    config = '{"model_type": "llama", "torch_dtype": "float32"}'  # as it often wrongly says
    write_files(
        tmp_path, CHECKPOINT | {"config.json": config, "model.safetensors": weights, "serving.properties": lines}
    )
    spec = planner(tmp_path).prepare(lambda progress: None)
    need = spec.memory.footprint(spec.settings, Device((0,) * on_gpu), ParallelConfig())
    assert need.weights == pytest.approx(bytes_per_weight * count, abs=1000)


def test_a_start_clears_the_copies_of_killed_servers_and_no_others(start, tmp_path, cache):  # noqa: F811
    copies = cache.with_name("adapters")
    settings = {"serving.properties": "option.enable_lora=true\nminWorkers=0"}
    model = write_files(tmp_path / "lora", CHECKPOINT | adapter("a") | settings)
    killed = start("-m", str(model))
    (stale,) = wait_until(lambda: list(copies.rglob("adapter_model.safetensors")), "the adapter's copy")
    killed.process.send_signal(signal.SIGKILL)
    killed.process.wait()
    write_files(copies, {"server-ended/a/weights": "", "server-running/a/weights": ""})  # of version 0.1.0
    running = os.open(copies / "server-running", os.O_RDONLY)
    fcntl.flock(running, fcntl.LOCK_EX)
    start().ready()
    wait_until(lambda: not (stale.exists() or (copies / "server-ended").exists()), "the copies to go")
    assert (copies / "server-running/a/weights").exists()
    os.close(running)
