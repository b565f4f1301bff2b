"""An issuer's keys and tokens, and a stand-in for the server that publishes the keys."""

import json
import secrets
import time
from contextlib import contextmanager
from functools import cache

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from demo.authority import Authority
from gateway.tickets.issuers import Rule, TrustedIssuer
from tests.support import server

DISCOVERY = "/.well-known/openid-configuration"
DEVELOPERS = Rule("kubegate", (("groups", "dev"),))
_CURVES = {"ES256": ec.SECP256R1, "ES384": ec.SECP384R1, "ES512": ec.SECP521R1}


@cache
def _rsa_key():
    return rsa.generate_private_key(65537, 2048)


class Signer:
    def __init__(self, algorithm="ES256", material=None):
        self.algorithm, self.id = algorithm, secrets.token_hex(10)
        if material is not None:
            self.material = material
        elif algorithm in _CURVES:
            self.material = ec.generate_private_key(_CURVES[algorithm]())
        else:
            is_rsa = algorithm != "EdDSA"
            self.material = _rsa_key() if is_rsa else ed25519.Ed25519PrivateKey.generate()

    def jwk(self, private=False, **members):
        key = self.material if private else self.material.public_key()
        jwk = jwt.get_algorithm_by_name(self.algorithm).to_jwk(key, as_dict=True)
        return {**jwk, "kid": self.id, **members}

    def sign(self, iss, lifetime=300, age=0, header=None, **claims):
        """A claim or a header field that is None is left out."""
        now = int(time.time()) - age
        usual = {"iss": iss, "sub": "alice", "aud": "kubegate", "iat": now, "exp": now + lifetime}
        claims, header = usual | claims, {"kid": self.id, **(header or {})}
        return jwt.encode(_present(claims), self.material, self.algorithm, _present(header))


def _present(fields):
    return {name: value for name, value in fields.items() if value is not None}


def many_groups(count):
    """Group ids as Microsoft Entra writes them, and last the one that DEVELOPERS asks for."""
    return [*(f"{number:08x}-0000-4000-8000-000000000000" for number in range(count)), "dev"]


class Provider:
    """`answers` maps a path to a document, or to raw bytes. `asked` lists the requests' paths."""

    def __init__(self, folder):
        self.authority = Authority(folder, "provider")
        identity = self.authority.issue("provider", "provider", serves=["127.0.0.1", "id.test"])
        self._context = self.authority.server_context(identity)
        self.server = server(self._serve)
        self.asked, self.answers = [], {}

    @property
    def url(self):
        return f"https://{self.server.address}"

    def rotate(self):
        """Sign with a new key, and publish that alone."""
        self.signer = Signer()
        self.answers["/keys"] = {"keys": [self.signer.jwk()]}

    def token(self, **claims):
        return self.signer.sign(self.url, **{"groups": ["dev"], **claims})

    def trusted(self, **options):
        ca = self.authority.cert.read_text()
        return TrustedIssuer(self.url, self.url, (DEVELOPERS,), ca=ca, **options)

    def _serve(self, sock):
        with self._context.wrap_socket(sock, server_side=True) as tls, tls.makefile("rb") as lines:
            self.asked.append(path := lines.readline().split()[1].decode())
            while lines.readline().strip():
                pass
            answer = self.answers.get(path, b"HTTP/1.1 404 Not Found\r\n\r\n")
            if not isinstance(answer, bytes):
                body = json.dumps(answer).encode()
                answer = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
            tls.sendall(answer)


@contextmanager
def provider(folder):
    made = Provider(folder)
    with made.server:
        made.answers[DISCOVERY] = {"issuer": made.url, "jwks_uri": f"{made.url}/keys"}
        made.rotate()
        yield made
