"""Downloads over http(s), and the folder that keeps them."""

import contextvars
import logging
import os
import shutil
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization

from rollserve.artifacts.downloads import Downloads, use_downloads
from rollserve.artifacts.fetch import fetch, fetch_copy, fetch_for_handler, with_local_entry_point
from rollserve.config.settings.model import ModelSettings
from rollserve.errors import LoadFailed
from rollserve.http.tls import self_signed
from tests.support.origins import CHECKPOINT, Held, Site, files_in, redirect, tar_of, zip_of
from tests.support.server import wait_until

PACKED = zip_of(CHECKPOINT)
CHANGED = CHECKPOINT | {"model.safetensors": "changed"}


def ignore(_):
    pass


def get(url, report=ignore, downloads=None):
    def run():
        if downloads:
            use_downloads(downloads)
        return fetch(ModelSettings(model_id=url), None, report, ignore).path

    return contextvars.copy_context().run(run)


def kept(cache):
    return [path.name for path in cache.glob("*/*") if path.name != "lock"]


def test_a_url_is_fetched_once_and_again_when_it_changes(site):
    url, progress = site.put("/get é", PACKED), []
    first = get(url, progress.append)
    assert files_in(first) == CHECKPOINT
    assert [(p.done, p.total) for p in progress if p.phase == "downloading get é"][-1] == (len(PACKED), len(PACKED))

    progress.clear()
    assert get(f"{url}?X-Amz-Signature=new", progress.append) == first
    assert [p.phase for p in progress] == ["asking for get é"]
    assert get(f"{url}?id=2") != first

    site.put("/get é", tar_of({f"top/{name}": content for name, content in CHANGED.items()}))
    assert (files_in(get(url)), files_in(first)) == (CHANGED, CHECKPOINT)


def test_with_no_etag_the_content_decides(site):
    def serve(files):
        data = zip_of(files)
        return site.put("/m.zip", lambda exchange: exchange.answer(200, {}, data))

    url = serve(CHECKPOINT)
    assert get(url) == get(url)
    assert files_in(get(serve(CHANGED))) == CHANGED


def test_an_old_version_is_removed_once_no_model_uses_it(site, cache):
    url, user = site.put("/m.zip", PACKED), Downloads(cache)
    old = get(url, downloads=user)
    site.put("/m.zip", zip_of(CHANGED))
    get(url)
    assert old.is_dir()
    user.release()
    get(url)
    assert not old.exists()


def test_a_copy_that_has_lost_a_file_is_fetched_again(site):
    url = site.put("/m.zip", PACKED)
    (get(url) / "model.safetensors").unlink()
    assert files_in(get(url)) == CHECKPOINT


@pytest.mark.parametrize(
    ("page", "error"),
    [
        (lambda e: e.send_file(PACKED, 100), f"cut off after 100 of {len(PACKED)} bytes"),
        (lambda e: e.answer(200, {"Transfer-Encoding": "chunked"}, b"5\r\nPK345\r\n"), "cut off after 5 bytes"),
        (lambda e: e.answer(200, {"ETag": "1"}, PACKED[:-1]), "damaged or cut off"),
        (lambda e: e.answer(206, {"Content-Length": 1}, b"P"), "answered 206"),
        (lambda e: e.answer(200, {"Content-Length": 1 << 60}), "MB free; see download_dir"),
        (lambda e: e.wfile.write(b"nonsense\r\n\r\n"), "cannot download"),
        (None, "answered 404"),
        (redirect("/m.zip?secret"), "more than 10 times"),
        (redirect("file:///m.zip"), "which is not https"),
    ],
)
def test_a_download_that_fails_leaves_nothing_and_shows_no_credentials(site, cache, page, error):
    url = site.put("/m.zip", page).replace("://", "://me:secret@") + "?token=secret"
    with pytest.raises(LoadFailed, match=error) as raised:
        get(url)
    assert ("secret" in str(raised.value), kept(cache)) == (False, [])
    site.put("/m.zip", PACKED)
    assert files_in(get(url)) == CHECKPOINT


def test_a_download_of_unknown_length_stops_at_the_limit(site, cache):
    with pytest.raises(LoadFailed, match="max_unpacked_size_mb"):
        get(site.put("/m.zip", lambda e: e.answer(200, {}, bytes(1_100_000))), downloads=Downloads(cache, 1))


def test_a_password_goes_only_to_its_own_origin(site):
    with Site() as other:
        site.put("/b", redirect(other.put("/m.zip", PACKED) + "?signed=1"))
        get(site.put("/a", redirect("b")).replace("://", "://me:p%40ss@"))
    assert site.requests == [("/a", "Basic bWU6cEBzcw=="), ("/b", "Basic bWU6cEBzcw==")]
    assert other.requests == [("/m.zip?signed=1", None)]


def test_no_logger_shows_a_signature(site, caplog):
    caplog.set_level(logging.DEBUG)
    site.put("/m.zip", PACKED)
    get(site.put("/a", redirect("m.zip?sig=secret")).replace("://", "://me:secret@") + "?sig=secret")
    assert "secret" not in caplog.text


@pytest.mark.parametrize("location", ["/m é.zip", "/m%20%C3%A9.zip"])
def test_a_redirect_may_lead_to_any_name(site, location):
    site.put("/m é.zip", PACKED)
    assert files_in(get(site.put("/a", redirect(location.encode().decode("latin-1"))))) == CHECKPOINT


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_the_environment_names_a_proxy_and_its_exceptions(site, monkeypatch, scheme):
    url = site.put("/m.zip", PACKED)
    with Site() as proxy:
        proxy.put("/m.zip", zip_of(CHANGED))
        monkeypatch.setenv("http_proxy", proxy.url.replace("http://", scheme))
        monkeypatch.setenv("no_proxy", "localhost")
        assert (files_in(get(url)), proxy.requests) == (CHANGED, [(url, None)])
        monkeypatch.setenv("no_proxy", "[::1],127.0.0.1")
        assert files_in(get(url)) == CHECKPOINT


def test_a_file_that_is_marked_as_compressed_is_kept_as_it_is(site):
    data = tar_of(CHECKPOINT)
    url = site.put("/w.gz", lambda exchange: exchange.send_file(data, headers={"Content-Encoding": "gzip"}))
    assert (fetch_for_handler(ModelSettings(model_id=url), None, ignore).path / "w.gz").read_bytes() == data


def test_another_users_folder_is_refused(site, monkeypatch):
    other = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other)
    with pytest.raises(LoadFailed, match="belongs to another user; remove it, or set download_dir"):
        get(site.put("/m.zip", PACKED))


def test_https_is_verified_and_never_left(site, tmp_path, monkeypatch):
    key, (certificate,) = self_signed()
    pem, file = serialization.Encoding.PEM, tmp_path / "identity.pem"
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    file.write_bytes(certificate.public_bytes(pem) + private)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(file)
    with Site(tls) as secure:
        url = secure.put("/m.zip", PACKED)
        with pytest.raises(LoadFailed, match="certificate verify failed"):
            get(url)
        monkeypatch.setenv("SSL_CERT_FILE", str(file))
        assert files_in(get(url)) == CHECKPOINT
        with pytest.raises(LoadFailed, match="which is not https"):
            get(secure.put("/down", redirect(site.put("/m.zip", PACKED))))
    assert not site.requests


def test_a_second_process_waits_for_the_first_and_takes_over_when_that_is_killed(site, cache):
    held, progress = Held(tar_of(CHECKPOINT | {"filler": os.urandom(100_000).hex()})), []
    url = site.put("/m.tgz", held)
    script = f"""
from rollserve.config.settings.model import ModelSettings
from rollserve.artifacts.fetch import fetch
fetch(ModelSettings(model_id={url!r}), None, id, id)
"""
    with subprocess.Popen([sys.executable, "-c", script]) as first, ThreadPoolExecutor(2) as pool:
        try:
            wait_until(lambda: any(file.stat().st_size for file in cache.glob("*/partial/download")))
            others = [pool.submit(get, url, progress.append) for _ in range(2)]
            wait_until(lambda: any(p.phase == "waiting for another fetch of m.tgz" and p.done for p in progress))
        finally:
            first.kill()
            held.go.set()
        (path,) = {other.result() for other in others}
    assert ((path / "model.safetensors").read_text(), len(kept(cache))) == (CHECKPOINT["model.safetensors"], 1)
    assert [p.done for p in progress if p.phase == "downloading m.tgz"].count(0) == 1


def test_a_folder_that_cannot_be_written_is_named(site, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(LoadFailed, match=r"cannot store m\.zip in .*file \(download_dir\)"):
        get(site.put("/m.zip", PACKED), downloads=Downloads(tmp_path / "file"))


def test_a_handler_gets_a_file_as_it_is_and_an_archive_unpacked(site):
    def for_handler(url):
        return fetch_for_handler(ModelSettings(model_id=url), None, ignore).path

    assert (for_handler(site.put("/w.pt", PACKED)) / "w.pt").read_bytes() == PACKED  # torch's files are zips too
    assert files_in(for_handler(site.put("/w.zip", PACKED))) == CHECKPOINT


def test_an_entry_point_is_fetched_whole_or_not_at_all(site):
    def entry_point(url):
        return Path(with_local_entry_point(ModelSettings(entry_point=url), ignore).entry_point)

    file = entry_point(site.put("/code/mine.py", "x = 1") + "?v=1")
    assert (file.name, file.read_text(), entry_point(site.put("/raw", "")).name) == ("mine.py", "x = 1", "model.py")
    with pytest.raises(LoadFailed, match="no length"):
        entry_point(site.put("/cut.py", lambda exchange: exchange.answer(200, {}, b"x =")))
    with pytest.raises(LoadFailed, match="entryPoint cannot be s3://"):
        entry_point("s3://bucket/model.py")


def test_another_machine_fetches_the_same_version_or_none(site, cache, monkeypatch):
    settings = ModelSettings(model_id=site.put("/m.zip", PACKED))
    original = get(settings.model_id)
    shutil.rmtree(cache)
    monkeypatch.setenv("SERVING_DOWNLOAD_DIR", str(cache / "node"))
    copy = fetch_copy(settings, original, ignore).path
    assert (copy.is_relative_to(cache / "node"), files_in(copy)) == (True, CHECKPOINT)
    assert fetch_copy(ModelSettings(model_id="org/model"), original, ignore) is None
    site.put("/m.zip", zip_of(CHANGED))
    with pytest.raises(LoadFailed, match="has changed since"):
        fetch_copy(settings, original, ignore)
