"""The receiving half of a link: payload straight to its stream, other frames to the link."""

from collections.abc import Callable, Mapping
from time import monotonic
from typing import TypeAlias

import gevent
from h2.errors import ErrorCodes

from kubegate.runtime import log
from kubegate.wire import frames
from kubegate.wire.ends import Bytes, End
from kubegate.wire.flow import Trial
from kubegate.wire.frames import DATA, Frame, FrameReader, ViolationError
from kubegate.wire.outlet import Outlet
from kubegate.wire.stream import Stream

# Frames of plain payload that one link may pass on before the other links get their turn.
TURN_BUDGET = 1024
OTHER_FRAME_COST = 8

# Streams' windows bound the memory, so the connection's is kept out of their way. Its updates
# also tell a sender whose pings are stuck behind its own data that we are alive.
CONNECTION_WINDOW = 1 << 30
SIGN_OF_LIFE_SECONDS = 0.25
SIGN_OF_LIFE_BYTES = 16 << 10

OnFrame: TypeAlias = Callable[[int, int, int, Bytes], None]


class Inlet(End):
    """The End that is joined to the link's transport."""

    def __init__(
        self,
        streams: Mapping[int, Stream],
        outlet: Outlet,
        reader: FrameReader,
        on_frame: OnFrame,
        on_failure: Callable[[str, ErrorCodes | None], None],
    ) -> None:
        super().__init__()
        self._streams, self._outlet, self._reader = streams, outlet, reader
        self._on_frame, self._on_failure = on_frame, on_failure
        self.heard_at = monotonic()
        self.discarding = False
        self.trial: Trial | None = None
        self._uncredited = 0
        self._deferred: list[Frame] = []
        self._eof_deferred = False
        outlet.send(frames.window_update(0, CONNECTION_WINDOW - frames.DEFAULT_WINDOW))

    def has_input(self) -> bool:
        return bool(self._deferred) or self.peer.has_input()

    def pause(self) -> None:
        self._outlet.set_congested(True)

    def resume(self) -> None:
        self._outlet.set_congested(False)

    def write(self, data: Bytes) -> None:
        if self.discarding:
            return
        now = self.heard_at = monotonic()
        try:
            batch = self._deferred or self._reader.feed(data)
            if self.trial is not None:
                self.trial.charge(len(data), len(batch))
            self._dispatch(batch)
        except ViolationError as violation:
            self._on_failure(f"the peer sent {violation}", violation.code)
        except Exception as failure:
            log.defect("link", failure)
            self._on_failure("internal error", ErrorCodes.INTERNAL_ERROR)
        owed = self._uncredited
        if owed >= SIGN_OF_LIFE_BYTES and (
            now - self._outlet.sent_at > SIGN_OF_LIFE_SECONDS or owed > CONNECTION_WINDOW // 2
        ):
            self._outlet.send(frames.window_update(0, owed))
            self._uncredited = 0

    def write_eof(self) -> None:
        self._eof_deferred = bool(self._deferred)
        if not self._eof_deferred:
            self._on_failure("the peer closed the connection", None)

    def _dispatch(self, batch: list[Frame]) -> None:
        streams, budget = self._streams, TURN_BUDGET
        for index, (kind, flags, stream_id, payload) in enumerate(batch):
            if budget <= 0:
                self._deferred = batch[index:]
                self.peer.pause()
                gevent.get_hub().loop.timer(0).start(self._take_up_deferred)
                return
            if kind == DATA:
                self._uncredited += len(payload)
                stream = streams.get(stream_id)
                if stream is not None and stream.may_receive and payload and not flags:
                    budget -= 1
                    stream.receive(payload)
                    continue
            if self.discarding:
                return
            budget -= OTHER_FRAME_COST
            self._on_frame(kind, flags, stream_id, payload)

    def _take_up_deferred(self) -> None:
        batch = self._deferred
        self.write(b"")
        if self._deferred is batch:  # Nothing was put off again.
            self._deferred = []
            self.peer.resume()
            if self._eof_deferred:
                self.write_eof()
