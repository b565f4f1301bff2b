import gevent
import psutil
import pytest

from kubegate.link.flow import BufferBudget
from kubegate.runtime import log
from kubegate.wire.socket_end import SocketEnd
from tests.wire.bench import Bench, until


@pytest.fixture
def bench(monkeypatch):
    """Sockets and links. Afterwards nothing is left open or held, and nothing has crashed."""
    defects = []
    monkeypatch.setattr(log, "defect", lambda where, failure: defects.append(failure))
    with Bench() as warm:  # The loop and the shared pipe keep their descriptors for good.
        warm.warm_up()
    descriptors = psutil.Process().num_fds
    before = descriptors()
    with gevent.Timeout(120), Bench() as made:
        yield made
    until(lambda: descriptors() <= before)
    assert (BufferBudget.total, SocketEnd.backlogged, defects) == (0, 0, [])
