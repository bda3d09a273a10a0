"""The named keys in force, which follow their file."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

from ..config.findings import Finding, has_error
from ..config.keys import NamedKey, digest_of, parse_keys, read_key_file
from ..config.properties import refuse_errors
from ..config.settings.server import ServerSettings
from ..metrics import Metrics
from .accounts import Account

log = logging.getLogger("rollserve.http")

POLL_SECONDS = 0.5


class Keyring:
    def __init__(self, path: Path, settings: ServerSettings, metrics: Metrics) -> None:
        self._path, self._settings, self._metrics = path, settings, metrics
        self._accounts: dict[bytes, Account] = {}
        self._contents = read_key_file(path)
        keys, findings = parse_keys(self._contents, path, settings)
        refuse_errors(findings)
        self._use(keys)

    def find(self, secret: bytes) -> Account | None:
        """By its digest, so that the time taken tells nothing of a key."""
        return self._accounts.get(digest_of(secret))

    async def watch(self, stopping: Callable[[], bool]) -> None:
        """Compares contents, which also tell of a rename or a swapped link, whatever the files' times are."""
        previous = self._contents
        while not stopping():
            await asyncio.sleep(POLL_SECONDS)
            contents = await asyncio.to_thread(read_key_file, self._path)
            # Only what is read twice counts: a file that is half written may lack a key, or a key's limits.
            if contents == previous and contents != self._contents:
                await self._reload(contents)
            previous = contents

    async def _reload(self, contents: bytes | Finding) -> None:
        self._contents = contents
        keys, findings = await asyncio.to_thread(parse_keys, contents, self._path, self._settings)
        for finding in findings:
            log.log(finding.level, "%s", finding)
        if has_error(findings):
            log.error("The %d named key(s) from before stay in force", len(self._accounts))
        else:
            self._use(keys)
            log.info("Reloaded %s: %d named key(s)", self._path, len(keys))

    def _use(self, keys: list[NamedKey]) -> None:
        """A name keeps its usage, also when its key is replaced."""
        by_name = {account.key.name: account for account in self._accounts.values()}
        self._accounts = {}
        for key in keys:
            account = self._accounts[key.digest] = by_name.get(key.name) or Account(key, self._metrics)
            account.key = key
