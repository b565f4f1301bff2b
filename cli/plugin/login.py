"""A person's login: its refresh token in the cache, and the next ID token made from it."""

import time

from cli.plugin import cache, claims
from cli.plugin.sources import LOGIN_SUFFIX, Settings
from kubegate.runtime.errors import SettingError

try:
    from cli.plugin import flows
    from cli.plugin.provider import Provider, RefusedError, Tokens
except ModuleNotFoundError as missing:
    raise SettingError(
        f"a login needs {missing.name}; install it with `pip install 'kubegate[login]'`"
    ) from None

# kubectl runs a failing plugin five times over, and other calls may have queued behind a login. For
# this long after a login has failed they get its error, and not a browser tab each.
FAILURE_MEMORY_SECONDS = 15
# These say nothing about the refresh token, which is therefore kept.
_PASSING_ERRORS = ("temporarily_unavailable", "server_error", "slow_down")


class Login:
    """The stored login of one source. The caller holds that source's lock.

    Providers that rotate refresh tokens end the login when they see one twice.
    """

    def __init__(self, source_id: str, settings: Settings, *, reauthenticate: bool = False) -> None:
        self._name, self._failure = source_id + LOGIN_SUFFIX, f"{source_id}.failure"
        self._settings = settings
        self._provider = Provider(settings, reauthenticate=reauthenticate)

    @property
    def can_refresh(self) -> bool:
        return bool(cache.read(self._name).get("refresh_token"))

    def next_token(self, interactive: bool) -> str:
        """A new ID token for the plugin, which asks the user only if there is no other way."""
        if token := self.refresh():
            return token
        if not interactive:
            raise SettingError(
                f"you are not logged in to {self._provider.issuer}; "
                "run `kubegate login` in a terminal"
            )
        failure = cache.read(self._failure)
        if 0 <= time.time() - failure.get("at", 0) < FAILURE_MEMORY_SECONDS:
            raise SettingError(f"{failure['cause']}; run `kubegate login` to try again")
        return self.ask(may_open=True)

    def refresh(self) -> str | None:
        """A new ID token, or None if it takes a new login."""
        if not (refresh_token := cache.read(self._name).get("refresh_token")):
            return None
        try:
            tokens = self._provider.refresh(refresh_token)
        except RefusedError as refusal:
            if refusal.code in _PASSING_ERRORS:
                raise
            cache.remove(self._name)
            return None
        self._store(tokens.get("refresh_token") or refresh_token)
        return self._id_token(tokens) if "id_token" in tokens else None

    def ask(self, *, may_open: bool) -> str:
        """Have the user log in, and return the ID token."""
        try:
            tokens = flows.log_in(self._provider, self._settings, may_open=may_open)
            token = self._id_token(tokens)
        except (SettingError, KeyboardInterrupt) as error:
            cause = str(error) or "the login was interrupted"
            cache.write(self._failure, {"at": time.time(), "cause": cause})
            raise
        cache.remove(self._failure)
        self._store(tokens.get("refresh_token"))
        return token

    def revoke(self) -> None:
        """Have the provider withdraw the refresh token. Raises SettingError if it does not."""
        if refresh_token := cache.read(self._name).get("refresh_token"):
            self._provider.revoke(refresh_token)

    def _store(self, refresh_token: str | None) -> None:
        cache.write(self._name, {"settings": dict(self._settings), "refresh_token": refresh_token})

    def _id_token(self, tokens: Tokens) -> str:
        """It came straight from the provider over TLS, so its signature is left to the gate."""
        if "id_token" not in tokens:
            raise SettingError(f"{self._provider.issuer} gave no ID token; allow the scope openid")
        token = claims.checked(str(tokens["id_token"]), "the provider's answer")
        said = claims.claims_of(token)
        audiences = said["aud"] if isinstance(said.get("aud"), list) else [said.get("aud")]
        if said.get("iss") != self._provider.issuer or self._provider.client_id not in audiences:
            raise SettingError(
                "the provider's ID token is from another issuer or for another client"
            )
        return token
