"""A ticket that reaches the door in a client certificate."""

import ssl
import subprocess
import sys
from datetime import UTC, datetime

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    load_pem_private_key,
)

from demo.client import DOOR_NAME, ConnectRefusedError
from gateway.tickets.carrier import MAX_CHAIN_LENGTH, MAX_TOKEN_BYTES, carried_ticket, make_carrier
from gateway.tickets.client_key import generate_client_key
from tests.gate.rig import rig, status


@pytest.fixture(scope="module")
def r():
    with rig() as made:
        yield made


def test_a_carrier_gives_back_the_longest_token_and_is_always_the_same():
    token = "a.b." + "c" * (MAX_TOKEN_BYTES - 4)
    public = load_pem_private_key(generate_client_key(), None).public_key()
    pem = make_carrier(token, public)
    assert carried_ticket(x509.load_pem_x509_certificates(pem)) == token
    assert make_carrier(token, public) == pem


@pytest.mark.parametrize("text", ["", "a.b", "a.b.c\n", "a.b.é", "a.b." + "c" * MAX_TOKEN_BYTES])
def test_only_a_token_gets_a_carrier(text):
    with pytest.raises(ValueError, match="the ticket is"):
        make_carrier(text)


def test_importing_the_carrier_loads_no_library():
    code = "import sys, gateway.tickets.carrier; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"cryptography", "gevent", "jwt", "socket"} & set(loaded)


def test_a_carrier_opens_the_door_alone_or_after_the_users_certificate(r):
    assert status(r.holder(None, shows=r.carrying(r.ticket(), generate_client_key()))) == 200
    assert status(r.holder(None, shows=r.carrying(r.ticket()))) == 200


def test_a_carried_ticket_is_checked_like_any_other(r):
    with pytest.raises(ConnectRefusedError, match="ticket expired"):
        r.door(None, shows=r.carrying(r.ticket(lifetime=5, age=60)))


def test_an_ordinary_certificate_is_no_ticket(r):
    with pytest.raises(ConnectRefusedError, match="a ticket is needed"):
        r.door(None)


@pytest.mark.parametrize(
    "make_key",
    [
        lambda: rsa.generate_private_key(65537, 1024),
        lambda: rsa.generate_private_key(65537, 2048),
        lambda: ec.generate_private_key(ec.SECP521R1()),
    ],
    ids=["RSA-1024", "RSA-2048", "P-521"],
)
def test_any_ordinary_certificate_leaves_a_ticket_in_the_header_working(r, tmp_path, make_key):
    """This one has expired, is from nobody's CA, and comes with more than the door looks at."""
    key, name = make_key(), x509.Name.from_rfc4514_string("CN=ada")
    past = datetime(2001, 1, 1, tzinfo=UTC)
    own = x509.CertificateBuilder(name, name, key.public_key(), 1, past, past).sign(key, SHA256())
    chain = own.public_bytes(Encoding.PEM) + r.stack.authority.cert.read_bytes() * MAX_CHAIN_LENGTH
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    (file := tmp_path / "own.pem").write_bytes(chain + private)
    context = r.stack.authority.client_context()
    context.set_ciphers("DEFAULT:@SECLEVEL=0")
    context.load_cert_chain(file)
    assert status(r.holder(r.ticket(), shows=context)) == 200


def test_a_ticket_in_the_header_comes_first(r):
    assert status(r.holder(r.ticket(), shows=r.carrying(r.ticket(lifetime=5, age=60)))) == 200


@pytest.mark.parametrize("server_name", [DOOR_NAME, None])
def test_no_carrier_is_asked_for_under_tls_12_which_would_send_it_in_the_clear(r, server_name):
    def connect(version):
        context = r.carrying(r.ticket())
        context.maximum_version, context.check_hostname = version, False
        with context.wrap_socket(r.outside(), server_hostname=server_name) as sock:
            sock.sendall(b"CONNECT api:6443 HTTP/1.1\r\n\r\n")
            return sock.recv(12)

    assert connect(ssl.TLSVersion.TLSv1_3) == b"HTTP/1.1 200"
    assert connect(ssl.TLSVersion.TLSv1_2) == b"HTTP/1.1 407"
