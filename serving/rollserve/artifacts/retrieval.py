"""Turns an archive, an S3 prefix or a URL into a directory on this machine. The clients are imported when needed."""

from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from ..config.settings.model import ModelSettings
from ..errors import LoadFailed
from .cache import Report, digest
from .downloads import current_downloads
from .locations import Location, LocationKind, classify, is_archive, scheme_of
from .model_directory import innermost

# The load's own timer says what stalled. A socket's comes later, and only frees the thread and its lock.
SOCKET_GRACE = 2


def _unpack_local(archive: Path, report: Report) -> Path:
    from .sources.archives import unpack

    def state() -> str:
        try:
            status = archive.stat()
        except OSError as error:
            raise LoadFailed(f"cannot read {archive}: {error.strerror}") from error
        return digest(status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def fill(folder: Path) -> None:
        unpack(archive, folder, archive.name, downloads, report)
        if state() != version:
            raise LoadFailed(f"{archive} changed while it was unpacked")

    downloads = current_downloads()
    with downloads.lock(archive.name, str(archive.absolute()), report) as entry:
        version = state()
        return entry.build(version, fill)


def retrieve(
    location: Location,
    settings: ModelSettings,
    report: Report,
    *,
    as_it_is: bool = False,
    permit: Callable[[str], bool] | None = None,
) -> Path:
    """With `as_it_is`, only what is named as an archive is unpacked. `permit` judges each redirect."""
    if location.kind is LocationKind.ARCHIVE:
        return innermost(_unpack_local(location.path, report))
    untouched = as_it_is and not is_archive(location.name)
    if location.kind is LocationKind.S3:
        if not find_spec("boto3"):
            raise LoadFailed(f'{location} needs boto3; in the folder of rollserve, run: pip install ".[s3]"')
        from .sources import s3

        folder = s3.download(location, not as_it_is, current_downloads(), report)
    else:
        from .sources import web

        keep_as, timeout = location.name if untouched else None, settings.model_loading_timeout + SOCKET_GRACE
        folder = web.download(location, keep_as, current_downloads(), report, timeout, permit)
    return folder if untouched else innermost(folder)


def entry_point_is_url(settings: ModelSettings) -> bool:
    scheme = scheme_of(settings.entry_point or "")
    if scheme not in (None, "http", "https"):
        raise LoadFailed(f"option.entryPoint cannot be {scheme}://", "give a file, a module or an http(s) URL")
    return scheme is not None


def with_local_entry_point(settings: ModelSettings, report: Report) -> ModelSettings:
    """Downloads an `option.entryPoint` that is a URL."""
    if not (settings.entry_point and entry_point_is_url(settings)):
        return settings
    from .sources import web

    location = classify(settings.entry_point)
    name = location.name if location.name.endswith(".py") else "model.py"
    folder = web.download(location, name, current_downloads(), report, settings.model_loading_timeout + SOCKET_GRACE)
    return replace(settings, entry_point=str(folder / name))
