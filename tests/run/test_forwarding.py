"""`kubegate run` toward the cluster: tickets, routes, other users and a balancer that is down."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress
from unittest.mock import Mock

import pytest
import yaml

from cli.run.tickets import TicketRenewer, pause_after
from demo.authority import Authority
from gateway.tickets.client_key import generate_client_key
from kubegate.cluster.kubeconfig_files import KubeconfigFiles
from kubegate.wire.address import HostPort
from kubegate.wire.local_peer import is_in_own_process, owner_of
from tests.gate.rig import status
from tests.login.stand_in import StandInProvider
from tests.proxies import SocksProxy, WebProxy
from tests.repeating import Repeating
from tests.run import client
from tests.run.scene import Outsider
from tests.support import eventually, free_port

NAMES = {"cp1", "cp2"}
NOBODY = 65534
SHORT_SECONDS = 10
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")

# Sends a ClientHello as another user, and prints whether a server answered it.
HELLO_AS_NOBODY = f"""
import os, socket, ssl, sys, encodings.idna
context = ssl.create_default_context()
os.setuid({NOBODY})
try:
    context.wrap_socket(socket.create_connection(("127.0.0.1", sys.argv[1])), server_hostname="k")
except ssl.SSLCertVerificationError:
    print("answered")
except OSError:
    print("closed")
"""


# Each file's first save fails, and the next comes only when the command ends.
FIRST_SAVE_FAILS = """
from pathlib import Path
from kubegate.runtime import state

def fail_once(path, data):
    if (failed := Path(f"{path.name}.failed")).exists():
        return write(path, data)
    failed.touch()
    raise OSError(28, "No space left on device")

write, state.write_atomically = state.write_atomically, fail_once
state.RETRY_SECONDS = state.FLUSH_SECONDS = 600
"""


def test_a_refused_ticket_is_explained_and_the_command_does_not_start(laptop, ticket):
    laptop.use_ticket(expired := ticket(ttl=60, age=600))
    result = laptop.run("kubegate", "run", "echo", "started", code=1)
    assert "the gate refuses: ticket expired on" in result.stderr
    assert expired[-20:] not in result.stderr
    assert result.stdout == ""
    assert not list(laptop.temporary.iterdir())


def test_control_planes_that_are_not_saved_yet_are_saved_as_it_ends(laptop, ticket):
    laptop.use_ticket(ticket())
    (laptop.home / "sitecustomize.py").write_text(FIRST_SAVE_FAILS)
    with laptop.forwarding(env={"PYTHONPATH": str(laptop.home)}):
        eventually((laptop.home / "proxy-members.json.failed").exists, "the first save")
        assert not list(laptop.home.rglob("proxy-members.json"))
    assert list(laptop.home.rglob("proxy-members.json"))


def test_it_remembers_the_control_planes_for_when_the_balancer_is_down(tmp_path, stack, ticket):
    laptop = Outsider(tmp_path / "home", stack, source="203.0.113.8")
    laptop.use_ticket(ticket())
    with laptop.connected() as http:
        assert client.call(http, "/version")["server"] in NAMES
        # A run that ends does not wait long for a busy disk.
        eventually(lambda: list(laptop.home.rglob("proxy-members.json")), "the saved list")
    stack.balancer._per_source.pop("203.0.113.8").stop()
    assert laptop.server_name() in NAMES

    forgetful = {"XDG_CACHE_HOME": str(tmp_path / "empty")}
    error = laptop.run("kubegate", "run", "true", env=forgetful, code=1).stderr
    assert f"cannot reach the cluster: {laptop.balancer}: connection refused" in error
    assert laptop.server_name("--server", stack.control_planes[1].address, env=forgetful) in NAMES


@pytest.fixture
def hidden(laptop):
    """Routes for a proxy, by which alone the cluster can be reached: not its control planes."""
    laptop.use_server("lb.invalid:6443")
    return {"lb.invalid:6443": laptop.balancer}


def test_it_goes_through_the_kubeconfigs_socks_proxy(laptop, hidden, ticket):
    with SocksProxy(hidden, ("me", "p@ss")) as proxy:
        laptop.use_server("lb.invalid:6443", **{"proxy-url": f"socks5://me:p%40ss@{proxy.address}"})
        laptop.save_ticket(ticket())
        with laptop.ticket.open() as piped:
            assert laptop.server_name("--ticket-file", "-", stdin=piped) in NAMES


def test_https_proxy_counts_where_it_does_for_kubectl(laptop, hidden, ticket):
    with WebProxy(hidden) as proxy:
        variables = {"HTTPS_PROXY": str(proxy.address), "TICKET": ticket()}
        assert laptop.server_name("--ticket-env", "TICKET", env=variables) in NAMES
    with WebProxy({}) as proxy:
        laptop.use_ticket(ticket())  # A proxy-url wins over the variable.
        assert laptop.server_name(env={"HTTPS_PROXY": str(proxy.address)}) in NAMES
        assert not proxy.asked


def short_tickets(laptop, ticket):
    """Keeps the ticket's file filled with one that is due for renewal, and soon expires."""

    def replace():
        laptop.save_ticket(ticket(ttl=180 + SHORT_SECONDS, age=180))

    replace()
    return Repeating(replace, 0.5)


def test_a_plugins_ticket_is_renewed_under_an_open_connection(laptop, hidden, ticket, stack):
    """Through a proxy, since a gate takes a direct connection on loopback for its own host's."""
    laptop.save_ticket(ticket())
    laptop.run("kubegate", "ticket", "kubeconfig", "--plugin", "--ticket-file=ticket", "--in-place")
    document = laptop.document()
    del document["clusters"][0]["cluster"]["proxy-url"]
    laptop.kubeconfig.write_text(json.dumps(document))
    with WebProxy(hidden) as proxy:
        variables = {"HTTPS_PROXY": str(proxy.address)}
        with short_tickets(laptop, ticket), laptop.forwarding(env=variables) as path:
            user = yaml.safe_load(path.read_text())["users"][0]["user"]
            assert user["client-key"] == str(stack.operator.key)
            assert "exec" not in user
            with closing(client.connect(path)) as http:
                until = time.time() + SHORT_SECONDS + 2
                while time.time() < until:
                    assert client.call(http, "/version")["server"] in NAMES
                    assert http.sock, "the connection was closed"
                    time.sleep(0.5)
    assert "cannot" not in laptop.said


def test_a_revocation_is_reported_and_the_next_ticket_is_taken(laptop, hidden, ticket, stack):
    def answer(path):
        with suppress(OSError), closing(client.connect(path)) as http:
            return client.call(http, "/version").get("server")

    laptop.save_ticket(ticket())
    with WebProxy(hidden) as proxy:
        variables = {"HTTPS_PROXY": str(proxy.address)}
        with laptop.forwarding("--ticket-file=ticket", env=variables) as path:
            revoke = ("ticket", "revoke", f"--ticket-file={laptop.ticket}")
            stack.kubegate(*revoke, f"--kubeconfig={stack.kubeconfig}")
            assert any("ticket was revoked" in line for line in laptop.forwarder.stderr)
            # The next link may go to the other gate, which has a watch of its own.
            eventually(lambda: all("revocations=1" in gate.log() for gate in stack.daemons))
            assert answer(path) is None
            laptop.save_ticket(ticket())
            eventually(lambda: answer(path))


def test_a_new_ticket_in_the_kubeconfig_is_taken_only_for_the_same_server(laptop, ticket):
    files, credentials = KubeconfigFiles([laptop.kubeconfig]), Mock()
    renewer = TicketRenewer(files, files.select(), {}, credentials)
    laptop.use_ticket(second := ticket())
    assert renewer.renew()
    laptop.balancer = HostPort("another.invalid", 6443)
    laptop.use_ticket(ticket())
    assert not renewer.renew()
    credentials.set_ticket.assert_called_with(second, None)


@pytest.mark.parametrize(("seconds", "pause"), [(-30, 1), (0, 1), (20, 5), (8 * 3600, 30)])
def test_a_source_that_gives_no_usable_ticket_is_asked_less_and_less_often(seconds, pause):
    assert pause_after(seconds) == pause


def test_a_providers_token_gets_in_and_is_the_credential_of_a_user_with_none(laptop, stack):
    with StandInProvider(Authority(laptop.home / "provider", "provider")) as provider:
        trust = (provider.url, "--audience=ci", "--claim=sub=alice", f"--ca-file={provider.ca}")
        stack.kubegate("ticket", "trust-issuer", *trust, f"--kubeconfig={stack.kubeconfig}")
        groups = [f"group-{number}" for number in range(500)]
        laptop.save_ticket(
            token := provider.signer.sign(provider.url, 3600, aud="ci", groups=groups)
        )
        laptop.write_kubeconfig({}, f"https://{laptop.balancer}", stack.authority.cert)
        laptop.run(
            "kubegate", "ticket", "kubeconfig", "--plugin", "--ticket-file=ticket", "--in-place"
        )
        # The balancer takes the gates in turn.
        eventually(lambda: all(status(stack.ticket_client(token)) == 200 for _ in NAMES))
        laptop.run("kubegate", "run", "--", "sh", "-c", 'cp "$KUBECONFIG" .kube/config')
    assert laptop.credential().keys() == {"token", "expirationTimestamp"}


def test_a_bound_ticket_works_with_its_key_alone(laptop, stack):
    (key := laptop.home / "client.key").write_bytes(generate_client_key())
    laptop.use_ticket(stack.ticket("operator", "--client-key", key))
    error = laptop.run("kubegate", "run", "true", code=2).stderr
    assert "bound to another key than the user's client-key" in error
    assert laptop.server_name("--ticket-client-key", key) in NAMES

    laptop.use_ticket(stack.ticket("operator", "--client-key", stack.operator.cert))
    assert laptop.server_name() in NAMES


@as_root
@pytest.mark.parametrize(
    ("flags", "outcome"), [((), "closed"), (("--allow-other-users",), "answered")]
)
def test_another_user_of_the_machine_is_kept_out(laptop, flags, outcome):
    with laptop.connected(*flags) as http:
        words = (sys.executable, "-c", HELLO_AS_NOBODY, str(http.port))
        assert subprocess.check_output(words, text=True, timeout=60).strip() == outcome
        assert client.call(http, "/version")["server"] in NAMES
    assert ("--allow-other-users" in laptop.said) == (outcome == "closed")


@as_root
def test_both_ways_to_find_a_connections_user_agree():
    script = (
        f"import os, socket, sys, encodings.idna; os.setuid({NOBODY});"
        "held = socket.create_connection(('127.0.0.1', sys.argv[1])); sys.stdin.read()"
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = HostPort(*listener.getsockname())
        with socket.create_connection(server), listener.accept()[0] as accepted:
            ours = HostPort(*accepted.getpeername())
            assert (owner_of(ours, server), is_in_own_process(ours, server)) == (0, True)
        with subprocess.Popen([sys.executable, "-c", script, str(server.port)], stdin=-1):
            accepted, peer = listener.accept()
            theirs = HostPort(*peer)
            assert (owner_of(theirs, server), is_in_own_process(theirs, server)) == (NOBODY, False)
        with accepted:  # The kernel lists what is left of a closed socket as root's.
            eventually(lambda: owner_of(theirs, server) is None)
        assert owner_of(HostPort("127.0.0.1", free_port()), server) is None


@pytest.mark.parametrize(
    ("cluster", "cause"),
    [
        ({"certificate-authority-data": None}, "needs a certificate-authority"),
        ({"proxy-url": "https://me:hidden@127.0.0.1:1"}, "to begin with http:// or socks5://"),
    ],
)
def test_a_kubeconfig_that_cannot_work_is_explained(laptop, cluster, cause):
    laptop.use_server(laptop.balancer, **cluster)
    error = laptop.run("kubegate", "run", "true", code=2).stderr
    assert cause in error
    assert "hidden" not in error
