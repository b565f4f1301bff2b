"""The policy that a gate holds, as key files, the ConfigMap and the API server come and go."""

from dataclasses import replace
from ipaddress import ip_address

import gevent
import pytest

from gateway.tickets import configmap
from gateway.tickets.keys import SigningKey
from gateway.tickets.policy import Admission, Policy, TrustedKey
from gateway.tickets.store import SAVED_POLICY, PolicyStore
from kubegate.cluster.api import Api
from kubegate.runtime import state
from kubegate.runtime.errors import SettingError
from kubegate.runtime.tasks import Tasks
from tests.support import eventually

FOREVER = 9_000_000_000
OLD, NEW = SigningKey.generate().public, SigningKey.generate().public
POLICY = (
    Policy()
    .trust(TrustedKey(OLD))
    .revoke_ticket("stolen", FOREVER)
    .admit(ip_address("192.0.2.14"), Admission(FOREVER))
)


@pytest.fixture
def api(stack):
    return Api.from_kubeconfig(stack.kubeconfig)


@pytest.fixture
def start(api, tmp_path):
    tasks = Tasks()

    def start(*key_files, state_dir=tmp_path, **options):
        store = PolicyStore(key_files, state_dir, **options)
        store.start(tasks, api)
        return store

    yield start
    tasks.stop()
    assert not tasks.failure.ready()


def publish(api, policy):
    configmap.update(api, lambda _: policy)


def test_a_change_arrives_once_and_holds_without_the_api_server(api, start, tmp_path):
    seen = []
    store = start(on_change=lambda: seen.append(store.policy))
    eventually(lambda: store.synced)
    publish(api, POLICY)
    eventually(lambda: PolicyStore([], tmp_path).policy == POLICY, "the saved copy")
    assert seen == [POLICY]
    assert store.warnings() == []


def test_a_configmap_that_is_nearly_full_is_a_warning(api, start):
    publish(api, Policy(revoked_tickets={f"{number:024x}": FOREVER for number in range(13_000)}))
    store = start()
    assert "--replace" in eventually(store.warnings)[0]
    publish(api, POLICY)
    eventually(lambda: not store.warnings(), "the warning to clear")


@pytest.mark.parametrize("data", [{"policy.json": "{"}, {"policy.json": None, "other": "x"}])
def test_a_broken_configmap_keeps_the_last_good_state(stack, api, start, tmp_path, data):
    def write(data):
        stack.store.patch("configmaps", "kubegate", {"data": data}, "kube-system")

    publish(api, POLICY)
    store = start()
    eventually((tmp_path / SAVED_POLICY).exists)
    write(data)
    assert "is broken" in eventually(store.warnings)[0]
    restarted = start()
    eventually(lambda: restarted.synced)
    assert store.policy == restarted.policy == POLICY

    write({"policy.json": configmap.encode(Policy())})
    eventually(lambda: not store.policy.keys and not store.warnings())


def test_a_deleted_configmap_grants_nothing_and_forgives_nobody(stack, api, start, tmp_path):
    publish(api, POLICY)
    store = start()
    eventually((tmp_path / SAVED_POLICY).exists)
    was_off = PolicyStore([], tmp_path)
    stack.store.delete("configmaps", "kubegate", "kube-system")
    eventually(lambda: store.policy == Policy(revoked_tickets=POLICY.revoked_tickets))

    tasks = Tasks()
    assert was_off.policy == POLICY
    was_off.start(tasks, api)
    try:
        eventually(lambda: was_off.policy == store.policy)
    finally:
        tasks.stop()


def test_a_configmap_rolled_back_or_made_afresh_forgives_nobody(stack, api, start):
    revoked = POLICY.revoke_subject("leaver", FOREVER)
    publish(api, revoked.revoke_ticket("long-expired", 1))
    store = start()
    eventually(lambda: store.synced)
    expected = replace(revoked, keys={NEW.id: TrustedKey(NEW)}, admitted={})

    publish(api, Policy().trust(TrustedKey(NEW)).revoke_subject("leaver", 1))
    eventually(lambda: NEW.id in store.policy.keys)
    assert store.policy == expected

    stack.store.delete("configmaps", "kubegate", "kube-system")
    eventually(lambda: not store.policy.keys)
    publish(api, Policy().trust(TrustedKey(NEW)))
    eventually(lambda: NEW.id in store.policy.keys)
    assert store.policy == expected


def test_a_change_that_comes_just_before_the_exit_is_saved(api, start, tmp_path, monkeypatch):
    monkeypatch.setattr(state.StateFile, "_keep_writing", lambda *_: gevent.sleep(3600))
    monkeypatch.setattr(state, "FLUSH_SECONDS", 60)
    publish(api, POLICY)
    with state.saving_in_background():
        store = start()
        eventually(lambda: store.synced)
        assert PolicyStore([], tmp_path).policy == Policy()
    assert PolicyStore([], tmp_path).policy == POLICY


def test_an_unreachable_api_server_is_a_warning(stack, start):
    stack.control_planes[0].api.stop()
    assert "revocations cannot arrive" in eventually(start().warnings)[0]


def test_a_failed_save_is_tried_again(api, start, tmp_path):
    (blocker := tmp_path / "state").touch()
    publish(api, POLICY)
    store = start(state_dir=blocker)
    eventually(lambda: any("cannot write" in warning for warning in store.warnings()))
    assert store.policy == POLICY
    blocker.unlink()
    eventually(lambda: not store.warnings())
    assert PolicyStore([], blocker).policy == POLICY


def test_a_key_file_is_followed_through_its_life(start, tmp_path):
    path = tmp_path / "keys.pub"
    store = start(path)
    assert "does not exist" in store.warnings()[0]

    path.write_text(OLD.pem + NEW.pem)
    eventually(lambda: set(store.policy.keys) == {OLD.id, NEW.id})
    assert not (tmp_path / SAVED_POLICY).exists(), "a file's keys must not outlive the file"

    path.write_text(NEW.pem[:40])
    assert "not a public key" in store.warnings()[0]
    assert set(store.policy.keys) == {OLD.id, NEW.id}

    path.unlink()
    eventually(lambda: not store.policy.keys)


def test_a_private_key_as_ticket_key_stops_the_start(tmp_path):
    (path := tmp_path / "signing.key").write_bytes(SigningKey.generate().private_pem())
    with pytest.raises(SettingError, match=r"--ticket-key .*signing\.key: it is a private key"):
        PolicyStore([path], tmp_path)


def test_writers_at_once_all_get_through(api):
    def revoke(name):
        configmap.update(api, lambda policy: policy.revoke_ticket(name, FOREVER))

    names = {f"ticket-{number}" for number in range(8)}
    gevent.joinall([gevent.spawn(revoke, name) for name in names], raise_error=True)
    assert set(configmap.read(api).revoked_tickets) == names
