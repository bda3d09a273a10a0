"""`fetch`, `fetch_for_handler` and `preview`, on what is on this machine."""

import json
import subprocess
import sys

import pytest

from rollserve.artifacts.fetch import fetch, fetch_for_handler, preview
from rollserve.config.settings.model import ModelSettings
from rollserve.errors import LoadFailed
from tests.support.origins import CHECKPOINT, files_in, safetensors, tar_of, write_files, zip_of

LLAMA = {"model_type": "llama"}


def ignore(_):
    pass


def fetched(model_id, directory, **options):
    return fetch(ModelSettings(model_id=model_id), directory, ignore, ignore, **options)


def adapter_of(base):
    return {"adapter_config.json": json.dumps({"base_model_name_or_path": base}), "adapter_model.safetensors": "a"}


@pytest.mark.parametrize("model_id", ["w", "w.zip", "w.tgz", "holder", "outer"])
def test_a_model_id_lies_in_the_model_directory_which_stays_as_it_is(tmp_path, model_id):
    directory = write_files(
        tmp_path / "m",
        {"w.zip": zip_of(CHECKPOINT), "w.tgz": tar_of(CHECKPOINT), "holder/w.zip": zip_of(CHECKPOINT)},
    )
    write_files(directory / "w", CHECKPOINT)
    write_files(directory / "outer/inner", CHECKPOINT)
    directory.chmod(0o555)
    before = {path: path.stat().st_mtime_ns for path in (directory, *directory.rglob("*"))}
    files = fetched(model_id, directory)
    assert (files_in(files.path), files.config, files.weight_bytes) == (CHECKPOINT, LLAMA, len(safetensors()))
    assert {path: path.stat().st_mtime_ns for path in (directory, *directory.rglob("*"))} == before


def test_a_missing_shard_is_named_unless_it_is_not_needed(tmp_path):
    index = {"weight_map": {"head": "model-1.safetensors", "block": "model-2.safetensors"}}
    write_files(
        tmp_path, {"config.json": "{}", "model-1.safetensors": "", "model.safetensors.index.json": json.dumps(index)}
    )
    with pytest.raises(LoadFailed, match=r"lacks 1 of 2 weight files, such as model-2\.safetensors"):
        fetched(None, tmp_path)
    assert fetched(None, tmp_path, needs=lambda name: name == "head").path == tmp_path


def test_an_adapter_brings_its_base(tmp_path):
    base, adapter = write_files(tmp_path / "base", CHECKPOINT), write_files(tmp_path / "lora", adapter_of("../base"))
    files = fetched(None, adapter)
    assert (files.path.resolve(), files.adapter, files.config) == (base, adapter, LLAMA)
    seen = preview(ModelSettings(), adapter)
    assert (seen.adapter, seen.config, seen.problem) == (True, LLAMA, None)

    write_files(adapter, CHECKPOINT)
    assert fetched(None, adapter)[::3] == (adapter, adapter)
    (adapter / "adapter_model.safetensors").unlink()  # as after a merge
    assert fetched(None, adapter)[::3] == (adapter, None)


@pytest.mark.parametrize(
    ("base", "error"),
    [
        (None, "base model is unknown"),
        ("/trained/elsewhere", "base_model_name_or_path in .* there is no directory '/trained/elsewhere'"),
        ("http://127.0.0.1:1/m.zip", "not an http"),
        (".", "has no config.json: it is the adapter's base"),
    ],
)
def test_an_adapter_without_a_usable_base(tmp_path, base, error):
    with pytest.raises(LoadFailed, match=error):
        fetched(None, write_files(tmp_path / "lora", adapter_of(base)))


def test_a_handler_gets_a_local_path_or_is_left_to_itself(tmp_path):
    def path_for(model_id):
        return fetch_for_handler(ModelSettings(model_id=model_id), tmp_path, ignore).path

    write_files(tmp_path, {"w.zip": zip_of({"top/a.onnx": "a"}), "w/b": "b"})
    assert (files_in(path_for("w.zip")), path_for("w")) == ({"a.onnx": "a"}, tmp_path / "w")
    assert {path_for(text) for text in (None, "org/model", "gs://bucket/m.zip", "any text at all")} == {tmp_path}
    for model_id, error in (("djl://zoo/m", "Java model zoo"), ("gone.zip", "no archive")):
        with pytest.raises(LoadFailed, match=error):
            path_for(model_id)


@pytest.mark.parametrize(
    ("model_id", "kind", "config", "problem"),
    [
        (None, "directory", None, "no model is named"),
        ("w", "directory", LLAMA, None),
        ("w.zip", "archive", None, None),
        ("org/uncached", "hub id", None, None),
        ("s3://bucket/key", "s3", None, None),
        ("https://me:secret@127.0.0.1:1/m.zip", "URL", None, None),
        ("broken", "directory", None, "cannot read"),
        ("<s3-path>", None, None, "option.model_id: there is no directory '<s3-path>'"),
        ("a\0b", None, None, "no directory"),
    ],
)
def test_preview(tmp_path, cache, model_id, kind, config, problem):
    write_files(tmp_path / "w", CHECKPOINT)
    write_files(tmp_path, {"w.zip": "", "broken/config.json": "{"})
    seen = preview(ModelSettings(model_id=model_id), tmp_path)
    assert (seen.kind, seen.config, "secret" in seen.where, cache.exists()) == (kind, config, False, False)
    assert problem in str(seen.problem) if problem else seen.problem is None


def test_preview_reads_the_hubs_cache_and_imports_no_client(tmp_path, monkeypatch):
    write_files(tmp_path / "models--org--m", {"refs/v2": "abc", "snapshots/abc/config.json": '{"model_type": "t5"}'})
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    script = """
import sys
from rollserve.config.settings.model import ModelSettings
from rollserve.artifacts.fetch import preview
from rollserve.models import store
print(preview(ModelSettings(model_id="org/m", revision="v2"), None).config)
print({"boto3", "filelock", "tarfile", "huggingface_hub.hf_api", "torch"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "{'model_type': 't5'}\nset()\n"
