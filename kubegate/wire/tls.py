"""TLS over memory BIOs, so that all waiting is left to gevent.

A TlsSocket serves the blocking start of a connection. A TlsEnd then carries it.
"""

import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Self, TypeVar

from cryptography import x509
from OpenSSL import SSL

from kubegate.wire.ends import Bytes
from kubegate.wire.socket_end import SocketEnd
from kubegate.wire.sockets import LINUX, Socket

T = TypeVar("T")

RECORD_SIZE = 16384
BIO_SIZE = 4 * RECORD_SIZE  # A memory BIO never shrinks, so it is given this much at a time.

# What the kernel may hold unsent. More would only queue ahead of a small, urgent message.
UNSENT_LIMIT = 256 << 10
_TCP_NOTSENT_LOWAT = 25  # From linux/tcp.h. Some builds of Python, such as conda-forge's, lack it.

_CODES = SSL.X509VerificationCodes
_VERIFY_FAILURES = {
    _CODES.ERR_CERT_HAS_EXPIRED: "has expired",
    _CODES.ERR_CERT_NOT_YET_VALID: "is not valid yet; check the clocks",
    _CODES.ERR_INVALID_PURPOSE: "is not meant for this use",
}


class TlsError(ConnectionError):
    """The handshake or a record failed."""


def _explain(connection: SSL.Connection, error: SSL.Error) -> TlsError:
    if (code := connection.get_app_data()) is not None:
        why = _VERIFY_FAILURES.get(code, "is not signed by a trusted CA")
        return TlsError(f"the peer's certificate {why}")
    stack = error.args[0] if error.args else None
    return TlsError(f"TLS: {stack[0][-1] if stack and isinstance(stack, list) else 'failed'}")


def _output(connection: SSL.Connection, expected: int = 0) -> bytes:
    """All that OpenSSL has to send, after it was given `expected` bytes to encrypt."""
    size, data = expected + (expected >> 8) + 4096, b""
    try:
        while len(more := connection.bio_read(size)) == size:
            data += more
    except SSL.WantReadError:
        return data
    return data + more


class TlsSocket:
    """A TLS connection with blocking calls, for one greenlet, which sets its own deadlines.

    It owns the socket. Errors are OSErrors. `early` is what was already read from the socket.
    """

    def __init__(
        self,
        sock: Socket,
        context: SSL.Context,
        *,
        server_side: bool,
        server_name: str | None = None,
        early: bytes = b"",
    ) -> None:
        self.sock = sock
        self._connection = SSL.Connection(context, None)
        if server_side:
            self._connection.set_accept_state()
        else:
            self._connection.set_connect_state()
        if server_name:
            self._connection.set_tlsext_host_name(server_name.encode())
        if early:
            self._connection.bio_write(early)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def handshake(self) -> None:
        """Do the handshake. A TLS 1.3 client ends it before its certificate is judged."""
        try:
            self._drive(self._connection.do_handshake)
        except EOFError:
            raise TlsError("the peer closed the connection during the TLS handshake") from None
        self._flush()

    @property
    def alpn(self) -> str:
        """The protocol agreed on, or an empty string."""
        return self._connection.get_alpn_proto_negotiated().decode()

    @property
    def peer_certificate(self) -> x509.Certificate | None:
        """The peer's certificate. Its chain is verified; its names are for the caller to check."""
        try:
            return self._connection.get_peer_certificate(as_cryptography=True)
        except (ValueError, x509.InvalidVersion) as error:
            raise TlsError("the peer's certificate is malformed") from error

    @property
    def peer_chain(self) -> list[x509.Certificate]:
        """The certificates as a server sent them, its own first, or those after a client's own."""
        try:
            return self._connection.get_peer_cert_chain(as_cryptography=True) or []
        except (ValueError, x509.InvalidVersion) as error:
            raise TlsError("the peer's certificate is malformed") from error

    def export_secret(self, label: bytes) -> bytes:
        """A value that only the two ends of this connection can work out (RFC 8446, 7.5)."""
        return self._connection.export_keying_material(label, 32)

    def recv(self, size: int) -> bytes:
        try:
            return self._drive(lambda: self._connection.recv(min(size, RECORD_SIZE)))
        except EOFError:
            return b""

    def sendall(self, data: bytes) -> None:
        if data:
            self._drive(lambda: self._connection.send(data))
            self._flush(len(data))

    def into_end(self, early: bytes = b"") -> "TlsEnd":
        """Turn the connection into an End. `early` is plain text that was read and not used."""
        return TlsEnd(self.sock, self._connection, early)

    def close(self) -> None:
        """Close without waiting. Does nothing after `into_end`."""
        if self.sock.fileno() >= 0:
            with suppress(SSL.Error, OSError):
                self._connection.shutdown()
                self.sock.setblocking(False)
                self._flush()
        self.sock.close()

    def _flush(self, expected: int = 0) -> None:
        if data := _output(self._connection, expected):
            self.sock.sendall(data)

    def _drive(self, step: Callable[[], T]) -> T:
        while True:
            try:
                return step()
            except SSL.WantReadError:
                self._flush()
            except SSL.ZeroReturnError:
                raise EOFError from None
            except SSL.Error as error:
                with suppress(OSError):
                    self._flush()  # The alert tells the peer why.
                raise _explain(self._connection, error) from None
            if not (data := self.sock.recv(RECORD_SIZE)):
                raise EOFError
            self._connection.bio_write(data)


class TlsEnd(SocketEnd):
    """An established TLS connection as an End. Its byte count is of plain text."""

    __slots__ = ("_connection", "_plain")

    _FIRST_READ = 2 * RECORD_SIZE  # Less than a whole record, with its overhead, decrypts nothing.
    _PRIORITY = -1  # It is read after the plain sockets that are readable in the same turn.

    def __init__(self, sock: Socket, connection: SSL.Connection, plain: bytes) -> None:
        if LINUX:
            with suppress(OSError):  # Not TCP, or reset already.
                sock.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, UNSENT_LIMIT)
        super().__init__(sock)
        self._connection, self._plain = connection, plain

    def _on_readable(self) -> None:
        # What the plain sockets gave a link leaves first, so that both its ends work at once.
        self.peer.flush()
        if not (self.paused or self.closed):
            super()._on_readable()

    def _deliver_early(self) -> None:
        plain, self._plain = self._plain, b""
        if not self._eof_read:
            self._deliver(b"", plain)  # Records may have come with the handshake.

    def _deliver(self, data: bytes, plain: bytes = b"") -> None:
        connection, failure = self._connection, None
        records = [plain] if plain else []
        for piece in (data,) if len(data) <= BIO_SIZE else _slices(data):
            try:
                if piece:
                    connection.bio_write(piece)
                while True:
                    records.append(connection.recv(RECORD_SIZE))
            except SSL.WantReadError:
                pass
            except SSL.Error as error:
                failure = error.with_traceback(None)
                break
        if records:
            super()._deliver(b"".join(records))
        if isinstance(failure, SSL.ZeroReturnError):
            self._on_eof()
        elif failure is not None:
            self.abort(str(_explain(connection, failure)))

    def write(self, data: Bytes) -> None:
        if self.closed:
            return
        connection, records = self._connection, []
        try:
            for piece in (data,) if len(data) <= BIO_SIZE else _slices(data):
                connection.send(piece)
                records.append(_output(connection, len(piece)))
        except SSL.Error as error:
            self.abort(str(_explain(connection, error)))
        else:
            super().write(b"".join(records))

    def write_eof(self) -> None:
        if self.closed:
            return
        with suppress(SSL.Error):
            self._connection.shutdown()
        if close_notify := _output(self._connection):
            super().write(close_notify)
        super().write_eof()

    def _release(self, cause: str | None) -> None:
        del self._connection  # With its buffers, without waiting for whoever still holds this End.
        super()._release(cause)


def _slices(data: Bytes) -> list[Bytes]:
    view = memoryview(data)
    return [view[at : at + BIO_SIZE] for at in range(0, len(view), BIO_SIZE)]
