"""Makes the carrier of a new ticket. The plugin loads this, and `cryptography`, once per ticket."""

from typing import Any

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from cli.plugin.claims import claims_of
from gateway.tickets.carrier import make_carrier
from gateway.tickets.client_key import thumbprint
from kubegate.runtime.errors import SettingError


def carrier_for(ticket: str, certificate: str, key: str) -> tuple[str, str]:
    """The carrier as PEM, and the thumbprint of the key that the client will prove.

    The carrier follows the user's `certificate`, or else is itself the certificate of `key`.
    """
    public: Any
    try:
        if certificate:
            public = x509.load_pem_x509_certificates(certificate.encode())[0].public_key()
        else:
            public = load_pem_private_key(key.encode(), password=None).public_key()
    except (ValueError, TypeError, UnsupportedAlgorithm, x509.InvalidVersion):
        raise SettingError(
            "the user's client certificate is not valid PEM"
            if certificate
            else "--ticket-client-key holds no whole, unencrypted PEM private key"
        ) from None
    try:
        pem, proven = make_carrier(ticket, None if certificate else public), thumbprint(public)
    except ValueError as error:
        raise SettingError(str(error)) from None
    binding = claims_of(ticket).get("cnf")
    if isinstance(binding, dict) and binding.get("jkt", proven) != proven:
        raise SettingError(
            "the ticket is bound to another key than that of the user's client certificate"
            if certificate
            else "the ticket is bound to a key; name that private key with --ticket-client-key"
        )
    return pem.decode(), proven
