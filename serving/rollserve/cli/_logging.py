"""The start of the log, for the commands that run models."""

import logging
import os

from ..config.server import ServerConfig

log = logging.getLogger("rollserve")


def start_logging(config: ServerConfig) -> None:
    from ..logs import configure_logging

    settings = config.settings
    file = config.home / (settings.logging_config or "conf/logging.yaml")
    secrets = [settings.api_key, settings.management_api_key, os.environ.get("HF_TOKEN")]
    configure_logging(
        file if settings.logging_config or file.is_file() else None, secrets, settings.access_log == "json"
    )
    if settings.log_level:
        log.setLevel(settings.log_level.upper())
    for line in config.resolved.in_force()[:-1]:
        log.info("%s", line)
    for finding in config.resolved.warnings:
        log.log(finding.level, "%s", finding)
