"""The receiving half of a link: payload straight to its stream, other frames to the link."""

from collections.abc import Callable, Mapping
from time import monotonic
from typing import TypeAlias

from h2.errors import ErrorCodes

from kubegate.link import frames
from kubegate.link.flow import PreauthLimit
from kubegate.link.frames import DATA, Frame, FrameReader, ViolationError
from kubegate.link.sender import Sender
from kubegate.link.stream import Stream
from kubegate.runtime import log
from kubegate.runtime.timer import Timer
from kubegate.wire.ends import Bytes, End

# Frames of plain payload that one link may pass on before the other links get their turn.
TURN_BUDGET = 1024
OTHER_FRAME_COST = 8

# The streams' windows bound the memory, so the connection's is too large ever to hold them up.
CONNECTION_WINDOW = 1 << 30
# It is still updated, after this long without a frame from us and this many bytes from the peer.
# That shows a peer whose ping is queued behind its own data that we are alive.
WINDOW_UPDATE_SECONDS = 0.25
WINDOW_UPDATE_BYTES = 16 << 10

OnFrame: TypeAlias = Callable[[int, int, int, Bytes], None]


class Receiver(End):
    """The End that is joined to the link's transport. It parses what arrives, and dispatches it.

    `on_failure` gets the cause, and an error code if the peer should be told.
    """

    def __init__(
        self,
        streams: Mapping[int, Stream],
        sender: Sender,
        reader: FrameReader,
        on_frame: OnFrame,
        on_failure: Callable[[str, ErrorCodes | None], None],
        preauth: bool = False,
    ) -> None:
        super().__init__()
        self._streams, self._sender, self._reader = streams, sender, reader
        self._on_frame, self._on_failure = on_frame, on_failure
        self.received_at = monotonic()
        self.discarding = self._dispatching = False
        self.preauth_limit = PreauthLimit() if preauth else None
        self._uncredited = 0
        self._deferred: list[Frame] = []
        self._eof_deferred = False
        sender.send(frames.window_update(0, CONNECTION_WINDOW - frames.DEFAULT_WINDOW))

    def lift_preauth_limit(self) -> None:
        self.preauth_limit = None

    def discard_input(self) -> None:
        """Drop whatever arrives from now on."""
        self.discarding = True

    def has_input(self) -> bool:
        return bool(self._deferred) or self.peer.has_input()

    def pause(self) -> None:
        self._sender.set_congested(True)

    def resume(self) -> None:
        self._sender.set_congested(False)

    def flush(self) -> None:
        self._sender.flush()

    def write(self, data: Bytes) -> None:
        # A transport that fails on a write hands over its last input, which must overtake no frame.
        if self.discarding or self._dispatching:
            return
        now = self.received_at = monotonic()
        self._dispatching = True
        try:
            batch = self._deferred or self._reader.feed(data)
            if self.preauth_limit is not None:
                self.preauth_limit.charge(len(data), len(batch))
            self._dispatch(batch)
        except ViolationError as violation:
            self._on_failure(f"the peer sent {violation}", violation.code)
        except Exception as failure:
            log.defect("link", failure)
            self._on_failure("internal error", ErrorCodes.INTERNAL_ERROR)
        finally:
            self._dispatching = False
        owed = self._uncredited
        if owed >= WINDOW_UPDATE_BYTES and (
            now - self._sender.sent_at > WINDOW_UPDATE_SECONDS or owed > CONNECTION_WINDOW // 2
        ):
            self._sender.send(frames.window_update(0, owed))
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
                Timer().start(0, self._dispatch_deferred)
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

    def _dispatch_deferred(self) -> None:
        """Go on with the frames that the last turn's budget did not cover."""
        batch = self._deferred
        try:
            self.write(b"")
            if self._deferred is batch:  # None was deferred again.
                self._deferred = []
                self.peer.resume()
                if self._eof_deferred:
                    self.write_eof()
        except Exception as failure:
            log.defect("link", failure)
            self._on_failure("internal error", None)
