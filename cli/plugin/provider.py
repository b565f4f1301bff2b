"""An OpenID Connect provider's endpoints, called through Authlib. It needs the extra `login`."""

import base64
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import requests
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.requests_client import OAuth2Session

from cli.plugin import cache
from cli.plugin.inputs import MAX_INPUT_BYTES
from cli.plugin.sources import LoginSource, Settings
from kubegate.runtime.errors import SettingError, describe

REQUEST_TIMEOUT_SECONDS = 15
MAX_MESSAGE_LENGTH = 300  # Of a provider's own words in an error.
# Asked for by default, as far as the provider lists them: some refuse a scope that they lack.
USUAL_SCOPES = ("offline_access", "email", "profile", "groups")
# Any `max_age` makes the provider state `auth_time`, by which a revocation outlasts a refresh.
MAX_AGE_SECONDS = 366 * 86400
_DEVICE_GRANT = "urn:ietf:params:oauth:grant-type:device_code"

Tokens = dict[str, Any]


class RefusedError(SettingError):
    """The provider answered with an OAuth error, whose name is `code`."""

    def __init__(self, code: object, description: object) -> None:
        self.code = str(code)
        detail = f" ({shown(description)})" if description else ""
        super().__init__(f"the provider refuses: {shown(code)}{detail}")


def shown(text: object) -> str:
    """Words from outside, made safe for a terminal."""
    return re.sub(r"[^ -~]", "?", str(text)[:MAX_MESSAGE_LENGTH])


class _Session(OAuth2Session):
    """Gives every request a timeout, a bounded answer and our choice of CAs, and no redirect."""

    authorities: str | bool = True

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        options |= {"timeout": REQUEST_TIMEOUT_SECONDS, "verify": self.authorities, "stream": True}
        response = self.get_adapter(str(request.url)).send(
            request, **{name: value for name, value in options.items() if name != "allow_redirects"}
        )
        with response:
            body = b""
            for chunk in response.iter_content(1 << 16):
                if len(body := body + chunk) > MAX_INPUT_BYTES:
                    raise ValueError("the answer is too large")
            response._content = body
        return response


class Provider:
    """One client at one provider. Every failure is a SettingError."""

    def __init__(self, settings: Settings, *, reauthenticate: bool = False) -> None:
        self._settings = settings
        self.issuer, self.client_id = settings["issuer"], settings["client-id"]
        self.reauthenticate = reauthenticate
        """Whether the user must log in again even if the browser still has a session."""
        self._max_age = str(0 if reauthenticate else MAX_AGE_SECONDS)
        secret = settings.get("client-secret")
        self._session = _Session(self.client_id, secret, code_challenge_method="S256")
        self._session.authorities = _authorities(settings)

    @cached_property
    def metadata(self) -> dict[str, Any]:
        url = f"{self.issuer.rstrip('/')}/.well-known/openid-configuration"
        with self._explained(url):
            response = self._session.request("GET", url, withhold_token=True)
            if response.status_code != requests.codes.ok:
                raise SettingError(f"{url} answers {response.status_code}; check --issuer")
            metadata = dict(response.json())
        if metadata.get("issuer") != self.issuer:
            raise SettingError(
                f"the provider calls itself {shown(metadata.get('issuer'))}, "
                "and --issuer must be exactly that"
            )
        return metadata

    @property
    def scopes(self) -> list[str]:
        if "scope" in self._settings:
            wanted = re.findall(r"[^,\s]+", self._settings["scope"])
        else:
            listed = self.metadata.get("scopes_supported") or USUAL_SCOPES[:-1]
            wanted = [scope for scope in USUAL_SCOPES if scope in listed]
        return list(dict.fromkeys(["openid", *wanted]))

    def offers(self, endpoint: str) -> bool:
        return f"{endpoint}_endpoint" in self.metadata

    def authorization_url(self, redirect_uri: str, state: str, nonce: str, verifier: str) -> str:
        # OpenID Connect Core, section 11: offline_access counts only with this prompt.
        consent = "consent" if "offline_access" in self.scopes else ""
        prompts = self._settings.get("prompt", consent).split()
        if self.reauthenticate:
            prompts = ["login", *prompts] if "prompt" not in self._settings else ["login"]
        url, _ = self._session.create_authorization_url(
            self._endpoint("authorization"),
            state,
            verifier,
            redirect_uri=redirect_uri,
            scope=self.scopes,
            nonce=nonce,
            prompt=" ".join(dict.fromkeys(prompts)) or None,
            max_age=self._max_age,
        )
        return url

    def redeem_code(self, code: str, redirect_uri: str, verifier: str) -> Tokens:
        return self._tokens(
            "authorization_code", code=code, redirect_uri=redirect_uri, code_verifier=verifier
        )

    def authorize_device(self) -> dict[str, Any]:
        url = self._endpoint("device_authorization")
        form = {"scope": " ".join(self.scopes), "max_age": self._max_age}
        if self._session.client_secret:  # Authlib adds the id only for a client that has no secret.
            form["client_id"] = self.client_id
        auth = self._session.client_auth(self._session.token_endpoint_auth_method)
        with self._explained(url):
            answer = dict(self._session.post(url, data=form, auth=auth).json())  # type: ignore[arg-type]
        if "error" in answer:
            raise RefusedError(answer["error"], answer.get("error_description"))
        return answer

    def redeem_device_code(self, code: str) -> Tokens:
        return self._tokens(_DEVICE_GRANT, device_code=code)

    def refresh(self, refresh_token: str) -> Tokens:
        return self._tokens("refresh_token", refresh_token=refresh_token)

    def revoke(self, refresh_token: str) -> None:
        url = self._endpoint("revocation")
        with self._explained(url):
            self._session.revoke_token(url, refresh_token, "refresh_token").raise_for_status()

    def _tokens(self, grant_type: str, **form: Any) -> Tokens:
        url = self._endpoint("token")
        with self._explained(url):
            return dict(self._session.fetch_token(url, grant_type=grant_type, **form))

    def _endpoint(self, name: str) -> str:
        url = self.metadata.get(f"{name}_endpoint")
        if not isinstance(url, str) or not re.fullmatch(r"https://[!-~]+", url):
            raise SettingError(f"{self.issuer} names no https address as its {name}_endpoint")
        return url

    @contextmanager
    def _explained(self, url: str) -> Iterator[None]:
        try:
            yield
        except AuthlibBaseError as error:
            raise RefusedError(error.error, error.description) from None
        except requests.HTTPError as error:
            status = getattr(error.response, "status_code", "with an error")
            raise SettingError(f"{url} answers {status}") from None
        except (ValueError, TypeError, RecursionError):
            raise SettingError(f"{url} does not answer as an OpenID Connect provider") from None
        except OSError as error:
            raise SettingError(f"cannot reach {url}: {_root_cause(error)}") from None


def _root_cause(error: BaseException) -> str:
    """requests wraps the socket's error in three of its own."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"{error.verify_message}; name a private CA with --issuer-ca-file"
    return shown(describe(error))


def _authorities(settings: Settings) -> str | bool:
    """The file of CAs: the given ones, else the system's, else those that requests brings."""
    if (data := settings.get("issuer-ca-data")) is None:
        return ssl.get_default_verify_paths().cafile or True
    try:
        pem = base64.b64decode(data, validate=True).decode("ascii")
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
    except (ValueError, ssl.SSLError):
        raise SettingError("--issuer-ca-data is cut short or damaged; copy all of it") from None
    return cache.write_text(f"{LoginSource(settings).id}.ca-{cache.digest(pem)}", pem)
