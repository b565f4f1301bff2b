"""Taking turns, against one stored object. tests/cluster/test_rollout.py has the real Lease."""

import pytest

from cli.setup import lease
from cli.setup.lease import Lease
from kubegate.cluster.api import ApiError
from tests.support import eventually


class OneObjectApi:
    """Refuses a stale write, as the API server does. `errors` are raised first, one a call."""

    def __init__(self, *errors):
        self.stored, self.writes, self.errors = None, 0, list(errors)

    @property
    def holder(self):
        return self.stored and self.stored["spec"]["holderIdentity"]

    def _fail_if_told(self):
        if self.errors:
            raise ApiError(self.errors.pop(), "told to fail")

    def get_object(self, path):
        self._fail_if_told()
        if self.stored is None:
            raise ApiError(404, "not found")
        return self.stored

    def put(self, path, body):
        self._fail_if_told()
        if self.stored and body["metadata"] != self.stored["metadata"]:
            raise ApiError(409, "conflict")
        self.writes += 1
        self.stored = body | {"metadata": {"resourceVersion": str(self.writes)}}

    post = put

    def delete(self, path):
        self._fail_if_told()
        self.stored = None


@pytest.fixture(autouse=True)
def _brisk(monkeypatch):
    monkeypatch.setattr(lease, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.01)


def held_by(name):
    api = OneObjectApi()
    api.put("", {"metadata": {}, "spec": {"holderIdentity": name}})
    return api


def test_the_holder_renews_through_another_api_server_and_lets_go():
    down, up = OneObjectApi(*[0] * 100_000), OneObjectApi()
    with Lease("cp1", lambda: [down, up]).held(pytest.fail):
        eventually(lambda: up.writes > 3)
        assert up.holder == "cp1"
    assert up.stored is None


def test_a_dead_holder_is_waited_for_and_then_replaced(monkeypatch):
    api, waited_for = held_by("cp2"), []

    def on_wait(holder):
        waited_for.append(holder)
        monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.05)

    with Lease("cp1", lambda: [api]).held(on_wait):
        assert (waited_for, api.holder) == (["cp2"], "cp1")


def test_a_nodes_own_dead_run_holds_it_up_for_no_time():
    api = held_by("cp1")
    with Lease("cp1", lambda: [api]).held(pytest.fail):
        assert api.writes > 1


def test_an_etcd_election_is_no_reason_to_go_without_a_turn():
    api = OneObjectApi(500, 429, 0)
    with Lease("cp1", lambda: [api]).held(pytest.fail):
        assert api.holder == "cp1"


@pytest.mark.parametrize("status", [401, 0])
def test_no_way_to_ask_is_an_error(status, monkeypatch):
    monkeypatch.setattr(lease, "OUTAGE_SECONDS", 0.05)
    api = OneObjectApi(*[status] * 100_000)
    with pytest.raises(ApiError), Lease("cp1", lambda: [api]).held(pytest.fail):
        pass
