"""What a named key has in flight and has used, against its limits."""

import asyncio
import math
import time
from collections.abc import Callable
from functools import cache

from ..config.keys import NamedKey
from ..errors import RateLimited
from ..metrics import Metrics

MINUTE = 60
ROOM_POLL = 0.05  # seconds


class Account:
    """Tokens come from a bucket that holds a minute's worth. What a running request overdraws is paid off later."""

    def __init__(self, key: NamedKey, metrics: Metrics) -> None:
        self.key = key  # replaced when the file changes
        self._in_flight = 0
        self._spent, self._spent_at = 0.0, time.monotonic()
        self._refusals = metrics.key_refusals
        self._prompt_tokens = metrics.key_prompt_tokens.labels(key.name)
        self._generated_tokens = metrics.key_generated_tokens.labels(key.name)

    def count(self, prompt_tokens: int, generated_tokens: int) -> None:
        self._prompt_tokens.inc(prompt_tokens)
        self._generated_tokens.inc(generated_tokens)
        self._refill()
        self._spent += prompt_tokens + generated_tokens

    def _refill(self) -> None:
        now, rate = time.monotonic(), self.key.tokens_per_minute
        self._spent = max(0, self._spent - (now - self._spent_at) * rate / MINUTE) if rate else 0
        self._spent_at = now

    def _refusal(self) -> RateLimited | None:
        self._refill()
        name, rate, most = self.key.name, self.key.tokens_per_minute, self.key.max_requests
        if rate and self._spent >= rate:
            wait = math.floor((self._spent - rate) * MINUTE / rate) + 1
            return RateLimited(f"the key {name!r} has used its {rate} tokens a minute", "tokens_per_minute", wait)
        if most and self._in_flight >= most:
            return RateLimited(f"the key {name!r} has its {most} request(s) in flight", "max_requests", 1)
        return None

    def check(self) -> None:
        if refusal := self._refusal():
            self._refusals.labels(self.key.name, refusal.limit).inc()
            raise refusal

    async def wait_for_room(self) -> None:
        while self._refusal():  # noqa: ASYNC110 - room also comes with time, and with an edit of the keys
            await asyncio.sleep(ROOM_POLL)

    def admit(self) -> Callable[[], None]:
        """Returns what to call when the request has ended. Later calls of that do nothing."""
        self.check()
        self._in_flight += 1

        @cache
        def release() -> None:
            self._in_flight -= 1

        return release
