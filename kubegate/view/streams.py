"""The streams on which a tunnel fetches a document from an agent's host."""

from collections.abc import Mapping

from gevent.event import Event

from kubegate.link.connection import Link
from kubegate.link.dials import ROUTE_HEADER
from kubegate.link.stream import Stream
from kubegate.wire.ends import Bytes, End, join
from kubegate.wire.sockets import deadline

REPORT_ROUTE = "report"
# The authorities. Any other is "PART:1", and asks for that daemon's status.
METRICS, SHARED_METRICS = "metrics:1", "shared-metrics:1"
# The answer to SHARED_METRICS if another tunnel gets them.
SCRAPED_ELSEWHERE = b"null"

_HEADERS: Mapping[str, str] = {ROUTE_HEADER: REPORT_ROUTE}


def fetch(link: Link, authority: str, limit: int, timeout: float) -> bytes:
    """Ask for a document of at most `limit` bytes. Raises StreamRefusedError, or an OSError."""
    stream, body = link.open(authority, timeout, _HEADERS), _Body(limit)
    try:
        with deadline(timeout, "the agent's answer"):
            join(stream, body)
            stream.write_eof()
            body.ended.wait()
    finally:
        stream.abort("the answer is no longer wanted")
    if body.cause is not None:
        raise ConnectionError(body.cause)
    return bytes(body.data)


def answer(stream: Stream, document: bytes) -> None:
    """Accept the stream, and send the document as fast as the tunnel takes it."""
    stream.accept()
    join(stream, End())
    stream.write(document)
    stream.write_eof()


class _Body(End):
    """Collects what its peer reads."""

    __slots__ = ("_limit", "data", "ended")

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit
        self.data, self.ended = bytearray(), Event()

    def write(self, data: Bytes) -> None:
        if len(self.data) + len(data) > self._limit:
            self.abort(f"the answer is larger than {self._limit >> 10} KiB")
        else:
            self.data += data

    def write_eof(self) -> None:
        self._close(None)

    def _release(self, cause: str | None) -> None:
        self.ended.set()
