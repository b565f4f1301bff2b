import socket

import gevent
import pytest

from kubegate.runtime.errors import SettingError
from kubegate.wire.address import HostPort
from kubegate.wire.binding import IN_USE, Binder

ABSENT = HostPort("192.0.2.77", 1234)  # Only ever bound to, which sends nothing.


def test_a_busy_port_is_reported_once_and_taken_when_it_is_free():
    causes = []
    with socket.create_server(("127.0.0.1", 0)) as holder:
        binder = Binder(HostPort(*holder.getsockname()), causes.append)
        assert (binder.attempt(), binder.attempt()) == (None, None)
        assert causes == [binder.cause] == ["address already in use"]
        gevent.spawn_later(0.01, holder.close)
        with binder.wait() as sock:
            assert (sock.getsockname(), binder.cause) == (binder.address, None)


def test_only_the_named_errors_are_waited_for():
    assert Binder(ABSENT, len).attempt() is None
    with pytest.raises(SettingError, match=f"cannot listen on {ABSENT}: cannot assign"):
        Binder(ABSENT, len, wait_for=IN_USE).attempt()
