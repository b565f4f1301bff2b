"""The balancer's name, while DNS hangs, fails or changes."""

import socket
import threading

import gevent
import pytest

from kubegate.runtime.threads import LOOKUPS
from kubegate.wire.address import HostPort
from proxy.resolver import CachingResolver
from tests.wire.bench import until

NAME, OLD, NEW = (HostPort(host, 6443) for host in ("lb.test", "127.0.0.1", "127.0.0.2"))


class Dns:
    def __init__(self):
        self.answer, self.asked, self.working = OLD, 0, threading.Event()
        self.working.set()

    def getaddrinfo(self, *_, **__):
        self.asked += 1
        self.working.wait(60)
        if self.answer is None:
            raise socket.gaierror("no such name")
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", self.answer)]


@pytest.fixture
def dns(monkeypatch):
    dns = Dns()
    monkeypatch.setattr(socket, "getaddrinfo", dns.getaddrinfo)
    yield dns
    dns.working.set()
    # Equal lookups share one run, so one left over would give the next test this test's answer.
    gevent.idle()
    until(lambda: not LOOKUPS.is_busy(f"looking up {NAME.host}"))


def test_the_last_answer_serves_while_one_lookup_hangs(dns):
    resolver = CachingResolver(NAME)
    assert resolver.addresses(30) == [OLD]
    dns.working.clear()
    dns.answer = NEW
    assert all(resolver.addresses(600) == [OLD] for _ in range(20))
    until(lambda: dns.asked == 2)
    dns.working.set()
    until(lambda: resolver.addresses(30) == [NEW])


def test_a_failed_lookup_is_an_error_only_before_the_first_answer(dns):
    resolver, dns.answer = CachingResolver(NAME), None
    with pytest.raises(OSError, match="no such name"):
        resolver.addresses(30)
    dns.answer = OLD
    assert resolver.addresses(30) == [OLD]
    dns.answer = None
    assert resolver.addresses(30) == [OLD]


def test_the_first_lookup_has_a_deadline(dns):
    dns.working.clear()
    with pytest.raises(TimeoutError, match="name lookup"):
        CachingResolver(NAME).addresses(0.05)
