"""When a new replica stops waiting for agents, on a clock that only its own pauses move."""

from types import SimpleNamespace

import pytest

from gateway.tunnel import warm_up
from gateway.tunnel.warm_up import WITHOUT_LINKS_FACTOR, WarmUp

NEVER = 1000


def seconds_until_ready(monkeypatch, *, synced=True, forbidden=False, unserved=("w1",), links=()):
    clock = SimpleNamespace(now=0.0)

    def sleep(seconds):
        clock.now += seconds
        if clock.now >= NEVER:
            raise TimeoutError

    monkeypatch.setattr(warm_up, "monotonic", lambda: clock.now)
    monkeypatch.setattr(warm_up, "gevent", SimpleNamespace(sleep=sleep))
    waiting = WarmUp(
        30, SimpleNamespace(synced=synced, forbidden=forbidden), lambda: unserved, links
    )
    assert not waiting.check().ok
    waiting.run()
    assert waiting.check().ok
    return clock.now


@pytest.mark.parametrize(
    ("scene", "seconds"),
    [
        ({"unserved": ()}, 0),
        ({"links": ["w2"]}, 30),
        ({}, 30 * WITHOUT_LINKS_FACTOR),
        ({"synced": False, "forbidden": True, "unserved": ()}, 30),
    ],
    ids=["all served", "one node is down", "no agent has found it", "no chart yet"],
)
def test_the_wait_ends(monkeypatch, scene, seconds):
    assert seconds_until_ready(monkeypatch, **scene) == seconds


def test_a_replica_whose_credential_is_rejected_never_replaces_one_that_works(monkeypatch):
    with pytest.raises(TimeoutError):
        seconds_until_ready(monkeypatch, synced=False)
