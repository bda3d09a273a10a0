"""Counts a model's worker failures, and says how long to wait before the next start."""

FIRST_DELAY, LONGEST_DELAY = 0.25, 15.0


class Failures:
    def __init__(self, forgiven_after: float) -> None:
        self.count = 0
        self.no_start_before = 0.0
        self._forgiven_after = forgiven_after
        self._healthy_since: float | None = None

    def recovered(self, now: float) -> None:
        if self._healthy_since is None:
            self._healthy_since = now

    def record(self, now: float) -> None:
        """The first failure is mended at once; each further one doubles the wait."""
        if self._healthy_since is not None and now - self._healthy_since >= self._forgiven_after:
            self.count = 0
        self._healthy_since = None
        delay = min(LONGEST_DELAY, FIRST_DELAY * 2 ** min(self.count - 1, 16)) if self.count else 0.0
        self.count += 1
        self.no_start_before = now + delay

    def hold_off(self, now: float, *, briefly: bool = False) -> None:
        """For a start that failed while other workers serve: no reason to condemn the model, or to try again soon."""
        self.no_start_before = now + (FIRST_DELAY if briefly else LONGEST_DELAY)
