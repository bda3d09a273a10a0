"""What the tests of downloads and environments do not reach."""

import shutil
import subprocess
import sys
from pathlib import Path

from rollserve.artifacts.environments.steps import cached_build
from rollserve_engine.storage.cache import sizes_in
from tests.support.origins import files_in, write_files

HOLD_A_COPY = """
from rollserve.artifacts.adapters import _own_folder
print(_own_folder(), flush=True)
input()
"""


def build(text):
    return cached_build("kind", "key", lambda folder: write_files(folder, {"file": text}), lambda progress: None)


def test_a_finished_build_is_found_with_no_write_and_is_open_to_other_users():
    folder = build("first")
    (folder.parent / "lock").unlink(missing_ok=True)
    changed_at = folder.parent.stat().st_mtime_ns
    assert files_in(build("second")) == {"file": "first"}
    assert (folder.parent.stat().st_mtime_ns, folder.stat().st_mode) == (changed_at, folder.parent.stat().st_mode)


def test_a_build_that_was_deleted_is_made_again():
    shutil.rmtree(build("first"))
    assert files_in(build("second")) == {"file": "second"}


def test_a_build_is_kept_in_a_cache_behind_a_link(tmp_path, monkeypatch):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    monkeypatch.setenv("DJL_VENV_DIR", str(tmp_path / "link"))
    assert files_in(build("first")) == {"file": "first"}


def test_sizes_are_listed_by_relative_path(tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, {"a": "1", "b/c é": "22"}))
    assert sizes_in(tmp_path) == sizes_in(Path()) == {"a": 1, "b/c é": 2}


def test_a_servers_adapter_copies_are_removed_only_after_it_has_ended():
    def start():
        server = subprocess.Popen([sys.executable, "-c", HOLD_A_COPY], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        return server, Path(server.stdout.readline().decode().strip())

    (killed, abandoned), (running, kept) = start(), start()
    with killed:
        killed.kill()
    with running:
        assert abandoned.is_dir()
        start()[0].communicate(b"\n")
        assert (abandoned.is_dir(), kept.is_dir()) == (False, True)
        running.communicate(b"\n")
