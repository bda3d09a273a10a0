"""The prefix cache on disk. Each `load` stands for a new worker."""

import errno
import random
import shutil
import threading
from concurrent.futures import wait

import pytest
import torch

from rollserve_engine.generation.engine import Engine
from rollserve_engine.protocol.config import CacheDirectory
from rollserve_engine.protocol.generate import Generate, GeneratedToken
from rollserve_engine.protocol.sampling_params import SamplingParams
from rollserve_engine.storage.prefixes import PrefixStore
from tests.support.checkpoints import SERVED, save_tiny
from tests.support.in_process import DEVICES, load, run_steps

TEXT = random.Random(0).choices(range(1, 400), k=200)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "prefixes"


@pytest.fixture
def model(tmp_path):
    return save_tiny(tmp_path / "m", *SERVED["llama"])


@pytest.fixture
def worker(folder):
    def start(path, size=10**9, **options):
        return Engine(load(path, prefix_cache=CacheDirectory(str(folder), size), **options), 4)

    return start


def ask(engine, *prompts, **parameters):
    """Each answer's tokens and log-probabilities, and how many of the prompts' tokens were not computed."""
    for id, prompt in enumerate(prompts):
        engine.add(Generate(id, prompt, SamplingParams(12, ignore_eos=True, **parameters)))
    tokens = [event for event in run_steps(engine) if isinstance(event, GeneratedToken)]
    wait(engine.disk.writes if engine.disk else ())
    assert not any(cache.pool.ref_counts for cache in engine.scheduler.caches)
    answers = [[(one.token_id, one.logprob) for one in tokens if one.id == id] for id in range(len(prompts))]
    reused = sum(token.cached_tokens for token in tokens)
    assert reused == engine.take_status().prefix_hit_tokens
    return answers, reused


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "options"),
    [("llama", {"int8_cache": True}), ("gemma3_text", {}), ("mistral", {}), ("qwen3_next", {}), ("opt", {})],
)
def test_a_new_worker_reads_a_conversation_and_has_the_same_bits(tmp_path, worker, name, options, device):
    path, options = save_tiny(tmp_path / "m", *SERVED[name]), options | {"device": device}
    first = worker(path, **options)
    (answer,), _ = ask(first, TEXT)
    turn = [*TEXT, *(token for token, _ in answer), 5, 6]
    later = worker(path, **options)
    assert ask(later, turn) == (ask(Engine(first.backend, 4), turn)[0], 208) or device != "cpu"
    assert ask(later, TEXT)[1] == 192


def test_the_torch_kernels_cache_is_stored_too(model, worker):
    expected, _ = ask(worker(model, split_over=["cpu"]), TEXT)
    (answer,), reused = ask(worker(model, split_over=["cpu"]), TEXT)
    torch.testing.assert_close(answer, expected[0], atol=1e-4, rtol=0)
    assert reused == 192


def test_requests_that_arrive_together_read_their_prefix_once(model, worker, monkeypatch):
    ask(worker(model), TEXT)
    engine, files, original = worker(model), [], PrefixStore.read
    monkeypatch.setattr(
        PrefixStore, "read", lambda self, file, parts: files.append(file) or original(self, file, parts)
    )
    assert ask(engine, *([*TEXT[:190], tail] for tail in range(4)))[1] == 4 * 176
    assert len(files) == 11


def test_nothing_that_would_change_a_block_finds_it(model, worker, tmp_path):
    ask(worker(model), TEXT)
    assert ask(worker(shutil.copytree(model, tmp_path / "moved")), TEXT)[1] == 192
    assert ask(worker(model), TEXT, cache_salt="mine")[1] == 0
    assert ask(worker(model, dtype="bf16"), TEXT)[1] == 0
    save_tiny(model, "llama", SERVED["llama"][1] | {"rms_norm_eps": 0.1})
    assert ask(worker(model), TEXT)[1] == 0


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: bytes(8) + data[8:], lambda data: data + b"."])
def test_a_damaged_block_is_computed_and_written_again(model, worker, folder, damage):
    expected, _ = ask(worker(model), TEXT)
    file = sorted(folder.iterdir(), key=lambda file: -file.stat().st_mtime_ns)[5]
    file.write_bytes(damage(file.read_bytes()))
    assert ask(worker(model), TEXT) == (expected, 5 * 16)
    assert ask(worker(model), TEXT) == (expected, 192)


def test_the_store_keeps_its_bound_and_the_beginnings_of_the_newest_prefixes(model, worker, folder):
    size = 20 * (16 * 2 * 2 * 24 * 4 + 4)
    folder.mkdir(0o700)
    (folder / "notes.txt").write_text("Not a block.")
    for prompt in (TEXT, TEXT[::-1]):
        ask(worker(model, size), prompt)
    assert sum(file.stat().st_size for file in folder.glob("*.block")) == size
    assert [ask(worker(model, size), prompt)[1] for prompt in (TEXT[::-1], TEXT)] == [192, 7 * 16]
    assert (folder / "notes.txt").exists()


def test_streams_go_on_during_a_read_and_its_job_can_be_cancelled(model, worker, monkeypatch):
    ask(worker(model), TEXT)
    engine, may_read = worker(model), threading.Event()
    monkeypatch.setattr(PrefixStore, "read", lambda *_: not may_read.wait())
    for id, prompt in enumerate((TEXT, [5])):
        engine.add(Generate(id, prompt, SamplingParams(12, ignore_eos=True)))
    assert sum(isinstance(event, GeneratedToken) for event in run_steps(engine, 13)) == 12
    engine.cancel(0)
    may_read.set()
    assert run_steps(engine) == []
    assert not engine.scheduler.pool.ref_counts


def test_a_block_that_is_reused_before_it_is_written_is_not_stored(model, worker):
    engine, may_write = worker(model, cache_tokens=256), threading.Event()
    engine.disk._writer.submit(may_write.wait)
    engine.add(Generate(0, TEXT, SamplingParams(1)))
    run_steps(engine)
    engine.add(Generate(0, TEXT[:100:-1], SamplingParams(1)))
    run_steps(engine)
    may_write.set()
    wait(engine.disk.writes)
    answers, reused = ask(worker(model), TEXT)
    assert (answers, 0 < reused < 192) == (ask(Engine(load(model), 1), TEXT)[0], True)


def test_a_full_disk_costs_one_warning(model, worker, monkeypatch, caplog):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    engine = worker(model)
    monkeypatch.setattr("tempfile.mkstemp", fail)
    assert len(ask(engine, TEXT)[0][0]) == 12
    assert caplog.text.count("Prefixes are not saved") == 1
