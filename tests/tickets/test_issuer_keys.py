"""What a gate process keeps of an issuer that the policy loses."""

import gevent
from gevent.event import Event

from gateway.oidc import discovery
from gateway.tickets.issuer_keys import IssuerKeys
from gateway.tickets.policy import Policy
from kubegate.runtime.tasks import Tasks
from tests.oidc.provider import provider
from tests.support import eventually


def test_a_fetch_that_ends_as_its_issuer_is_withdrawn_brings_no_keys_back(tmp_path, monkeypatch):
    real_fetch, fetched, go_on = discovery.fetch_keys, Event(), Event()

    def held_fetch(*source):
        found = real_fetch(*source)
        fetched.set()
        go_on.wait()
        return found

    monkeypatch.setattr(discovery, "fetch_keys", held_fetch)
    keys, tasks = IssuerKeys(tmp_path), Tasks()
    with provider(tmp_path) as idp:
        keys.start(tasks, Policy().trust_issuer(idp.trusted()))
        eventually(fetched.is_set)
    go_on.set()
    keys.follow(Policy())
    gevent.idle()
    tasks.stop()
    assert keys.keys == {}
