"""`option.sessions_s3url`: copies of a model's sessions, under `<url>/<model>/<session's folder>/`."""

from pathlib import Path
from typing import Any

import boto3
from botocore.config import Config

from rollserve_engine.storage.sessions import HASHED, RECORD

from .sources.s3 import CONNECT_TIMEOUT, ERRORS

__all__ = ["ERRORS", "SessionBackup"]


class SessionBackup:
    def __init__(self, url: str, model_name: str) -> None:
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix.strip('/')}/{model_name}".lstrip("/")
        config = Config(connect_timeout=CONNECT_TIMEOUT, retries={"max_attempts": 1})
        self._client: Any = boto3.Session().client("s3", config=config)

    def _keys(self, name: str) -> list[str]:
        listing = self._client.get_paginator("list_objects_v2")
        pages = listing.paginate(Bucket=self._bucket, Prefix=f"{self._prefix}/{name}/")
        return [item["Key"] for page in pages for item in page.get("Contents", ())]

    def save(self, folder: Path) -> None:
        """The record goes last, so that half a copy is no session."""
        for file in [*(file for file in folder.iterdir() if HASHED.fullmatch(file.name)), folder / RECORD]:
            with file.open("rb") as data:
                self._client.put_object(Bucket=self._bucket, Key=f"{self._prefix}/{folder.name}/{file.name}", Body=data)

    def fetch(self, name: str, folder: Path) -> None:
        for key in self._keys(name):
            if (file := key.rpartition("/")[2]) == RECORD or HASHED.fullmatch(file):
                self._client.download_file(self._bucket, key, str(folder / file))

    def delete(self, name: str) -> None:
        for key in self._keys(name):
            self._client.delete_object(Bucket=self._bucket, Key=key)
