"""The start of the log, for the commands that run models."""

import logging

from ..config.server import ServerConfig

log = logging.getLogger("rollserve")


def start_logging(config: ServerConfig) -> None:
    from ..logs import configure_logging, secrets_of

    settings = config.settings
    file = config.home / (settings.logging_config or "conf/logging.yaml")
    configure_logging(
        file if settings.logging_config or file.is_file() else None, secrets_of(settings), settings.access_log == "json"
    )
    if settings.log_level:
        log.setLevel(settings.log_level.upper())
    for line in config.resolved.in_force()[:-1]:
        log.info("%s", line)
    for finding in config.resolved.warnings:
        log.log(finding.level, "%s", finding)
