"""The control stream: the first stream of a link, on which its two ends exchange messages."""

from time import monotonic
from typing import Self

from kubegate.link.connection import CONTROL_AUTHORITY, Link
from kubegate.link.lines import LineChannel
from kubegate.link.messages import ControlError, Hello, Message, Refusal, decode, encode
from kubegate.link.stream import Stream


class RefusedError(ControlError):
    """The peer refused the link. The message is its reason."""


class ControlStream:
    """Sends and receives messages. One greenlet may receive. Every failure is an OSError."""

    def __init__(self, stream: Stream) -> None:
        self._lines = LineChannel(stream)

    @classmethod
    def open(cls, link: Link, timeout: float) -> Self:
        """Open the control stream, on the side of a link that opens streams."""
        return cls(link.open(CONTROL_AUTHORITY, timeout))

    @classmethod
    def accept(cls, stream: Stream) -> Self:
        """Accept a stream whose authority is CONTROL_AUTHORITY, on the other side."""
        stream.accept()
        return cls(stream)

    def send(self, message: Message) -> None:
        """Send a message without blocking. Once the stream has ended it does nothing."""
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
        """Send our hello, and return the peer's."""
        self.send(hello)
        return self.receive_hello(timeout)
