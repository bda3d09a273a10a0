"""Sets up logging, so that a record is one line and holds no secret."""

import logging
import logging.config
import os
import sys
from collections.abc import Iterable
from pathlib import Path

import yaml

from .config.properties import ConfigError
from .config.server import ServerConfig
from .config.settings.server import ServerSettings
from .urls import hide_credentials

log = logging.getLogger("rollserve")

FORMAT = "%(asctime)s %(levelname)-7s %(message)s"
# Names, paths and a worker's output come from users: they must not forge a line or drive the terminal.
CONTROLS = {code: ascii(chr(code))[1:-1] for code in (*range(0x20), *range(0x7F, 0xA0), 0x2028, 0x2029)}
SHORTEST_SECRET = 4


def secrets_of(settings: ServerSettings) -> list[str | None]:
    return [settings.api_key, settings.management_api_key, os.environ.get("HF_TOKEN")]


class Sanitizer(logging.Filter):
    def __init__(self, secrets: Iterable[str | None]) -> None:
        super().__init__()
        self._secrets = [secret for secret in secrets if secret and len(secret) >= SHORTEST_SECRET]

    def filter(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = self.mask(record.getMessage()).translate(CONTROLS), None
        if record.exc_info:
            record.exc_text = self.mask(logging.Formatter().formatException(record.exc_info))
        return True

    def mask(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return hide_credentials(text)


def configure_logging(file: Path | None, secrets: Iterable[str | None], json_access_log: bool = False) -> None:
    if file is None:
        logging.basicConfig(level=logging.WARNING, format=FORMAT)
        logging.getLogger("rollserve").setLevel(logging.INFO)
    else:
        try:
            logging.config.dictConfig({"disable_existing_loggers": False, **yaml.safe_load(file.read_bytes())})
        except (OSError, yaml.YAMLError, ValueError, TypeError) as error:
            raise ConfigError(f"cannot use {file} for logging: {error}") from error
    access = logging.getLogger("rollserve.access")
    if json_access_log and not access.handlers:  # Bare lines on a stream of their own, ready for a collector.
        access.addHandler(logging.StreamHandler(sys.stdout))
        access.propagate = False
    sanitizer = Sanitizer(secrets)
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        for handler in getattr(logger, "handlers", ()):
            handler.addFilter(sanitizer)


def start_logging(config: ServerConfig) -> None:
    settings = config.settings
    file = config.home / (settings.logging_config or "conf/logging.yaml")
    configure_logging(
        file if settings.logging_config or file.is_file() else None, secrets_of(settings), settings.access_log == "json"
    )
    if settings.log_level:
        log.setLevel(settings.log_level.upper())
    for line in config.resolved.in_force(with_defaults=False):
        log.info("%s", line)
    for finding in config.resolved.warnings:
        log.log(finding.level, "%s", finding)
