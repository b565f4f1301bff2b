"""A stand-in OpenID Connect provider, strict about PKCE and about reused refresh tokens."""

import base64
import hashlib
import secrets
import ssl
from urllib.parse import parse_qsl, urlencode, urlsplit

from demo.serving import RequestHandler, Server
from kubegate.wire.address import HostPort
from tests.oidc.provider import Signer

CLIENT_ID = "kubernetes"
ENDPOINTS = ("authorization", "token", "device_authorization", "revocation")


class StandInProvider(Server):
    """Logs everybody in at once. A test may change any public attribute."""

    def __init__(self, authority):
        identity = authority.issue("provider", "provider", serves=["127.0.0.1"])
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(identity.cert, identity.key)
        super().__init__(
            HostPort("127.0.0.1", 0), lambda s: RequestHandler(s, self._respond), context
        )
        self.ca, self.signer = authority.cert, Signer()
        self.reset()

    def reset(self):
        self.claims, self.metadata, self.redirect = {}, {}, {}
        """Each overrules what a good provider would say."""
        self.answers = []
        """The token endpoint's next statuses and bodies, in the place of its own."""
        self.authorizations, self.grants, self.refresh_tokens = [], [], set()
        self._codes = {}

    @property
    def url(self):
        return f"https://{self.address}"

    @property
    def flags(self):
        return [f"--issuer={self.url}", f"--client-id={CLIENT_ID}", f"--issuer-ca-file={self.ca}"]

    def _respond(self, request):
        address = urlsplit(request.path)
        form = dict(parse_qsl(request.body.decode() or address.query))
        match address.path:
            case "/.well-known/openid-configuration":
                named = {f"{name}_endpoint": f"{self.url}/{name}" for name in ENDPOINTS}
                named |= {"issuer": self.url, "jwks_uri": f"{self.url}/keys"}
                named |= {
                    "scopes_supported": ["openid", "offline_access", "groups"],
                    **self.metadata,
                }
                request.reply(200, {key: value for key, value in named.items() if value})
            case "/keys":
                request.reply(200, {"keys": [self.signer.jwk()]})
            case "/authorization":
                self._authorize(request, form)
            case "/device_authorization":
                assert form["client_id"] == CLIENT_ID
                page = {"verification_uri": f"{self.url}/device", "user_code": "WDJB-MJHT"}
                request.reply(200, {"device_code": "device", "interval": 1, **page})
            case "/token":
                request.reply(*(self.answers.pop(0) if self.answers else self._grant(form)))
            case "/revocation":
                self.refresh_tokens.discard(form["token"])
                request.reply(200, b"")
            case _:
                request.reply(404, b"")

    def _authorize(self, request, form):
        self.authorizations.append(form)
        self._codes[code := secrets.token_hex()] = form
        back = {"code": code, "state": form["state"], "iss": self.url, **self.redirect}
        query = urlencode({key: value for key, value in back.items() if value})
        request.send_response(303)
        request.send_header("Location", f"{form['redirect_uri']}?{query}")
        request.send_header("Content-Length", "0")
        request.end_headers()

    def _grant(self, form):
        kind, nonce = form["grant_type"].rpartition(":")[2], None
        if kind == "authorization_code":
            asked = self._codes.pop(form["code"])
            proof = base64.urlsafe_b64encode(
                hashlib.sha256(form["code_verifier"].encode()).digest()
            )
            assert proof.decode().rstrip("=") == asked["code_challenge"]
            assert form["redirect_uri"] == asked["redirect_uri"]
            nonce = asked["nonce"]
        elif kind == "refresh_token":
            if form["refresh_token"] not in self.refresh_tokens:
                self.refresh_tokens.clear()
                return 400, {"error": "invalid_grant"}
            self.refresh_tokens.remove(form["refresh_token"])
        self.grants.append(kind)
        self.refresh_tokens.add(refresh_token := secrets.token_hex())
        claims = {"iss": self.url, "aud": CLIENT_ID, "nonce": nonce, "jti": secrets.token_hex(4)}
        id_token = self.signer.sign(**{**claims, "lifetime": 3600, **self.claims})
        tokens = {"id_token": id_token, "refresh_token": refresh_token}
        return 200, {"access_token": "unused", "token_type": "Bearer", **tokens}
