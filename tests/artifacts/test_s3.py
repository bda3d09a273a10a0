"""Against moto, on loopback."""

import json
import threading

import pytest

from rollserve.artifacts import fetch as retrieval
from rollserve.artifacts.fetch import fetch, fetch_for_handler
from rollserve.artifacts.sources import s3
from rollserve.config.settings.model import ModelSettings
from rollserve.errors import LoadFailed, NothingThere
from tests.support.origins import CHECKPOINT, files_in, tar_of

pytestmark = pytest.mark.usefixtures("aws")


def ignore(_):
    pass


def get(url, report=ignore):
    return fetch(ModelSettings(model_id=url), None, report, ignore)


def test_a_prefix_is_listed_in_pages_and_fetched_again_only_when_it_changes(bucket, monkeypatch):
    monkeypatch.setattr(s3, "PAGE_SIZE", 3)
    files, progress = CHECKPOINT | {"sub dir/é?#+%41.txt": "x", "sub dir/empty": ""}, []
    url = bucket.put("llama/", files | {"": "", "sub dir/": "", "sub dir": ""})
    bucket.put("llama-70b/", {"other": "x"})
    first = get(url.rstrip("/"), progress.append).path
    assert files_in(first) == files
    assert [p.done for p in progress if p.phase == "listing llama"][:3] == [3, 6, 8]
    total = sum(map(len, files.values()))
    assert [(p.done, p.total) for p in progress if p.phase == "downloading llama"][-1] == (total, total)

    progress.clear()
    assert get(url, progress.append).path == first
    assert "downloading llama" not in {p.phase for p in progress}
    bucket.put("llama/", {"model.safetensors": "changed"})
    assert files_in(get(url).path) == files | {"model.safetensors": "changed"}


def test_objects_and_the_parts_of_a_large_one_come_side_by_side(bucket):
    weights, threads = bytes(range(256)) * 40_000, set()
    url = bucket.put("m/", CHECKPOINT | {"model.safetensors": weights})
    path = get(url, lambda p: p.done and p.unit == "bytes" and threads.add(threading.get_ident())).path
    assert ((path / "model.safetensors").read_bytes() == weights, len(threads) > 1) == (True, True)


def test_an_archive_is_unpacked_if_it_is_named_or_alone(bucket):
    url = bucket.put("out/", {"model.tar.gz": tar_of(CHECKPOINT), "README.md": ""})
    assert files_in(get(url + "model.tar.gz").path) == files_in(get(url).path) == CHECKPOINT


def test_a_handler_gets_what_is_there(bucket):
    def names(url):
        return sorted(file.name for file in fetch_for_handler(ModelSettings(model_id=url), None, ignore).path.iterdir())

    url = bucket.put("h/", {"a/m.onnx": "x", "b/data.tgz": tar_of({"inner": ""})})
    assert [names(url + key) for key in ("", "a/m.onnx", "b", "b/data.tgz")] == [
        ["a", "b"],
        ["m.onnx"],
        ["data.tgz"],
        ["inner"],
    ]


def test_an_adapter_and_its_base(bucket):
    config = json.dumps({"base_model_name_or_path": bucket.put("base/", CHECKPOINT)})
    adapter = {"adapter_config.json": config, "adapter_model.safetensors": "a"}
    files = get(bucket.put("lora/", adapter))
    assert (files_in(files.path), files_in(files.adapter)) == (CHECKPOINT, adapter)


def test_no_key_writes_outside_its_folder(bucket, tmp_path):
    url = bucket.put("m/", CHECKPOINT | {"../../../../../../escaped": "x"})
    with pytest.raises(LoadFailed, match="outside its folder"):
        get(url)
    assert not list(tmp_path.rglob("escaped"))


def test_a_prefix_has_limits(bucket, cache, monkeypatch):
    url = bucket.put("m/", CHECKPOINT | {"big": bytes(1_000_000)})
    monkeypatch.setattr(retrieval, "current_downloads", lambda: s3.Downloads(cache, 1))
    with pytest.raises(LoadFailed, match="max_unpacked_size_mb"):
        get(url)
    monkeypatch.setattr(s3, "MAX_ENTRIES", 2)
    with pytest.raises(LoadFailed, match="more than 2 objects"):
        get(url)


@pytest.mark.parametrize("change", [{"model.safetensors": "cut"}, {"late": "x"}])
def test_a_prefix_that_changes_meanwhile_is_not_kept(bucket, cache, change):
    url = bucket.put("m/", CHECKPOINT)
    with pytest.raises(LoadFailed, match="changed while it was downloaded"):
        get(url, lambda p: p.phase == "downloading m" and not p.done and bucket.put("m/", change))
    assert not list(cache.glob("*/v-*"))


def test_a_download_that_is_given_up_stops_and_is_not_kept(bucket, cache):
    def report(progress):
        if progress.unit == "bytes" and progress.done:
            raise LoadFailed("given up")

    with pytest.raises(LoadFailed, match="given up"):
        get(bucket.put("m/", CHECKPOINT), report)
    assert [path.name for path in cache.glob("*/*")] in ([], ["lock"])


def test_a_body_that_is_cut_off_is_not_kept(site, cache, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", site.url)
    site.put("/bucket/m.tgz", lambda exchange: exchange.send_file(tar_of(CHECKPOINT), 50))
    with pytest.raises(LoadFailed, match=r"s3://bucket/m\.tgz was cut off"):
        get("s3://bucket/m.tgz")
    assert not list(cache.glob("*/v-*"))


def test_what_is_not_there(bucket):
    for url in ("s3://no-such-bucket/m", f"s3://{bucket.name}/m", f"s3://{bucket.name}/m.zip", f"s3://{bucket.name}"):
        with pytest.raises(NothingThere, match=f"there is nothing at {url}"):
            get(url)


def test_without_credentials_only_what_is_public_loads(bucket, monkeypatch):
    public, private = bucket.put("public/", CHECKPOINT, ACL="public-read"), bucket.put("private/", CHECKPOINT)
    monkeypatch.setattr(s3.boto3.Session, "get_credentials", lambda session: None)
    assert files_in(get(public).path) == CHECKPOINT
    with pytest.raises(LoadFailed, match="is denied: no AWS credentials were found"):
        get(private)


def test_without_boto3_the_extra_is_named(monkeypatch):
    monkeypatch.setattr(retrieval, "find_spec", lambda name: None)
    with pytest.raises(LoadFailed, match=r'pip install "\.\[s3\]"'):
        get("s3://bucket/m")
