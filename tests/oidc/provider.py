"""An issuer's keys and tokens."""

import secrets
import time
from functools import cache

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

_CURVES = {"ES256": ec.SECP256R1, "ES384": ec.SECP384R1, "ES512": ec.SECP521R1}


@cache
def _rsa_key():
    return rsa.generate_private_key(65537, 2048)


class Signer:
    def __init__(self, algorithm="ES256", material=None):
        self.algorithm, self.id = algorithm, secrets.token_hex(8)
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
