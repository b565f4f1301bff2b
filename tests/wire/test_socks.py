"""Whatever a SOCKS5 proxy answers, and in whatever pieces, the result is a tunnel or an OSError."""

import io
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubegate.wire.address import HostPort
from kubegate.wire.socks import request_socks_tunnel

TARGET = HostPort("lb.example", 6443)
GRANTED = b"\5\0" + b"\5\0\0"


class Scripted(io.BytesIO):
    """A socket that gives these bytes one at a time."""

    def recv(self, size):
        return self.read(1)

    def sendall(self, data):
        pass


@pytest.mark.parametrize("bound", [b"\1" + bytes(4), b"\4" + bytes(16), b"\3\5proxy"])
def test_nothing_beyond_the_answer_is_read(bound):
    sock = Scripted(GRANTED + bound + b"\0\1" + b"the server's")
    request_socks_tunnel(sock, TARGET, None)
    assert sock.read() == b"the server's"


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (b"HTTP/1.1 400 Bad Request", "does not speak SOCKS5"),
        (b"\5\xff", "asks for a login"),
        (b"\5\0\5\4\0\1" + bytes(6), "host unreachable"),
        (GRANTED, "closed the connection"),
    ],
)
def test_a_failure_names_its_cause(answer, cause):
    with pytest.raises(OSError, match=cause):
        request_socks_tunnel(Scripted(answer), TARGET, None)


@given(st.sampled_from([b"", b"\5\2", GRANTED, GRANTED + b"\3\3"]), st.binary(max_size=40))
def test_any_answer_raises_nothing_but_an_oserror(start, rest):
    with suppress(OSError):
        request_socks_tunnel(Scripted(start + rest), TARGET, (b"me", b"secret"))
