import socket

import pytest

from demo.authority import Authority
from demo.serving import pump
from gateway.oidc import discovery
from gateway.oidc.discovery import MAX_DOCUMENT_BYTES, FetchError, fetch_keys
from kubegate.cluster.web_proxy import proxy_from_environment
from kubegate.wire.address import HostPort
from tests.oidc.provider import DISCOVERY, provider
from tests.support import frozen, in_thread, server


@pytest.fixture
def idp(tmp_path, monkeypatch):
    for name in ("https_proxy", "HTTPS_PROXY", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with provider(tmp_path) as made:
        yield made


def fetch(idp, jwks_url=""):
    return fetch_keys(idp.url, jwks_url, idp.authority.cert.read_text())


def test_discovery_leads_to_the_keys_and_a_jwks_url_skips_it(idp):
    assert fetch(idp).to_document() == idp.answers["/keys"]
    assert fetch(idp, f"{idp.url}/keys") == fetch(idp)
    assert idp.asked == [DISCOVERY, "/keys", "/keys", DISCOVERY, "/keys"]


@pytest.mark.parametrize(
    ("path", "answer", "cause"),
    [
        (DISCOVERY, {"issuer": "https://other.example\n"}, "the issuer is https://other.example"),
        (DISCOVERY, b"HTTP/1.1 403 Forbidden\r\n\r\n", "--jwks-file"),
        (DISCOVERY, b"HTTP/1.1 302 Found\r\nLocation: /keys\r\n\r\n", "redirects are not followed"),
        (DISCOVERY, "<html>", "not a JSON object"),
        ("/keys", b"SSH-2.0\r\n\r\n", "is not HTTP"),
        ("/keys", {"keys": []}, "no signing key"),
        ("/keys", "x" * MAX_DOCUMENT_BYTES, "larger than"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_answer_is_named(idp, path, answer, cause):
    idp.answers[path] = answer
    with pytest.raises(FetchError, match=cause):
        fetch(idp)
    assert idp.asked[-1] == path


@pytest.mark.parametrize(
    "jwks_uri", ["http://{}/keys", "https://user@{}/keys", "https://{}/a b", 7]
)
def test_keys_are_fetched_over_plain_https_only(idp, jwks_uri):
    named = jwks_uri.format(idp.server.address) if isinstance(jwks_uri, str) else jwks_uri
    idp.answers[DISCOVERY]["jwks_uri"] = named
    with pytest.raises(FetchError, match="no jwks_uri with https"):
        fetch(idp)
    assert idp.asked == [DISCOVERY]


def test_the_server_is_verified(idp, tmp_path):
    with pytest.raises(FetchError, match="not signed by a trusted CA; see --ca-file"):
        fetch_keys(idp.url, "", Authority(tmp_path / "other").cert.read_text())
    assert idp.asked == []


def test_the_hosts_roots_serve_without_a_ca(idp, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(idp.authority.cert))
    discovery._authorities.cache_clear()
    try:
        assert fetch_keys(idp.url)
    finally:
        discovery._authorities.cache_clear()


def test_a_silent_issuer_is_given_up_on(idp, monkeypatch):
    monkeypatch.setattr(discovery, "FETCH_SECONDS", 0.2)
    with frozen(idp.server), pytest.raises(FetchError, match=r"0\.2 s"):
        fetch(idp)


def test_https_proxy_and_no_proxy_are_honoured(idp, monkeypatch):
    targets = []

    def web_proxy(client):
        targets.append(client.recv(4096).split()[1].decode())
        with socket.create_connection(idp.server.address) as upstream:
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            in_thread(pump, upstream, client)
            pump(client, upstream)

    with server(web_proxy) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"http://{proxy.address}")
        assert fetch(idp, "https://id.test/keys") == fetch(idp)
    assert targets == ["id.test:443"]
    monkeypatch.setenv("NO_PROXY", "example.com,.test")
    assert proxy_from_environment(HostPort("id.test", 443)) is None
