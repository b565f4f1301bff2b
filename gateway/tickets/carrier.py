"""The carrier: an X.509 certificate whose only content is a ticket.

A credential plugin cannot change kubectl's `proxy-url`, but the client certificate that it returns
is shown to the door as well as to the API server. The carrier is either that certificate itself,
or follows the user's own in the chain. Nobody verifies a carrier: the ticket has its own signature.

A plugin imports this module on every kubectl call, so `cryptography` is loaded only when needed.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes

# An identity provider's token with 600 group ids. With the user's own chain, a carrier of this
# size still fits the 64 KiB that Go allows a handshake message.
MAX_TOKEN_BYTES = 32 * 1024
# A user's certificate, its intermediates and the carrier. The door parses no more than these.
MAX_CHAIN_LENGTH = 8

# The ticket is in a URI name, since Go cannot parse an extension whose OID is made from a UUID.
_URI_PREFIX = "kubegate:ticket:"
_NAME = "KubeGate ticket carrier"


def make_carrier(token: str, public_key: CertificatePublicKeyTypes | None = None) -> bytes:
    """Make the carrier of a ticket, as PEM. Raises ValueError if the text cannot be a ticket.

    With `public_key`, the carrier can be the first certificate of that key's holder. Without, it
    can only follow another. The same arguments give the same bytes, because client-go closes all
    of its connections when a plugin returns a different certificate.
    """
    import hashlib
    import re
    from datetime import UTC, datetime

    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import Encoding

    if len(token) > MAX_TOKEN_BYTES:
        raise ValueError(f"the ticket is longer than {MAX_TOKEN_BYTES} bytes")
    if not re.fullmatch(r"[\w=-]+\.[\w=-]+\.[\w=-]+", token, re.ASCII):
        raise ValueError("the ticket is not a signed JWT")
    signer = Ed25519PrivateKey.from_private_bytes(hashlib.sha256(token.encode()).digest())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, _NAME)])
    uri = x509.UniformResourceIdentifier(_URI_PREFIX + token)
    builder = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=public_key or signer.public_key(),
        serial_number=1,
        not_valid_before=datetime(2000, 1, 1, tzinfo=UTC),
        not_valid_after=datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC),  # RFC 5280: no expiry.
    ).add_extension(x509.SubjectAlternativeName([uri]), critical=False)
    return builder.sign(signer, None).public_bytes(Encoding.PEM)


def carried_ticket(chain: Iterable[x509.Certificate]) -> str:
    """The ticket in a chain's first carrier, or an empty string. Any certificate may be given."""
    from cryptography import x509

    for certificate in chain:
        try:
            names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName)
        except (
            ValueError,
            TypeError,
            x509.DuplicateExtension,
            x509.ExtensionNotFound,
            x509.UnsupportedGeneralNameType,
        ):
            continue
        for uri in names.value.get_values_for_type(x509.UniformResourceIdentifier):
            if uri.startswith(_URI_PREFIX):
                return uri.removeprefix(_URI_PREFIX)
    return ""
