"""A circuit breaker: one process's memory of a model that keeps failing, or that has said to wait."""

import time

from trouper.errors import AuthError, CircuitOpen, ModelError, RateLimited


class Breaker:
    def __init__(self, failures: int, cooldown: float) -> None:
        self._allowed = failures
        self._cooldown = cooldown
        self._failures = 0
        self._last = ModelError("")
        self.open_until = 0.0

    @property
    def is_open(self) -> bool:
        return time.monotonic() < self.open_until

    def admit(self) -> None:
        """After the cooldown one call goes through, and the rest wait to hear how it fares."""
        if self._failures >= self._allowed:
            self.open_until = time.monotonic() + self._cooldown

    def refusal(self) -> ModelError:
        wait, last = self.open_until - time.monotonic(), self._last
        kind: type[ModelError] = CircuitOpen if self._failures >= self._allowed else RateLimited
        kind = kind if last.transient else ModelError.of_kind(last.kind)
        problem = f"The model is left alone for {max(wait, 1):.0f} s more, since it last failed: {last}"
        return kind(problem, transient=last.transient, retry_after=wait, unsent=True)

    def note(self, error: ModelError | None) -> None:
        """A refusal of one request shows that the model is there."""
        if error is None or not (error.transient or isinstance(error, AuthError | RateLimited)):
            self.open_until = 0 if self._failures >= self._allowed else self.open_until
            self._failures = 0
            return
        self._failures, self._last = self._failures + 1, error
        rest = self._cooldown if self._failures >= self._allowed else 0
        self.open_until = max(self.open_until, time.monotonic() + max(rest, error.retry_after or 0))
