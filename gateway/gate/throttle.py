"""A bound on the attempts that one outsider can waste.

A TLS handshake costs the gate some milliseconds and a stranger one packet. Seats bound the memory
that a flood takes; this bounds the processor time, for want of which nobody else would be accepted.
"""

from collections.abc import Hashable

from kubegate.runtime.backoff import TokenBucket

# Of attempts that do not end in admission. The burst is twice an outsider's seats.
WASTED_BURST = 512
WASTED_PER_SECOND = 20
MAX_PARTIES = 4096  # Beyond this the longest unseen is forgotten, and so starts afresh.


class Throttle:
    def __init__(self) -> None:
        self._buckets: dict[Hashable, TokenBucket] = {}  # The longest unseen first.

    def charge(self, party: Hashable, now: float) -> bool:
        """Whether this party may have another attempt."""
        bucket = self._buckets.pop(party, None) or TokenBucket(WASTED_PER_SECOND, WASTED_BURST)
        self._buckets[party] = bucket
        if len(self._buckets) > MAX_PARTIES:
            del self._buckets[next(iter(self._buckets))]
        return bucket.take(now)

    def refund(self, party: Hashable, now: float) -> None:
        """The attempt led to an admission, so it does not count."""
        if bucket := self._buckets.get(party):
            bucket.take(now, -1)
