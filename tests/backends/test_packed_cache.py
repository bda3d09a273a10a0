"""The packed cache, in this process: whatever state it is in, a load ends with the right weights."""

import errno
import json
import logging
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import safetensors.torch
import torch

from rollserve_engine.backends.huggingface import cached_load, first_load
from rollserve_engine.kernels.cpu.jit import compiler
from rollserve_engine.kernels.cpu.jit.object_cache import OBJECT_CACHE
from rollserve_engine.protocol.config import CacheDirectory
from rollserve_engine.storage import packed
from tests.support import gguf_files
from tests.support.checkpoints import FUSED, SERVED, save_tiny, transformers_model
from tests.support.in_process import load, logits_of
from tests.support.vision import save_vision_language

IDS = list(range(5, 45))


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(OBJECT_CACHE, "folder", None)
    return tmp_path / "cache"


@pytest.fixture
def packings(monkeypatch):
    """The models that were loaded from their checkpoint."""
    paths, original = [], first_load.load_checkpoint
    monkeypatch.setattr(first_load, "load_checkpoint", lambda *how: paths.append(how[1].model_path) or original(*how))
    return paths


@pytest.fixture
def cached(root):
    return lambda path, size=10**9, **options: load(path, packed_cache=CacheDirectory(str(root), size), **options)


@pytest.fixture
def model(tmp_path):
    return save_tiny(tmp_path / "m", *SERVED["llama"])


def assert_right(backend, path):
    torch.testing.assert_close(
        logits_of(backend, IDS), transformers_model(path)(torch.tensor([IDS])).logits[0], atol=1e-3, rtol=0
    )


def models_in(root):
    return [entry for entry in packed.entries_in(root) if entry.source != "rollserve"]


QUICK = {"llama": {}, "gpt2": {"int8": True}, "gemma4_text": {"int4": True}, "qwen3_next": {"int8_cache": True}}
CASES = [*QUICK.items(), *(pytest.param(name, {}, marks=pytest.mark.slow) for name in FUSED if name not in QUICK)]


@pytest.mark.parametrize(("name", "options"), CASES)
def test_a_second_load_packs_nothing_and_has_the_same_bits(tmp_path, cached, packings, name, options):
    path = save_tiny(tmp_path / "m", *FUSED[name], dtype=torch.bfloat16)
    plain, first, second = load(path, **options), cached(path, **options), cached(path, prefill_tokens=9, **options)
    assert len(packings) == 2
    assert first.mapped_from == second.mapped_from != ""
    assert (second.description, second.eos_token_ids) == (plain.description, plain.eos_token_ids)
    assert torch.equal(logits_of(second, IDS), logits_of(plain, IDS))


def test_a_gguf_file_and_a_vision_language_model_are_mapped_too(tmp_path, model, cached, packings):
    gguf_files.write(file := tmp_path / "m.gguf", *gguf_files.convert(transformers_model(model).requires_grad_(False)))
    save_vision_language(tmp_path / "vision", "qwen3_vl")
    for path in (file, tmp_path / "vision"):
        assert torch.equal(logits_of(cached(path), IDS), logits_of(backend := cached(path), IDS))
    assert backend.images
    assert len(packings) == 2


def test_a_second_load_imports_no_transformers_and_compiles_nothing(model, root):
    code = f"""
import sys
from rollserve_engine.kernels.cpu.jit import compiler
from rollserve_engine.protocol.config import CacheDirectory
from tests.support.in_process import load, logits_of
compiled, original = [], compiler._compile
compiler._compile = lambda *how: compiled.append(1) or original(*how)
backend = load({str(model)!r}, packed_cache=CacheDirectory({str(root)!r}, 10**9))
print(bool(compiled), "transformers" in sys.modules, logits_of(backend, backend.tokenizer.encode("the dog")).sum())
"""
    first, second = (subprocess.check_output([sys.executable, "-c", code], text=True).split() for _ in range(2))
    assert (first[:2], second) == (["True", "True"], ["False", "False", first[2]])


def change_one_number(model):
    """In place, far from any sample, and with the file's time put back."""
    file = model / "model.safetensors"
    before, tensors = file.stat(), safetensors.torch.load(file.read_bytes())
    tensors["model.norm.weight"][7] += 1
    file.write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def change_config(model):
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))


@pytest.mark.parametrize("change", [change_one_number, change_config])
def test_a_changed_checkpoint_replaces_its_entry_under_a_running_worker(model, root, cached, packings, change):
    before = logits_of(running := cached(model), IDS)
    change(model)
    assert_right(cached(model), model)
    assert (len(packings), len(list(root.glob("*/v-*")))) == (2, 1)
    assert torch.equal(logits_of(running, IDS), before)


def test_a_copy_with_whole_seconds_is_the_same_checkpoint(model, cached, packings):
    cached(model)
    shutil.copytree(model.rename(model.with_name("old")), model)
    for file in model.iterdir():
        os.utime(file, (0, int(file.stat().st_mtime)))
    (model / "serving.properties").write_text("minWorkers=2")
    cached(model)
    assert len(packings) == 1


def test_another_release_processor_or_precision_has_its_own_entry(model, root, cached, monkeypatch):
    target = replace(cached_load.host_target(), cpu="another")
    cached(model)
    assert "bfloat16" in cached(model, dtype="bf16").description
    monkeypatch.setattr(cached_load, "software_digest", lambda: "next")
    cached(model)
    monkeypatch.setattr(cached_load, "host_target", lambda: target)
    assert_right(cached(model), model)
    assert len(models_in(root)) == 4


def flip(file):
    with file.open("r+b") as opened:
        opened.seek(100)
        byte = opened.read(1)[0]
        opened.seek(100)
        opened.write(bytes([byte ^ 1]))


@pytest.mark.parametrize("damage", [flip, lambda file: os.truncate(file, 50), os.remove], ids=["bit", "cut", "lost"])
@pytest.mark.parametrize("name", ["files/tensors", "files/index"])
def test_a_damaged_entry_is_made_again(model, root, cached, packings, damage, name):
    cached(model)
    damage(next(root.glob(f"*/v-*/{name}")))
    assert_right(cached(model), model)
    assert cached(model).mapped_from
    assert len(packings) == 2


def test_a_damaged_kernel_is_compiled_again(root, monkeypatch):
    cached_load.cache_kernels(CacheDirectory(str(root), 1))
    OBJECT_CACHE.write("key", compiled := compiler.Compiled(b"code" * 100, {"x": "q"}))
    assert OBJECT_CACHE.read("key") == compiled
    flip(OBJECT_CACHE._file("key"))
    assert OBJECT_CACHE.read("key") is None


def test_the_least_recently_used_entry_makes_room_unless_it_is_in_use(tmp_path, model, root, cached, caplog):
    second, third, fourth = (shutil.copytree(model, tmp_path / name) for name in "bcd")
    for path in (model, second, model):
        cached(path, 5_500_000)._model.leases[0].close()
    running = [cached(third, 5_500_000)]
    assert [entry.source for entry in models_in(root)] == [str(model), str(third)]
    running.append(cached(model, 5_500_000))
    assert_right(backend := cached(fourth, 5_500_000), fourth)
    assert (backend.mapped_from, "packed_cache_size_mb leaves no room for 2 MB" in caplog.text) == ("", True)


def test_a_disk_that_fills_up_leaves_nothing_behind(model, root, cached, monkeypatch, caplog):
    def fail(self, file, progress):
        file.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("rollserve_engine.runners.packed_cache.tensor_file.TensorFileWriter.write", fail)
    assert_right(cached(model), model)
    assert "not cached, so every load packs them again: [Errno 28]" in caplog.text
    assert not list(root.rglob("tensors"))


@pytest.mark.parametrize("spoil", [lambda root: root.write_text("a file"), lambda root: None], ids=["file", "open"])
def test_a_cache_that_cannot_be_used_or_trusted_is_passed_over(model, root, cached, caplog, spoil):
    spoil(root)
    if not root.exists():
        assert os.stat(os.path.dirname(os.path.dirname(cached(model).mapped_from))).st_mode & 0o777 == 0o700
        models_in(root)[0].folder.chmod(0o777)
    assert_right(backend := cached(model), model)
    assert (backend.mapped_from, "The packed cache is not used" in caplog.text) == ("", True)


def test_a_later_load_repeats_what_the_first_one_said(model, cached, caplog):
    (model / "generation_config.json").write_text('{"num_beams": 4}')
    with caplog.at_level(logging.INFO, "rollserve_engine"):
        cached(model), cached(model)
    assert caplog.text.count("num_beams are not applied") == 2
