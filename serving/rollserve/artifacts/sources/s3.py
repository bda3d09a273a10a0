"""Downloads a prefix, or one object, from S3. boto3 finds the credentials, the region and the endpoint."""

import threading
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import boto3
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import ProgressCallbackInvoker, TransferConfig, create_transfer_manager
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from s3transfer.exceptions import RetriesExceededError, S3DownloadFailedError  # type: ignore[import-untyped]

from rollserve_engine.metadata.gguf.names import is_gguf, part_names
from rollserve_engine.protocol.control import LoadProgress
from rollserve_engine.storage.cache import Report, digest

from ...errors import LoadFailed, NothingThere
from ..downloads import Downloads
from ..locations import Location, is_archive
from ..model_directory import is_stray
from .archives import MAX_ENTRIES, inside, unpack

CONNECTIONS = 16
PAGE_SIZE = 1000
CONNECT_TIMEOUT = 10
NOT_FOUND = ("404", "NoSuchKey", "NoSuchBucket")
DENIED = ("403", "AccessDenied")
ERRORS = (Boto3Error, BotoCoreError, ClientError, RetriesExceededError, S3DownloadFailedError)


class Object(NamedTuple):
    name: str  # below the prefix
    key: str
    size: int
    tag: str  # its ETag


def _code(error: Exception) -> str | None:
    return str(error.response["Error"].get("Code")) if isinstance(error, ClientError) else None


class Prefix:
    def __init__(self, location: Location, report: Report) -> None:
        self._location, self._report = location, report
        self._bucket, _, self._key = location.address.removeprefix("s3://").partition("/")
        session = boto3.Session()
        self.is_anonymous = session.get_credentials() is None  # A public bucket needs none.
        config = Config(max_pool_connections=CONNECTIONS, connect_timeout=CONNECT_TIMEOUT)
        self.client: Any = session.client(
            "s3", config=config.merge(Config(signature_version=UNSIGNED)) if self.is_anonymous else config
        )

    def objects(self) -> list[Object]:
        """The name of an archive or a GGUF file is tried as a key first, which needs no permission to list."""
        is_file = is_archive(self._key) or is_gguf(self._key)
        searches = (self._named, self._below) if is_file else (self._below, self._named)
        if found := searches[0]() or searches[1]():
            return found
        raise NothingThere(f"there is nothing at {self._location}")

    def _named(self) -> list[Object]:
        if not self._key or self._key.endswith("/"):
            return []
        found = []
        for key in part_names(self._key):
            try:
                head = self.client.head_object(Bucket=self._bucket, Key=key)
            except ClientError as error:
                if _code(error) not in NOT_FOUND:
                    raise
                if key == self._key:
                    return []
                raise NothingThere(f"{self._location} is split, and there is no part {key}") from error
            found.append(Object(PurePosixPath(key).name, key, head["ContentLength"], head["ETag"]))
        return found

    def _below(self) -> list[Object]:
        prefix = self._key and self._key.removesuffix("/") + "/"  # `llama` must not match `llama-70b`
        found: list[Object] = []
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=self._bucket, Prefix=prefix, PaginationConfig={"PageSize": PAGE_SIZE}
        )
        for page in pages:
            found += [
                Object(item["Key"].removeprefix(prefix).lstrip("/"), item["Key"], item["Size"], item["ETag"])
                for item in page.get("Contents", ())
            ]
            if len(found) > MAX_ENTRIES:
                raise LoadFailed(f"{self._location} has more than {MAX_ENTRIES} objects")
            self._report(LoadProgress(f"listing {self._location.name}", len(found)))
        # Consoles and sync tools leave an empty object for each folder, with or without its slash.
        folders = {str(parent) for item in found for parent in PurePosixPath(item.name).parents}
        return [item for item in found if not item.key.endswith("/") and (item.size or item.name not in folders)]

    def save(self, objects: list[Object], folder: Path) -> None:
        files = {item: inside(folder, item.name, self._location) for item in objects}
        done, shown, total, lock = 0, 0, sum(item.size for item in objects), threading.Lock()

        def advance(bytes_transferred: int) -> None:
            nonlocal done, shown
            with lock:
                done += bytes_transferred  # It is negative for a part that is tried again.
                shown = max(shown, done)
                self._report(LoadProgress(f"downloading {self._location.name}", shown, total, "bytes"))

        advance(0)
        for file in files.values():
            file.parent.mkdir(parents=True, exist_ok=True)
        config = TransferConfig(max_concurrency=CONNECTIONS, preferred_transfer_client="classic")
        with create_transfer_manager(self.client, config) as manager:
            progress = [ProgressCallbackInvoker(advance)]
            transfers = [manager.download(self._bucket, i.key, str(files[i]), subscribers=progress) for i in objects]
            for transfer in transfers:
                transfer.result()
        if short := next((item for item, file in files.items() if file.stat().st_size != item.size), None):
            raise LoadFailed(f"{short.name} of {self._location} was cut off, or changed while it was downloaded")


def _explain(location: Location, error: Exception, is_anonymous: bool) -> LoadFailed:
    if _code(error) in NOT_FOUND:
        return NothingThere(f"there is nothing at {location}: {error}")
    if _code(error) in DENIED:
        advice = "no AWS credentials were found" if is_anonymous else "it takes s3:ListBucket and s3:GetObject"
        return LoadFailed(f"access to {location} is denied: {advice}")
    if isinstance(error, RetriesExceededError):
        return LoadFailed(f"the download of {location} was cut off, again and again: {error.last_exception}")
    return LoadFailed(f"cannot download {location}: {error}")


def _fetch(prefix: Prefix, location: Location, open_lone_archive: bool, downloads: Downloads, report: Report) -> Path:
    unpacks = open_lone_archive or is_archive(location.address)
    identity = (prefix.client.meta.endpoint_url, location.address.removesuffix("/"), unpacks)
    with downloads.lock(location.name, identity, report) as entry:
        objects = prefix.objects()
        relevant = [item for item in objects if not is_stray(PurePosixPath(item.name).name)]
        archive = relevant[0] if unpacks and len(relevant) == 1 and is_archive(relevant[0].name) else None

        def fill(folder: Path) -> None:
            downloads.check_room(location, sum(item.size for item in objects))
            prefix.save([archive] if archive else objects, entry.scratch / "download" if archive else folder)
            if prefix.objects() != objects:
                raise LoadFailed(f"{location} changed while it was downloaded; load it again once it is complete")
            if archive:
                unpack(entry.scratch / "download" / archive.name, folder, archive.name, downloads, report)

        return entry.build(digest(objects), fill)


def download(location: Location, open_lone_archive: bool, downloads: Downloads, report: Report) -> Path:
    """A directory with the objects. An archive is unpacked if it is named, or if asked and it is all that is there."""
    report(LoadProgress(f"looking up {location.name}"))
    prefix = None
    try:
        prefix = Prefix(location, report)
        return _fetch(prefix, location, open_lone_archive, downloads, report)
    except ERRORS as error:
        raise _explain(location, error, bool(prefix and prefix.is_anonymous)) from error
    finally:
        if prefix:
            prefix.client.close()
