"""Timers that are cheap to push back, since every token does so."""

import asyncio
import time
from collections.abc import Callable

PAUSED_POLL = 0.02


class Clock:
    """Time that can be stopped."""

    def __init__(self) -> None:
        self._lost = 0.0
        self._paused_at: float | None = None

    def now(self) -> float:
        return (self._paused_at or time.monotonic()) - self._lost

    def pause(self, paused: bool) -> None:
        if paused and self._paused_at is None:
            self._paused_at = time.monotonic()
        elif not paused and self._paused_at is not None:
            self._lost += time.monotonic() - self._paused_at
            self._paused_at = None


class Deadline:
    def __init__(
        self, seconds: float, expired: Callable[[], object], now: Callable[[], float] = time.monotonic
    ) -> None:
        self._seconds, self._expired, self._now = seconds, expired, now
        self._handle: asyncio.TimerHandle | None = None
        self._due = 0.0

    def restart(self) -> None:
        self._due = self._now() + self._seconds
        if self._handle is None:
            self._handle = asyncio.get_running_loop().call_later(self._seconds, self._check)

    @property
    def share_left(self) -> float:
        return 1.0 if self._handle is None else (self._due - self._now()) / self._seconds

    def start_unless_running(self) -> None:
        if self._handle is None:
            self.restart()

    def stop(self) -> None:
        if self._handle is not None:
            self._handle.cancel()
            self._handle = None

    def _check(self) -> None:
        left = self._due - self._now()
        if left > 0:
            self._handle = asyncio.get_running_loop().call_later(max(left, PAUSED_POLL), self._check)
        else:
            self._handle = None
            self._expired()
