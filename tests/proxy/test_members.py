"""Where the proxy finds control planes, and what it does with bad settings and bad clients."""

import json
import random
import shutil
import socket
import subprocess
from contextlib import ExitStack, suppress

import pytest

from demo import objects
from demo.client import dial
from demo.daemon import KUBEGATE
from kubegate.link.messages import MAX_MEMBERS
from kubegate.wire.address import HostPort
from proxy.balancer import SavedBalancer, is_proxy
from tests.noise import CONNECTIONS
from tests.proxy.scene import LONG_TIMEOUT, scene, setting, works
from tests.support import (
    REPOSITORY,
    descriptors,
    eventually,
    is_closed,
    stopped,
)


@pytest.fixture
def s():
    with scene() as s:
        yield s
        assert "unexpected error" not in s.proxy.log()


@pytest.fixture(scope="module", autouse=True)
def waiting():
    """Silent clients of a proxy of their own, whose time runs out during the other tests."""
    with scene() as s, ExitStack() as held:
        s.boot(*LONG_TIMEOUT)
        s.await_state("ready")
        s.await_state("standby", s.stack.balancer)
        before = descriptors(s.proxy.pid)
        yield s, before, [held.enter_context(dial(s.address)) for _ in range(20)]


def point_kubeconfig_at(s, address):
    s.stack.authority.kubeconfig(
        f"kubelet-{s.worker.name}", s.worker.identity, f"https://{address}"
    )


def nowhere(s):
    """An address of this stack's own on which nothing listens, or ever will."""
    return HostPort(s.worker.spare_ip, s.stack.plan.api_port)


@pytest.mark.parametrize("kind", ["stale", "corrupt", "unwritable"])
def test_a_bad_list_is_mended_through_the_balancer(s, kind):
    stale = [{"address": str(nowhere(s)), "name": "gone"}]
    path = s.state_dir / "proxy-members.json"
    if kind == "unwritable":
        path.mkdir()
    else:
        path.write_text(json.dumps({"version": 1, "members": stale}) if kind == "stale" else "{\0")
    s.boot()
    assert works(s.client())
    s.await_state("ready")
    if kind == "unwritable":
        eventually(lambda: "cannot write" in str(s.proxy.status()["warnings"]), "a warning")
    else:
        s.await_saved()


def test_every_control_plane_can_be_replaced(s):
    s.boot()
    s.await_state("ready")
    old, new = list(s.stack.control_planes), s.stack.add_control_plane()
    new.start()
    s.stack.publish_endpoints([new])
    for host in old:
        host.kill()
    s.await_state("ready", new)
    s.await_saved(new)
    with stopped(s.stack.balancer):
        s.boot()
        assert s.client().server is new


def test_a_forgotten_member_is_dropped(s):
    """A full list makes the proxy forget at once, where it otherwise takes an hour."""
    port, members = s.stack.plan.api_port, [host.ip for host in s.stack.control_planes]
    gone, *others = (s.stack.workspace.address(0, 100 + n) for n in range(MAX_MEMBERS - 2))
    s.stack.store.put(objects.endpoints([*members, gone], port))
    s.boot()
    eventually(lambda: f"{gone}:{port}" in s.rows(), "the new member")
    s.stack.store.put(objects.endpoints([*members, *others], port))
    eventually(lambda: f"{gone}:{port}" not in s.rows(), "the old member to go")
    eventually(lambda: f"{gone}:{port}" not in s.saved(), "the saved list")
    assert works(s.client())


def test_an_empty_list_strands_nobody(s):
    s.boot()
    s.await_saved()
    s.stack.publish_endpoints([])
    s.boot()
    s.await_state("ready")
    assert len(s.saved()) == 3


def test_the_balancer_is_the_last_resort(s):
    host, port = nowhere(s)
    s.stack.store.put(objects.endpoints([host], port))
    s.boot()
    assert works(s.client())
    assert s.row(s.stack.balancer)["connections"] == 1
    eventually(lambda: "Only the balancer" in str(s.proxy.status()["warnings"]), "a warning")


def test_the_balancer_is_remembered_once_the_kubeconfig_names_the_proxy(s):
    s.boot()
    s.await_saved()
    eventually(SavedBalancer(s.state_dir).load, "the saved balancer")
    s.proxy.kill()
    point_kubeconfig_at(s, s.address)
    (s.state_dir / "proxy-members.json").unlink()
    s.boot()
    s.await_state("ready")
    assert str(s.address) not in s.rows()


def test_with_only_itself_to_dial_it_says_so_until_a_kubeconfig_helps(s):
    point_kubeconfig_at(s, s.address)
    s.boot()
    assert b"--balancer" in s.proxy.get("/readyz?verbose").body
    with pytest.raises(OSError):  # noqa: PT011 - a reset, in whichever words
        s.client()
    assert s.proxy.metric("kubegate_proxy_clients_total") == 1
    point_kubeconfig_at(s, s.stack.balancer.address)
    s.await_state("ready")


def test_a_server_flag_needs_no_balancer(s):
    with stopped(s.stack.balancer):
        s.boot("--server", s.stack.control_planes[0].address)
        s.await_state("ready")


def test_a_kubelet_cannot_pose_as_a_control_plane(s):
    authority, victim = s.stack.authority, s.stack.control_planes[0]
    victim.api.context = authority.server_context(authority.kubelet("rogue", "kubernetes"))
    s.boot("--server", victim.address, "--server", s.stack.control_planes[1].address)
    s.await_state("unreachable", victim)
    assert "a node's" in s.row(victim)["detail"]


def test_rejected_credentials_still_show_real_readiness(s):
    first, second, third = s.stack.control_planes
    s.boot(*LONG_TIMEOUT)
    s.await_state("ready")
    for host in s.stack.control_planes:
        host.api.unauthorized.add(f"system:node:{s.worker.name}")
    third.api.unauthorized.add("system:anonymous")
    with setting(first.api, "ready", False):
        s.await_state("unready", first)
        s.await_state("unverified", third)
        eventually(lambda: "without them" in s.row(second)["detail"], "an anonymous probe")
        assert s.row(second)["state"] == "ready"
    first.kill()
    second.kill()
    with s.stack.client(s.address) as operator:
        assert operator.get("/version").json()["server"] == third.name


def test_a_stopping_proxy_finishes_open_requests(s):
    s.boot("--drain-timeout", "1m")
    client = s.client()
    s.proxy.terminate()
    eventually(lambda: s.proxy.get("/readyz").status != 200, "the drain")
    assert works(client)
    client.close()
    assert s.proxy.wait() == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--listen", "0.0.0.0:7443"], "not a loopback address"),
        (["--balancer", "localhost:7443"], "own address"),
    ],
)
def test_a_bad_setting_is_one_sentence(flags, words, tmp_path):
    paths = ["--kubeconfig", tmp_path / "none", "--state-dir", tmp_path]
    result = subprocess.run([*KUBEGATE, "proxy", *paths, *flags], capture_output=True, timeout=60)
    assert result.returncode == 2
    assert words.encode() in result.stderr
    assert len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("127.0.0.1:7443", True),
        ("LOCALHOST.:7443", True),
        ("0.0.0.0:7443", True),
        ("[::ffff:127.0.0.1]:7443", True),
        ("127.0.0.1:6443", False),
        ("127.0.0.2:7443", False),
        ("lb.example:7443", False),
    ],
)
def test_the_proxy_knows_its_own_address_in_any_spelling(address, expected):
    assert is_proxy(HostPort.parse(address), HostPort("127.0.0.1", 7443)) is expected


def test_noise_leaves_nothing_behind(waiting):
    s, before, silent = waiting
    rng = random.Random(4)
    for count in range(CONNECTIONS):
        with dial(s.address) as sock, suppress(OSError):
            sock.sendall(rng.randbytes(rng.choice([0, 1, 200, 40_000])))
            if count % 2:
                sock.shutdown(socket.SHUT_WR)
    with s.client() as client:
        assert works(client)
    assert all(map(is_closed, silent))
    eventually(lambda: not s.proxy.metric("kubegate_proxy_connections"), "no connections")
    eventually(lambda: descriptors(s.proxy.pid) <= before + 2, "its descriptors, and a pipe")
    assert not s.proxy.metric("kubegate_proxy_backend_connections")
    log = s.proxy.log()
    assert len(log.splitlines()) < 100
    assert "unexpected error" not in log


def test_the_first_saved_balancer_is_still_read(tmp_path):
    shutil.copy(
        REPOSITORY / "tests/samples/proxy-balancer-v1.json", tmp_path / "proxy-balancer.json"
    )
    assert SavedBalancer(tmp_path).load() == HostPort("lb.example.com", 6443)
