"""The two ways to log in: a browser on this machine (RFC 8252), or a device code (RFC 8628)."""

import os
import queue
import secrets
import socketserver
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, urlsplit

from cli.browser import open_in_browser
from cli.plugin.claims import claims_of
from cli.plugin.provider import Provider, RefusedError, Tokens, shown
from cli.plugin.sources import Settings
from kubegate.runtime.errors import SettingError, describe

# Time to find a password and a second factor. Other kubectl calls wait meanwhile.
LOGIN_TIMEOUT_SECONDS = 300
BROWSER_REQUEST_TIMEOUT_SECONDS = 10  # Browsers open connections that they never use.
DEVICE_POLL_SECONDS = 5  # RFC 8628's default, and what it adds for each `slow_down`.
DEFAULT_REDIRECT_URI = "http://127.0.0.1/callback"
_TIMED_OUT = f"nobody finished the login within {LOGIN_TIMEOUT_SECONDS} s"


def has_browser(environment: Mapping[str, str], platform: str) -> bool:
    """Whether a browser that is started here would appear before the user."""
    if environment.get("BROWSER"):
        return True
    if environment.get("SSH_CONNECTION") or environment.get("SSH_TTY"):
        return False
    displays = (environment.get("DISPLAY"), environment.get("WAYLAND_DISPLAY"))
    return platform in ("darwin", "win32") or any(displays)


def log_in(provider: Provider, settings: Settings, *, may_open: bool) -> Tokens:
    """Have the user log in. Unless `may_open`, the address is only printed."""
    local, flow = has_browser(os.environ, sys.platform), settings.get("flow")
    if flow == "device" or (not flow and not local and provider.offers("device_authorization")):
        return _with_device_code(provider)
    redirect_uri = settings.get("redirect-uri", DEFAULT_REDIRECT_URI)
    return _with_browser(provider, redirect_uri, local=local, may_open=may_open)


def _with_browser(provider: Provider, redirect_uri: str, *, local: bool, may_open: bool) -> Tokens:
    state, nonce, verifier = (secrets.token_urlsafe(32) for _ in range(3))
    with _listening(redirect_uri, state) as listener:
        url = provider.authorization_url(listener.uri, state, nonce, verifier)
        if local and may_open:
            _say(f"Log in with the browser. If none opens, go to:\n\n  {url}\n")
            open_in_browser(url)
        else:
            _say(f"To log in, go to:\n\n  {url}\n")
        if not local:
            port = listener.server_address[1]
            _say(f"A browser on another machine needs: ssh -L {port}:127.0.0.1:{port} THIS-HOST")
        try:
            answer = listener.answers.get(timeout=LOGIN_TIMEOUT_SECONDS)
        except queue.Empty:
            raise SettingError(_TIMED_OUT) from None
    if answer.get("iss", provider.issuer) != provider.issuer:  # RFC 9207.
        raise SettingError(f"the browser came back from another provider than {provider.issuer}")
    if "code" not in answer:
        raise RefusedError(answer.get("error", "no code"), answer.get("error_description"))
    tokens = provider.redeem_code(answer["code"], listener.uri, verifier)
    if "id_token" in tokens and claims_of(str(tokens["id_token"])).get("nonce") != nonce:
        raise SettingError("the provider's ID token belongs to another login")
    return tokens


def _with_device_code(provider: Provider) -> Tokens:
    grant = provider.authorize_device()
    page = grant.get("verification_uri") or grant.get("verification_url")  # The latter is Google's.
    if not (page and grant.get("user_code") and grant.get("device_code")):
        raise SettingError(f"{provider.issuer} gave no device code")
    _say(f"To log in, go to {shown(page)} on any device, and enter {shown(grant['user_code'])}")
    interval = grant.get("interval")
    pause = max(1, interval) if isinstance(interval, int) else DEVICE_POLL_SECONDS
    until = time.monotonic() + LOGIN_TIMEOUT_SECONDS
    while time.monotonic() + pause < until:
        time.sleep(pause)
        try:
            return provider.redeem_device_code(str(grant["device_code"]))
        except RefusedError as refusal:
            if refusal.code == "slow_down":
                pause += DEVICE_POLL_SECONDS
            elif refusal.code != "authorization_pending":
                raise
    raise SettingError(_TIMED_OUT)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class _Listener(socketserver.ThreadingTCPServer):
    """Takes the browser's return on a loopback port. Only one that knows `state` counts."""

    daemon_threads = True
    allow_reuse_address = os.name == "posix"  # On Windows it would let another take the port.

    def __init__(self, host: str, port: int, path: str, state: str) -> None:
        super().__init__(("127.0.0.1", port), _Return)
        self.uri = f"http://{host}:{self.server_address[1]}{path}"
        self.state = state
        self.answers: queue.Queue[dict[str, str]] = queue.Queue()

    def handle_error(self, request: object, client_address: object) -> None:
        """A connection that the browser drops is no news."""


class _Return(BaseHTTPRequestHandler):
    server: _Listener
    timeout = BROWSER_REQUEST_TIMEOUT_SECONDS

    def do_GET(self) -> None:
        answer = dict(parse_qsl(urlsplit(self.path).query))
        if not secrets.compare_digest(answer.get("state", "").encode(), self.server.state.encode()):
            self._reply(HTTPStatus.BAD_REQUEST, "This is not the login that KubeGate waits for.")
            return
        outcome = "KubeGate has your login." if "code" in answer else "The login failed."
        try:
            self._reply(HTTPStatus.OK, f"{outcome} Close this tab, and return to the terminal.")
        finally:
            self.server.answers.put(answer)

    def _reply(self, status: HTTPStatus, text: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.send_header("Content-Length", str(len(text)))
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, format: str, *arguments: object) -> None:
        """The request line holds the code, so nothing is logged."""


@contextmanager
def _listening(redirect_uri: str, state: str) -> Iterator[_Listener]:
    try:
        parts = urlsplit(redirect_uri)
        if parts.scheme != "http" or parts.hostname not in ("127.0.0.1", "localhost"):
            raise ValueError
        listener = _Listener(parts.hostname, parts.port or 0, parts.path, state)
    except ValueError:
        raise SettingError(
            "--redirect-uri must be like http://127.0.0.1:8000/callback or http://localhost"
        ) from None
    except OSError as error:
        raise SettingError(f"cannot listen at {redirect_uri}: {describe(error)}") from None
    with listener:
        threading.Thread(target=listener.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield listener
        finally:
            listener.shutdown()
