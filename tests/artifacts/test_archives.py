import gzip
import io
import os
import stat
import tarfile
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollserve.artifacts.downloads import Downloads
from rollserve.artifacts.sources import archives
from rollserve.errors import LoadFailed
from tests.support.origins import files_in, tar_of, zip_of

FILES = {"a.txt": "a" * 700, "dir é/b.txt": "b", "empty": ""}
PACKERS = {"zip": zip_of, "tar.gz": tar_of, "tar": lambda files: tar_of(files, "w")}


def unpack(root, data, limit_mb=None):
    (root / "archive").write_bytes(data)
    (root / "out").mkdir()
    archives.unpack(root / "archive", root / "out", "m.x", Downloads(root, limit_mb), lambda _: None)
    return root / "out"


def link(target):
    return tarfile.SYMTYPE, str(target)


@pytest.mark.parametrize("form", PACKERS)
def test_each_form_is_known_by_its_content(tmp_path, form):
    assert files_in(unpack(tmp_path, PACKERS[form](FILES))) == FILES


@pytest.mark.parametrize("form", PACKERS)
def test_an_archive_that_is_cut_off_is_refused_wherever_the_cut_is(tmp_path_factory, form):
    data = PACKERS[form](FILES)
    end = len(data.rstrip(b"\0")) + 512 if form == "tar" else len(data)  # The rest of a tar is padding.
    for length in {*range(0, end, 512), *range(0, end, end // 12), end - 1}:
        with pytest.raises(LoadFailed, match=r"cut off|is not a zip"):
            unpack(tmp_path_factory.mktemp("cut"), data[:length])


def test_damage_is_not_taken_for_the_end(tmp_path_factory):
    tar, packed = bytearray(tar_of(FILES, "w")), bytearray(tar_of(FILES))
    tar[tar.index(b"empty")] ^= 1
    packed[-6] ^= 1
    for data, error in ((tar, "headers is unreadable"), (packed, "CRC"), (b"<!doctype html>", "give its id")):
        with pytest.raises(LoadFailed, match=error):
            unpack(tmp_path_factory.mktemp("damaged"), data)


@pytest.mark.parametrize("form", ["zip", "tar.gz"])
@pytest.mark.parametrize("name", ["../escaped", "a/../../escaped", "{root}/escaped"])
def test_no_name_leads_outside(tmp_path, form, name):
    with pytest.raises(LoadFailed, match="outside its folder"):
        unpack(tmp_path, PACKERS[form]({name.format(root=tmp_path): "x"}))
    assert not (tmp_path / "escaped").exists()


@pytest.mark.parametrize(
    ("files", "error"),
    [
        ({"up": link(".."), "up/escaped": "x"}, "does not fit"),
        ({"up": link(".."), "up/escaped": link("x")}, "does not fit"),
        ({"here": link("."), "up": link("here/..")}, "points outside"),
        ({"a": link("/")}, "points outside"),
        ({"a": (tarfile.LNKTYPE, "../archive")}, "outside its folder"),
        ({"a": (tarfile.LNKTYPE, "missing")}, "does not fit"),
        ({"a": (tarfile.FIFOTYPE, "")}, "a device or a pipe"),
        ({"a": "x", "a/b": "y"}, "does not fit"),
    ],
)
def test_no_link_leads_outside(tmp_path, files, error):
    with pytest.raises(LoadFailed, match=error):
        unpack(tmp_path, tar_of(files))
    assert sorted(os.listdir(tmp_path)) == ["archive", "out"]


PATHS = st.lists(st.sampled_from(["a", "b", "..", "."]), min_size=1, max_size=3).map("/".join)
CONTENTS = st.just("x") | st.tuples(st.sampled_from([tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.DIRTYPE]), PATHS)


@settings(max_examples=100)
@given(st.dictionaries(PATHS, CONTENTS, max_size=4))
def test_any_mix_of_names_and_links_stays_inside(tmp_path_factory, files):
    root = tmp_path_factory.mktemp("mix")
    (deep := root / "1/2/3").mkdir(parents=True)
    try:
        out = unpack(deep, tar_of(files, "w"))
        assert all(os.path.realpath(path).startswith(str(out)) for path in out.rglob("*"))
    except LoadFailed:
        pass
    outside = {path.name for path in root.rglob("*") if not path.is_relative_to(deep / "out")}
    assert outside == {"1", "2", "3", "archive"}


def test_links_within_the_folder_are_kept_as_in_a_packed_hub_cache(tmp_path):
    files = {"./snap/w": link("../blobs/1"), "./blobs/1": "w", "./same": (tarfile.LNKTYPE, "./blobs/1")}
    assert files_in(unpack(tmp_path, tar_of(files))) == {"snap/w": "w", "blobs/1": "w", "same": "w"}


def test_zips_as_other_systems_write_them(tmp_path):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("dir\\XX.txt", "x")
        for name, mode, content in (("link", stat.S_IFLNK, "run"), ("run", stat.S_ISUID | 0o777, "r")):
            entry = zipfile.ZipInfo(name)
            entry.external_attr = mode << 16
            archive.writestr(entry, content)
    out = unpack(tmp_path, data.getvalue().replace(b"XX", "é".encode()))
    assert files_in(out) == {"dir/é.txt": "x", "link": "r", "run": "r"}
    assert stat.S_IMODE((out / "run").stat().st_mode) == 0o755


@pytest.mark.parametrize("form", ["zip", "tar.gz"])
def test_unpacking_stops_at_the_limit(tmp_path, form):
    with pytest.raises(LoadFailed, match=r"more than 2 MB \(max_unpacked_size_mb\)"):
        unpack(tmp_path, PACKERS[form]({"a": bytes(1_500_000), "b": bytes(1_500_000)}), limit_mb=2)
    assert sum(file.stat().st_size for file in (tmp_path / "out").iterdir()) <= 2_000_000


def test_headers_padding_and_entries_have_limits_too(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(archives, "MAX_ENTRIES", 3)
    for data, error in (
        (tar_of({"n" * 3_000_000: ""}), "a header of"),
        (tar_of(FILES) + gzip.compress(bytes(3_000_000)), "max_unpacked_size_mb"),
        (zip_of(dict.fromkeys("abcd", "")), "more than 3 entries"),
    ):
        with pytest.raises(LoadFailed, match=error):
            unpack(tmp_path_factory.mktemp("big"), data, limit_mb=2)
