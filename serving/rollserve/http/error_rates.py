"""DJL's `error_rate_*` alarms: once too many errors come too fast, /ping fails until a restart."""

import logging
import time
from collections import defaultdict, deque

from ..config.settings.server import ServerSettings
from ..config.settings.value_types import Rate
from ..errors import BadRequest, ClientFault, ServingError, Unavailable

log = logging.getLogger("rollserve.http")


class ErrorRates:
    def __init__(self, settings: ServerSettings) -> None:
        self.tripped: str | None = None
        self._settings = settings
        self._times: defaultdict[str, deque[float]] = defaultdict(deque)

    def record(self, error: ServingError) -> None:
        # A client must not be able to fail the server's health.
        if self.tripped or isinstance(error, BadRequest | ClientFault):
            return
        now = time.monotonic()
        for key in ("error_rate_wlm" if isinstance(error, Unavailable) else "error_rate_server", "error_rate_any"):
            rate: Rate | None = getattr(self._settings, key)
            if rate is None:
                continue
            times = self._times[key]
            times.append(now)
            while times[0] < now - rate.seconds:
                times.popleft()
            if len(times) > rate.events:
                self.tripped = f"{key}={rate} was exceeded"
                log.error("%s; /ping fails until the server is restarted", self.tripped)
