"""A real gate and a proxy's plain relays: to whom it offers them, and whose it takes."""

import time
from contextlib import suppress

import pytest

from demo import objects
from demo.client import dial
from demo.stack import OUTSIDER
from kubegate.link.messages import RELAY_PREAMBLE, Readiness, RelayOffer
from tests.gate.rig import rig
from tests.gate.test_links import TIMEOUT, connect, greet, next_of, reaches_api_server  # noqa: F401
from tests.gate.wire import client_hello, proxy_v2
from tests.support import eventually


@pytest.fixture(scope="module")
def r():
    with rig() as made:
        yield made


def is_answered(sock, *pieces):
    with sock, suppress(ConnectionError):
        for piece in pieces or (RELAY_PREAMBLE + client_hello(),):
            sock.sendall(piece)
            time.sleep(0.02)
        return bool(sock.recv(1))
    return False


def test_a_node_inside_is_relayed_however_its_first_bytes_are_cut(r):
    whole = RELAY_PREAMBLE + client_hello()
    for cut in (1, len(RELAY_PREAMBLE) - 1, len(RELAY_PREAMBLE), len(RELAY_PREAMBLE) + 1):
        assert is_answered(dial(r.host.address, source=r.worker.ip), whole[:cut], whole[cut:])
    assert r.count(path="relay", verdict="admitted", reason="inside") == 4


@pytest.mark.parametrize("mode", ["enforce", "audit"])
def test_an_outsider_is_closed_without_an_answer_in_either_mode(mode):
    with rig("--mode", mode) as r:
        assert not is_answered(r.from_balancer(proxy_v2(OUTSIDER)))
        assert r.count(path="relay", verdict="refused", reason="source_not_allowed") == 1


def test_the_offer_follows_a_node_out_of_the_cluster_and_back(r, connect):  # noqa: F811
    link = connect(r.worker.ip, r.worker.identity)
    control = greet(link, plain_relay=True)
    assert next_of(control, RelayOffer).open
    r.stack.store.put(objects.node(r.worker.name, r.worker.pod_ip(77)))
    try:
        assert not next_of(control, RelayOffer).open
        assert reaches_api_server(link)
    finally:
        r.stack.store.put(objects.node(r.worker.name, r.worker.ip))
    assert next_of(control, RelayOffer).open


def test_an_admitted_address_gets_no_relay_which_would_end_with_its_admission(r, connect):  # noqa: F811
    address = "198.51.100.7"
    r.stack.kubegate("admit", address, "--kubeconfig", r.stack.kubeconfig)

    def is_admitted():
        """Until it is, the door answers."""
        answered = is_answered(r.from_balancer(proxy_v2(address)), client_hello())
        return answered and r.count(reason="admission")

    eventually(is_admitted, "the admission")
    assert not next_of(greet(connect(address), plain_relay=True), RelayOffer).open


def test_a_proxy_that_takes_no_offer_gets_none(r, connect):  # noqa: F811
    control = greet(connect(r.worker.ip))
    while not isinstance(message := control.receive(TIMEOUT), Readiness):
        assert not isinstance(message, RelayOffer)
