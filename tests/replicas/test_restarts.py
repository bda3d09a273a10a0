"""A real model under a real server: the packed cache, the spare process and the prefix cache on disk."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.checkpoints import CORPUS, SERVED, save_tiny
from tests.support.server import is_gone, wait_until, write_properties

PROMPT = " ".join(CORPUS * 2)


def rollserve(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "rollserve", *map(str, arguments)], capture_output=True, text=True, check=True
    ).stdout


def save_model(home, settings):
    directory = write_properties(home / "models/m/serving.properties", settings)
    return save_tiny(directory, "llama", SERVED["llama"][1] | {"max_position_embeddings": 1024})


def spares(server):
    workers = {worker["pid"] for worker in server.workers()}
    return [child.pid for child in psutil.Process(server.process.pid).children() if child.pid not in workers]


def test_a_prepared_model_starts_without_transformers_and_a_spare_replaces_its_worker(start, tmp_path):
    settings = {"packed_cache_dir": tmp_path / "packed", "prefix_cache_dir": "prefixes"}
    directory, file = (
        save_model(tmp_path, {}),
        write_properties(tmp_path / "own/c.properties", settings) / "c.properties",
    )
    assert f"packed: {tmp_path}/packed/m-" in rollserve("prepare", "-f", file, directory)

    server = start(settings=settings).ready()
    expected, (worker,) = server.generate(PROMPT), server.workers()
    (spare,) = wait_until(lambda: spares(server))
    wait_until(lambda: len(list(tmp_path.glob("prefixes/[!t]*"))) >= 8)
    os.kill(worker["pid"], signal.SIGKILL)
    assert server.generate(PROMPT) == expected
    assert [worker["pid"] for worker in server.workers()] == [spare]
    assert server.metric("prefix_hit_tokens_total") >= 8 * 16
    assert "importing transformers" not in server.log

    assert f"in use            {directory} (float32 weights)" in rollserve("cache", "-f", file)
    assert rollserve("cache", "clear", "models/m", "-f", file).startswith("kept")
    (spare,) = wait_until(lambda: spares(server))
    server.process.kill()
    wait_until(lambda: is_gone(spare))
    wait_until(lambda: " holds 0 of " in rollserve("cache", "clear", "-f", file))
    assert not list((tmp_path / "packed").iterdir())


@pytest.mark.slow
def test_two_workers_that_start_together_pack_once_and_share_the_file(start, tmp_path):
    save_model(tmp_path, {"minWorkers": 2})
    server = start(settings={"packed_cache_dir": "packed", "spare_process": "false"}).ready()
    (tensors,) = tmp_path.glob("packed/*/v-*/files/tensors")
    for worker in server.workers():
        assert str(tensors) in [mapping.path for mapping in psutil.Process(worker["pid"]).memory_maps()]
    assert (server.log.count("importing transformers"), spares(server)) == (1, [])


@pytest.mark.slow
def test_a_read_only_cache_is_used_as_it_is_and_an_empty_one_is_passed_over(start, tmp_path):
    directory, packed = save_model(tmp_path, {}), tmp_path / "packed"
    rollserve(
        "prepare",
        "-f",
        write_properties(tmp_path / "c.properties", {"packed_cache_dir": packed}) / "c.properties",
        directory,
    )
    script = f'mount --bind -o ro {packed} {packed} && exec "$@"'
    command = ("unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", sys.executable, "-m", "rollserve")
    prepared = start(settings={"packed_cache_dir": packed}, command=command).ready()
    expected = prepared.generate(PROMPT)
    assert "importing transformers" not in prepared.log
    assert "WARNING" not in prepared.log

    empty = start(settings={"packed_cache_dir": packed / "empty"}, command=command).ready()
    assert empty.generate(PROMPT) == expected
    assert "The packed cache is not used, so every load packs the weights again: [Errno 30]" in empty.log
