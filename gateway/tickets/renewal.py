"""Shows a gate the successor of a ticket, so that its holder's open connections go on.

A running `kubectl get -w` opens no new connection and never asks its plugin again, so another
process sends this request for it. This module needs only the standard library.
"""

import socket
import ssl
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException

RENEWAL_PATH = "/kubegate/renewal"
CLIENT_KEY_HEADER = "kubegate-client-key"
"""The thumbprint of the key that the connections proved in their handshakes."""
SOURCE_HEADER = "kubegate-source"
"""Set by a gate that passes a renewal on: the holder's address, or `unknown`."""

TIMEOUT_SECONDS = 10.0  # For each of the dial, the handshake and the answer.

_DOOR_NAME = "KUBERNETES"
_NO_CONTROL_PLANE = ("system:nodes", "kubegate:relays")  # The cluster's CA signs for these too.
_PREFIX = "kubegate: "


class RenewalRefusedError(ConnectionError):
    """The gate did not take the ticket. The message is its sentence."""


def renewal_headers(token: str, client_key: str) -> dict[str, str]:
    return {"Proxy-Authorization": f"Bearer {token}", CLIENT_KEY_HEADER: client_key}


def send_renewal(host: str, port: int, ca_pem: bytes, token: str, client_key: str) -> None:
    """Move the connections that proved `client_key` from this address onto a newer ticket.

    One gate is asked, and tells the others. Gates remember nothing of it, so repeat it for as long
    as a client may connect with the older ticket. Raises RenewalRefusedError or another OSError.
    """
    if not (token + client_key).isascii() or not (token + client_key).isprintable():
        raise RenewalRefusedError("the ticket is not a signed JWT")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if ca_pem:
        context.load_verify_locations(cadata=ca_pem.decode("ascii", "ignore"))
    else:
        context.load_default_certs()  # As client-go does for a cluster that names no CA.
    with (
        socket.create_connection((host, port), TIMEOUT_SECONDS) as sock,
        context.wrap_socket(sock, server_hostname=_DOOR_NAME) as tls,
    ):
        _check_control_plane(tls)
        http = HTTPConnection(host, port)
        http.sock = tls
        try:
            http.request("POST", RENEWAL_PATH, headers=renewal_headers(token, client_key))
            with http.getresponse() as answer:
                status, reason = answer.status, answer.reason
        except HTTPException:
            raise ConnectionError("the gate's answer is cut short or is not HTTP") from None
    if status != HTTPStatus.ACCEPTED:
        ours = reason.startswith(_PREFIX) and reason.isprintable()
        too_old = "this gate takes no renewals; ask the cluster's operator to upgrade it"
        raise RenewalRefusedError(reason.removeprefix(_PREFIX) if ours else too_old)


def _check_control_plane(tls: ssl.SSLSocket) -> None:
    subject = (tls.getpeercert() or {}).get("subject", ())
    if any(("organizationName", group) in part for part in subject for group in _NO_CONTROL_PLANE):
        raise ConnectionError("the peer's certificate is a node's, not a control plane's")
