"""Parses the body of a watch: one JSON object a line, in chunks that may end anywhere."""

from dataclasses import dataclass

from kubegate.cluster import objects
from kubegate.cluster.http import HttpError, parse_object
from kubegate.cluster.objects import Object

# etcd holds at most 1.5 MiB an object, and JSON is a few times larger than what it stores.
MAX_EVENT_BYTES = 16 * 1024 * 1024


@dataclass(frozen=True)
class WatchEvent:
    """One event of a watch."""

    kind: str  # ADDED, MODIFIED, DELETED, BOOKMARK or ERROR
    object: Object


class EventParser:
    """Turns the chunks of a watch into events."""

    def __init__(self) -> None:
        self._unfinished = bytearray()

    def feed(self, data: bytes) -> list[WatchEvent]:
        """The events that `data` completes. Raises HttpError on anything else than events."""
        *ends, rest = data.split(b"\n")
        events = []
        for end in ends:
            self._buffer(end)
            line, self._unfinished = bytes(self._unfinished), bytearray()
            if line.strip():
                events.append(_event(line))
        self._buffer(rest)
        return events

    def _buffer(self, piece: bytes) -> None:
        if len(self._unfinished) + len(piece) > MAX_EVENT_BYTES:
            raise HttpError(f"a watch event is larger than {MAX_EVENT_BYTES >> 20} MiB")
        self._unfinished += piece


def _event(line: bytes) -> WatchEvent:
    fields = parse_object(line)
    kind, obj = objects.text(fields, "type"), fields.get("object")
    if not kind or not isinstance(obj, dict):
        raise HttpError("a watch event lacks its type or its object")
    return WatchEvent(kind, obj)
