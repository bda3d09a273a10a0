"""Unpacks zip and tar files: whole or not at all, within one folder, and up to a limit."""

import contextlib
import gzip
import os
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from enum import Enum, auto
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple, cast

from rollserve_engine.protocol.control import LoadProgress
from rollserve_engine.storage.cache import Report

from ...errors import LoadFailed
from ..downloads import Downloads

CHUNK = 1 << 20
MAX_ENTRIES = 100_000
MAX_LINK_BYTES = 4096
UTF8_FLAG = 0x800
# zipfile raises RuntimeError for an encrypted entry, and its subclass for an unknown method.
CORRUPT = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, RuntimeError, ValueError)


class MemberType(Enum):
    FILE = auto()
    FOLDER = auto()
    SYMLINK = auto()
    HARD_LINK = auto()
    SPECIAL = auto()


class ArchiveMember(NamedTuple):
    name: str
    type: MemberType
    mode: int = 0
    content: IO[bytes] | None = None
    target: str = ""  # of a link


def inside(folder: Path, name: str, source: object) -> Path:
    """The path for an archive's entry or an S3 key, which must not leave the folder."""
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or "\0" in name:
        raise LoadFailed(f"{source} has the entry {name[:200]!r}, which would lie outside its folder")
    return folder / path


class _ExactReader:
    """tarfile takes a missing header for the archive's end, and reads a header of any size into memory."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.last = stream, b""
        self.seek, self.tell, self.seekable = stream.seek, stream.tell, stream.seekable

    def read(self, size: int) -> bytes:
        if not 0 <= size <= 2 * CHUNK:
            raise tarfile.ReadError(f"it has a header of {size} bytes")
        self.last = data = self._stream.read(size)
        if len(data) < size:
            raise EOFError("it ends too early")
        return data


def _tar_members(stream: IO[bytes], count: Callable[[int], None]) -> Iterator[ArchiveMember]:
    types = {
        tarfile.DIRTYPE: MemberType.FOLDER,
        tarfile.SYMTYPE: MemberType.SYMLINK,
        tarfile.LNKTYPE: MemberType.HARD_LINK,
    }
    reader = _ExactReader(stream)
    with tarfile.open(fileobj=cast(IO[bytes], reader), mode="r:") as archive:
        for entry in archive:
            if entry.isreg():
                yield ArchiveMember(entry.name, MemberType.FILE, entry.mode, archive.extractfile(entry))
            else:
                yield ArchiveMember(entry.name, types.get(entry.type, MemberType.SPECIAL), target=entry.linkname)
    # tarfile also stops in silence at a damaged header, and gzip checks its sum only at the very end.
    rest = reader.last
    while rest:
        if rest.strip(b"\0"):
            raise tarfile.ReadError("one of its headers is unreadable")
        count(len(rest := stream.read(CHUNK)))


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """macOS and Info-ZIP write UTF-8 without saying so, and PowerShell writes backslashes."""
    name = entry.filename
    if not entry.flag_bits & UTF8_FLAG:
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")


def _zip_members(file: IO[bytes]) -> Iterator[ArchiveMember]:
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            name, mode = _zip_name(entry), entry.external_attr >> 16
            with archive.open(entry) as content:
                if stat.S_ISLNK(mode):
                    yield ArchiveMember(name, MemberType.SYMLINK, target=os.fsdecode(content.read(MAX_LINK_BYTES)))
                else:
                    yield ArchiveMember(
                        name, MemberType.FOLDER if name.endswith("/") else MemberType.FILE, mode, content
                    )


class _Extractor:
    def __init__(self, file: IO[bytes], folder: Path, name: str, downloads: Downloads, report: Report) -> None:
        self._file, self._folder, self._name = file, folder, name
        self._downloads, self._report = downloads, report
        self._size, self._written = os.fstat(file.fileno()).st_size, 0
        self._symlinks: dict[Path, str] = {}

    def run(self) -> None:
        for number, member in enumerate(self._members()):
            if number >= MAX_ENTRIES:
                raise LoadFailed(f"{self._name} has more than {MAX_ENTRIES} entries")
            try:
                self._extract(member)
            except (FileExistsError, FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
                raise ValueError(f"its entry {member.name[:200]!r} does not fit with the others") from error
        self._link()

    def _members(self) -> Iterator[ArchiveMember]:
        """The content tells the format: a URL need not have a suffix, and a `.tar.gz` is often not compressed."""
        start = self._file.read(tarfile.BLOCKSIZE)
        self._file.seek(0)
        if start.startswith(b"\x1f\x8b"):
            return _tar_members(cast(IO[bytes], gzip.GzipFile(fileobj=self._file)), self._count)
        if start[257:262] == b"ustar":
            return _tar_members(self._file, self._count)
        if start.startswith(b"PK"):
            return _zip_members(self._file)
        hint = "; it is a web page. For a model on the hub, give its id" if start.lstrip().startswith(b"<") else ""
        raise LoadFailed(f"{self._name} is not a zip, tar or tar.gz archive{hint}")

    def _count(self, size: int) -> None:
        self._written += size
        self._downloads.check_size(self._name, self._written)
        self._report(LoadProgress(f"unpacking {self._name}", self._file.tell(), self._size, "bytes"))

    def _extract(self, member: ArchiveMember) -> None:
        path = inside(self._folder, member.name, self._name)
        (path if member.type is MemberType.FOLDER else path.parent).mkdir(parents=True, exist_ok=True)
        if member.type is MemberType.FILE and member.content:
            with path.open("wb") as out:
                while data := member.content.read(CHUNK):
                    self._count(len(data))
                    out.write(data)
            if member.mode & stat.S_IXUSR:
                path.chmod(0o755)
        elif member.type is MemberType.HARD_LINK:
            if not (original := inside(self._folder, member.target, self._name)).is_file():
                raise FileNotFoundError(original)
            path.hardlink_to(original)
        elif member.type is MemberType.SYMLINK:
            self._symlinks[path] = member.target
        elif member.type is MemberType.SPECIAL:
            raise LoadFailed(f"{self._name} has the entry {member.name[:200]!r}, which is a device or a pipe")

    def _link(self) -> None:
        """Last of all, so that nothing is ever written through a link."""
        for path, target in self._symlinks.items():
            if os.path.lexists(path):
                raise ValueError(f"its link {path.name[:200]!r} does not fit with the other entries")
            path.symlink_to(target)
        for path, target in self._symlinks.items():
            if os.path.isabs(target) or not Path(os.path.realpath(path)).is_relative_to(self._folder.resolve()):
                name = str(path.relative_to(self._folder))
                raise LoadFailed(f"{self._name} has the link {name[:200]!r}, which points outside its folder")


def unpack(archive: Path, folder: Path, name: str, downloads: Downloads, report: Report) -> None:
    """Into an empty folder. `name` is for messages."""
    try:
        file = archive.open("rb")
    except OSError as error:
        raise LoadFailed(f"cannot read {archive}: {error.strerror}") from error
    try:
        with file:
            _Extractor(file, folder, name, downloads, report).run()
    except CORRUPT as error:
        raise LoadFailed(f"cannot unpack {name}, which may be damaged or cut off: {error}") from error
