"""What commands that take a while show as they work."""

import logging
import time

import click

from rollserve_engine.protocol.control import LoadProgress

from ..config.server import ServerConfig

INTERVAL = 3.0


def show_warnings() -> None:
    logging.basicConfig(level=logging.WARNING, format="Warning: %(message)s")


class ProgressPrinter:
    """Prints each new phase, and a long one now and then."""

    def __init__(self, subject: str) -> None:
        self._subject, self._phase, self._shown_at = subject, "", 0.0

    def __call__(self, progress: LoadProgress) -> None:
        from ..replicas.progress import describe

        if progress.phase != self._phase or time.monotonic() - self._shown_at > INTERVAL:
            self._phase, self._shown_at = progress.phase, time.monotonic()
            click.echo(f"{self._subject}: {describe(progress)}", err=True)


def start_logging(config: ServerConfig) -> None:
    from ..logs import start_logging

    start_logging(config)
