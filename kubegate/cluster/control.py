"""The control stream: the first stream of a link, on which its two ends talk about themselves."""

from time import monotonic
from typing import Self

from kubegate.cluster.messages import ControlError, Hello, Message, Refusal, decode, encode
from kubegate.wire.lines import Lines
from kubegate.wire.link import CONTROL_AUTHORITY, Link
from kubegate.wire.stream import Stream


class RefusedError(ControlError):
    """The peer will not have this link. The message is its reason."""


class Control:
    """One greenlet may receive, and anyone may send. Every failure is an OSError."""

    def __init__(self, stream: Stream) -> None:
        self._lines = Lines(stream)

    @classmethod
    def open(cls, link: Link, timeout: float) -> Self:
        """For the side that opens streams."""
        return cls(link.open(CONTROL_AUTHORITY, timeout))

    @classmethod
    def accept(cls, stream: Stream) -> Self:
        """For the other side, with a stream whose authority is CONTROL_AUTHORITY."""
        stream.accept()
        return cls(stream)

    def send(self, message: Message) -> None:
        """Never blocks. Once the stream has ended it does nothing."""
        self._lines.send_line(encode(message))

    def receive(self, timeout: float | None = None) -> Message:
        """The next message of a known type. Raises ControlError or TimeoutError."""
        give_up_at = None if timeout is None else monotonic() + timeout
        while True:
            left = None if give_up_at is None else max(0.0, give_up_at - monotonic())
            try:
                line = self._lines.read_line(left)
            except TimeoutError:
                raise TimeoutError(f"no control message within {timeout:g} s") from None
            except ConnectionError as error:
                raise ControlError(str(error)) from None
            if (message := decode(line)) is not None:
                return message

    def receive_hello(self, timeout: float) -> Hello:
        """The peer's first message. A refusal in its place raises RefusedError."""
        message = self.receive(timeout)
        if isinstance(message, Refusal):
            raise RefusedError(message.reason)
        if not isinstance(message, Hello):
            raise ControlError("the peer did not begin with a hello")
        return message

    def greet(self, hello: Hello, timeout: float) -> Hello:
        """Speak first, and return the peer's answer."""
        self.send(hello)
        return self.receive_hello(timeout)
