"""Asking a SOCKS5 proxy (RFC 1928) for a connection. Every failure is an OSError."""

from socksio import ProtocolError, socks5

from kubegate.wire.address import HostPort
from kubegate.wire.sockets import Socket

_MAX_FIELD_BYTES = 255  # Each has one byte for its length.
_ADDRESS_BYTES = {1: 4, 4: 16}  # By address type. A name gives its own length.


def request_socks_tunnel(sock: Socket, target: HostPort, login: tuple[bytes, bytes] | None) -> None:
    """Have the proxy connect to `target`, whose name it looks up. The caller sets the deadline."""
    if login and max(map(len, login)) > _MAX_FIELD_BYTES:
        raise ConnectionError(f"a SOCKS5 user or password has {_MAX_FIELD_BYTES} bytes at most")
    try:
        _negotiate(sock, target, login)
    except ProtocolError:
        raise ConnectionError("the proxy does not speak SOCKS5") from None


def _negotiate(sock: Socket, target: HostPort, login: tuple[bytes, bytes] | None) -> None:
    methods = socks5.SOCKS5AuthMethod
    offered = [methods.NO_AUTH_REQUIRED, *([methods.USERNAME_PASSWORD] if login else [])]
    sock.sendall(socks5.SOCKS5AuthMethodsRequest(offered).dumps())
    method = socks5.SOCKS5AuthReply.loads(_read(sock, 2)).method
    if method not in offered:
        raise ConnectionError("the SOCKS5 proxy asks for a login that its URL does not give")
    if login and method == methods.USERNAME_PASSWORD:
        sock.sendall(socks5.SOCKS5UsernamePasswordRequest(*login).dumps())
        if not socks5.SOCKS5UsernamePasswordReply.loads(_read(sock, 2)).success:
            raise ConnectionError("the SOCKS5 proxy refused the user or the password")
    request = socks5.SOCKS5CommandRequest.from_address(socks5.SOCKS5Command.CONNECT, target)
    sock.sendall(request.dumps())
    head = _read(sock, 5)
    rest = _read(sock, _ADDRESS_BYTES.get(head[3], head[4] + 1) + 1)
    code = socks5.SOCKS5Reply.loads(head + rest).reply_code
    if code != socks5.SOCKS5ReplyCode.SUCCEEDED:
        raise ConnectionError(f"the SOCKS5 proxy answered: {code.name.lower().replace('_', ' ')}")


def _read(sock: Socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := sock.recv(size - len(data))):
            raise ConnectionAbortedError("the SOCKS5 proxy closed the connection")
        data += more
    return data
