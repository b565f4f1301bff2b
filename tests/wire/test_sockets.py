"""Dialling, listening, pending connections and the TLS handshake."""

import errno
import os
import resource
import socket
import ssl
import stat
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from datetime import timedelta
from ipaddress import ip_address

import gevent
import gevent.select
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from demo.authority import Authority
from kubegate.wire import sockets
from kubegate.wire.address import HostPort
from kubegate.wire.certificates import TlsBundle, client_context, load_certificates, server_context
from kubegate.wire.pending import PendingLimiter, source_key
from kubegate.wire.sockets import Listener, deadline, dial, listen_tcp, listen_unix
from kubegate.wire.tls import TlsError, TlsSocket
from tests.support import free_port, read_exactly, read_to_end
from tests.wire.bench import bundle_of, until


def serve(bench, handler):
    listening = listen_tcp(HostPort("127.0.0.1", 0))
    bench.enter_context(closing(Listener(listening, handler)))
    return HostPort(*listening.getsockname())


def dark_address(bench):
    """A listener whose queue is full, so that it answers no further SYN."""
    listening = bench.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
    bench.enter_context(socket.create_connection(listening.getsockname()))
    return HostPort(*listening.getsockname())


def test_a_dial_says_whether_it_was_refused_or_timed_out(bench):
    with pytest.raises(ConnectionRefusedError):
        dial(HostPort("127.0.0.1", free_port()), 10)
    with pytest.raises(TimeoutError, match=r"timed out after 0\.1 s"):
        dial(dark_address(bench), 0.1)


def test_a_lookup_that_fails_is_an_ordinary_error(bench, capfd):
    with pytest.raises(socket.gaierror):
        dial(HostPort("a..b", 1), 10)
    assert not capfd.readouterr().err


def test_a_dark_address_of_a_name_leaves_time_for_the_next(bench, monkeypatch):
    addresses = [dark_address(bench), serve(bench, lambda sock, _: sock.sendall(b"hi"))]
    monkeypatch.setattr(sockets, "resolve", lambda _: addresses)
    with dial(HostPort("balancer", 1), 2) as sock:
        assert read_to_end(sock) == b"hi"


def test_a_listener_outlasts_running_out_of_descriptors_and_does_not_spin(bench, monkeypatch):
    failures = []
    monkeypatch.setattr(sockets._accept_failures, "add", failures.append)
    client = bench.enter_context(dial(serve(bench, lambda sock, _: sock.sendall(b"hi")), 5))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        until(lambda: failures)
        gevent.sleep(5 * sockets.ACCEPT_RETRY_SECONDS)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert read_to_end(client) == b"hi"
    assert 1 <= len(failures) <= 10


def test_reads_share_one_deadline_however_steadily_bytes_come(bench):
    def trickle(sock, _):
        for _ in range(200):
            sock.sendall(b".")
            gevent.sleep(0.01)

    with dial(serve(bench, trickle), 5) as sock, pytest.raises(TimeoutError):
        sockets.Reader(sockets.recv_within(sock, 0.1)).take(lambda _: None)


def test_a_unix_socket_is_private_and_replaces_only_a_socket(tmp_path):
    path = tmp_path / "run" / "egress.sock"
    with listen_unix(path), listen_unix(path) as newer, socket.socket(socket.AF_UNIX) as client:
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        client.connect(str(path))
        newer.accept()[0].close()
    assert os.listdir(path.parent) == ["egress.sock"]
    (tmp_path / "file").write_text("precious")
    with pytest.raises(OSError, match="not a socket") as failure:
        listen_unix(tmp_path / "file")
    assert failure.value.errno == errno.EEXIST


@pytest.mark.parametrize("limits", [{"limit": 4}, {"limit": 100, "per_source": 3}])
def test_a_flood_displaces_only_itself(bench, limits):
    limiter, evicted = PendingLimiter(timeout=60, **limits), []
    with ExitStack() as slots:
        for source in ["honest", *["flood"] * 20]:
            _, sock = bench.pair()
            slots.enter_context(limiter.slot(source, sock))
            evicted.append((source, sock))
        gone = [source for source, sock in evicted if gevent.select.select([sock], [], [], 0)[0]]
        assert (gone, len(limiter)) == (["flood"] * 17, 4)
    assert len(limiter) == 0


def test_a_slot_has_a_deadline(bench):
    _, sock = bench.pair()
    with pytest.raises(TimeoutError), PendingLimiter(1, 0.05).slot("quiet", sock):
        sock.recv(1)


def test_one_ipv6_subscriber_is_one_source():
    sources = [source_key(ip_address(text)) for text in ("fd00::1", "fd00::2", "fd00:0:0:1::1")]
    assert sources[0] == sources[1] != sources[2]


def shake(bench, serving, dialling):
    """Both sides of a handshake, each a TlsSocket or the error that it met."""

    def side(sock, context, server_side):
        tls = TlsSocket(sock, context, server_side=server_side)
        try:
            tls.handshake()
        except TlsError as error:
            return error
        return tls

    near, far = bench.pair()
    jobs = gevent.spawn(side, far, serving, True), gevent.spawn(side, near, dialling, False)
    return [job.get() for job in jobs]


@pytest.fixture
def mutual(authority):
    serving = bundle_of(authority, authority.api_server("cp1"))
    return server_context(serving, ("kubegate.1",), client_certificate="required")


def test_both_sides_learn_the_protocol_and_the_peer(bench, authority, mutual):
    node = client_context(bundle_of(authority, authority.node("w1")), ("h2", "kubegate.1"))
    server, client = shake(bench, mutual, node)
    assert server.alpn == client.alpn == "kubegate.1"
    assert "CN=system:node:w1" in server.peer_certificate.subject.rfc4514_string()
    client.sendall(b"read, " + b"handed over")
    client.sendall(b", and still encrypted")
    assert server.recv(6) == b"read, "
    rest = b"early: handed over, and still encrypted"
    assert read_exactly(bench.outside(server.into_end(b"early: ")), len(rest)) == rest


@pytest.mark.parametrize("cause", ["trusted CA", "expired", "this use", "did not return"])
def test_a_bad_client_certificate_is_refused_with_the_reason(
    bench, authority, mutual, tmp_path, cause
):
    identity = {
        "trusted CA": Authority(tmp_path / "other").node("w1"),
        "expired": authority.issue("old", "old", lifetime=timedelta(minutes=-1)),
        "this use": authority.api_server("cp2"),
        "did not return": None,
    }[cause]
    server, client = shake(bench, mutual, client_context(bundle_of(authority, identity)))
    assert cause in str(server)
    with pytest.raises(TlsError):
        client.recv(1)


@pytest.mark.parametrize(("asks", "shown"), [("required", 1), ("none", 1), ("any", 2)])
def test_a_root_ca_is_sent_only_to_strangers(bench, authority, asks, shown):
    serving = bundle_of(authority, authority.api_server("cp1"))
    node = client_context(bundle_of(authority, authority.node("w1")))
    server, client = shake(bench, server_context(serving, client_certificate=asks), node)
    assert len(client.peer_chain) == shown
    assert server.peer_chain == []


@pytest.mark.parametrize("name", ["issuing", "kubernetes"])  # The second is the root's own.
def test_an_intermediate_among_the_cas_is_sent_to_a_peer_that_trusts_only_the_root(
    bench, authority, tmp_path, name
):
    issuing = Authority(tmp_path / "issuing", name)
    root, own = (load_certificates(each.cert.read_bytes())[0] for each in (authority, issuing))
    intermediate = (
        x509.CertificateBuilder(
            *(root.subject, own.subject, own.public_key(), 1),
            *(own.not_valid_before_utc, own.not_valid_after_utc),
        )
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(own.public_key()), False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(root.public_key()), False)
        .sign(load_pem_private_key(authority.key.read_bytes(), None), hashes.SHA256())
    )
    serving = replace(bundle_of(issuing, issuing.api_server("cp1")), authorities=[intermediate])
    _, client = shake(bench, server_context(serving), client_context(bundle_of(authority)))
    assert client.peer_chain[1:] == [intermediate]


def test_a_server_from_another_ca_is_refused(bench, mutual, tmp_path):
    _, client = shake(bench, mutual, client_context(bundle_of(Authority(tmp_path / "other"))))
    assert "not signed by a trusted CA" in str(client)


def test_a_session_is_never_resumed(bench, authority, mutual):
    def greet(sock, _):
        with TlsSocket(sock, mutual, server_side=True) as tls:
            tls.handshake()
            tls.sendall(b"hi")

    address, context = serve(bench, greet), authority.client_context(authority.node("w1"))

    def handshake(session):
        sock = socket.create_connection(address, 10)
        with context.wrap_socket(sock, server_hostname="kubernetes", session=session) as tls:
            assert tls.recv(2) == b"hi"
            return tls.session, tls.session_reused

    pool = gevent.get_hub().threadpool
    session, _ = pool.apply(handshake, (None,))
    assert isinstance(session, ssl.SSLSession)
    assert pool.apply(handshake, (session,))[1] is False


def test_half_written_and_mismatched_files_are_rejected(authority):
    one, other = authority.node("w1"), authority.node("w2")
    ca, cert, key = (path.read_bytes() for path in (authority.cert, one.cert, one.key))
    assert TlsBundle.parse(ca, cert + key).certificate == TlsBundle.parse(ca, cert, key).certificate
    for parts, cause in [
        ((ca + ca[:200], cert, key), "CA bundle"),
        ((ca, cert[:200], key), "certificate is not valid PEM"),
        ((ca, cert, key[:100]), "not a whole"),
        ((ca, cert, other.key.read_bytes()), "does not belong"),
    ]:
        with pytest.raises(ValueError, match=cause):
            TlsBundle.parse(*parts)


def test_no_handler_inside_a_deadline_can_catch_it():
    def swallow_every_error():
        for _ in range(3):
            with suppress(Exception), deadline(30, "the inner block"):
                gevent.sleep(0.5)

    with pytest.raises(TimeoutError, match="the outer block"), deadline(0.01, "the outer block"):
        swallow_every_error()


def test_an_inner_deadline_can_be_caught_inside_an_outer_one():
    with deadline(30), pytest.raises(TimeoutError, match="the inner"), deadline(0.01, "the inner"):
        gevent.sleep(30)
