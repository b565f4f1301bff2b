"""A new machine's first contact, with a real gate and with servers that pose as one."""

import socket
import subprocess
import time
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest
from cryptography import x509

from cli.join.discovery import KUBEADM_CONFIG, discover, pin_of
from cli.join.grant import Grant
from cli.setup.steps import StepError
from demo.authority import Authority
from demo.serving import Server
from demo.stack import OUTSIDER
from demo.store import StatusError
from kubegate.wire.address import HostPort
from tests.gate.rig import rig

TOKEN = "abcdef.0123456789abcdef"


@pytest.fixture(scope="module")
def gate():
    with rig() as made:
        yield made


def ca_of(authority):
    return x509.load_pem_x509_certificate(authority.cert.read_bytes())


def worker(ticket, left=3600):
    return Grant(TOKEN, int(time.time()) + left, ["proxy"], ticket)


def attempt(gate, grant, status=200, authority=None):
    """The stand-in API server knows no tokens, so it is told what to make of this one."""

    def judge(target):
        if target == KUBEADM_CONFIG:
            raise StatusError(status, "", "")

    gate.api.before_request = judge
    pins = [pin_of(ca_of(authority or gate.stack.authority))]
    return discover(gate.stack.balancer.address_for(OUTSIDER), pins, grant, 0)


@contextmanager
def impostor(context):
    """A TLS server, and all that clients have sent it."""
    heard = []
    server = Server(HostPort("127.0.0.1", 0), lambda tls: heard.append(tls.recv(4096)), context)
    server.start()
    try:
        yield server.address, heard
    finally:
        server.stop()


def test_the_pin_is_the_hash_of_the_public_key_as_kubeadm_documents_it(authority):
    script = f"openssl x509 -pubkey -noout -in {authority.cert} | openssl pkey -pubin -outform der"
    digest = subprocess.check_output(f"{script} | openssl dgst -sha256 -r", shell=True, text=True)
    assert pin_of(ca_of(authority)) == f"sha256:{digest.split()[0]}"


def test_an_enforcing_gate_shows_an_outsider_the_ca(gate):
    assert attempt(gate, worker(gate.ticket())) == gate.stack.authority.cert.read_bytes()


def test_a_wrong_pin_is_named_with_the_hash_that_was_seen(gate, authority):
    seen = pin_of(ca_of(gate.stack.authority))
    with pytest.raises(StepError, match=f"{seen}, which does not match --ca-cert-hash"):
        attempt(gate, worker(gate.ticket()), authority=authority)


def test_an_expired_ticket_is_named(gate):
    with pytest.raises(StepError, match="the gate refuses this line: ticket expired on"):
        attempt(gate, worker(gate.ticket(lifetime=60, age=120)))


@pytest.mark.parametrize(("left", "cause"), [(60, "abcdef has been deleted"), (-1, "expired on")])
def test_a_refused_token_is_named(gate, left, cause):
    with pytest.raises(StepError, match=cause):
        attempt(gate, worker(gate.ticket(), left), status=401)


@pytest.mark.parametrize(("left", "cause"), [(60, "is for 192.0.2.9"), (-1, "expired on")])
def test_a_control_plane_that_is_not_admitted_is_told_why(gate, left, cause):
    with pytest.raises(StepError, match=cause):
        attempt(gate, Grant(TOKEN, int(time.time()) + left, ["gate"], address="192.0.2.9"))


@pytest.mark.parametrize("held", [{"ticket": "a.b.c"}, {"address": "192.0.2.9"}])
@pytest.mark.parametrize("kind", ["other CA", "kubelet"])
def test_a_server_that_only_shows_the_right_ca_is_sent_nothing(authority, tmp_path, kind, held):
    if kind == "kubelet":
        identity, cause = authority.kubelet("w1", "kubernetes"), "is a node's"
    else:
        identity, cause = Authority(tmp_path / "other").api_server("cp1"), "not signed by"
    identity.cert.write_bytes(identity.cert.read_bytes() + authority.cert.read_bytes())
    grant = Grant(TOKEN, 0, ["proxy"], **held)

    with (
        impostor(authority.server_context(identity)) as (address, heard),
        pytest.raises(StepError, match=cause),
    ):
        discover(address, [pin_of(ca_of(authority))], grant, 0)
    assert not any(heard)


def test_a_server_without_the_ca_in_its_chain_is_named(authority, tmp_path):
    context = Authority(tmp_path / "other", "other").server_context(authority.api_server("cp1"))
    with impostor(context) as (address, _), pytest.raises(StepError, match=r"no CA.*--ca-file"):
        discover(address, [pin_of(ca_of(authority))], worker("a.b.c"), 0)


def test_a_given_ca_must_match_the_pin_too(authority):
    with pytest.raises(StepError, match=r"--ca-file holds .* does not match"):
        discover(HostPort("127.0.0.1", 1), ["sha256:0"], worker("a.b.c"), 0, [ca_of(authority)])


def test_an_endpoint_that_is_down_is_waited_for_and_then_named(capsys, monkeypatch):
    pauses = []
    monkeypatch.setattr("cli.join.discovery.gevent", SimpleNamespace(sleep=pauses.append))
    monkeypatch.setattr("cli.join.discovery.time", SimpleNamespace(monotonic=lambda: sum(pauses)))
    with closing(socket.socket()) as closed:
        closed.bind(("127.0.0.1", 0))
        address = HostPort(*closed.getsockname())
        with pytest.raises(StepError, match=f"cannot join through {address}: .*refused"):
            discover(address, [], worker("a.b.c"), 5)
    assert pauses == [2, 2]
    assert capsys.readouterr().out.count("Waiting for") == 1
