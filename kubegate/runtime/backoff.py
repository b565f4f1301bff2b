"""Exponential backoff for retries, and a token bucket for rate limits."""

import random


class Backoff:
    """Retry delays that double from `first` to `most`, with jitter so that nodes spread out."""

    def __init__(self, first: float, most: float) -> None:
        self._first, self._most = first, most
        self._ceiling = first

    def next(self) -> float:
        delay = random.uniform(self._ceiling / 2, self._ceiling)
        self._ceiling = min(self._ceiling * 2, self._most)
        return delay

    def reset(self) -> None:
        self._ceiling = self._first


class TokenBucket:
    """A rate limit of `burst` at once and `rate` a second. The caller supplies the clock."""

    __slots__ = ("_burst", "_counted_at", "_rate", "_tokens")

    def __init__(self, rate: float, burst: float) -> None:
        self._rate, self._burst = rate, burst
        self._tokens = burst
        self._counted_at = 0.0

    def take(self, now: float, cost: float = 1) -> bool:
        """Spend `cost` if the bucket holds that much."""
        earned = (now - self._counted_at) * self._rate
        self._tokens, self._counted_at = min(self._burst, self._tokens + earned), now
        if self._tokens < cost:
            return False
        self._tokens -= cost
        return True
