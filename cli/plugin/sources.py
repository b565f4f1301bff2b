"""Where a ticket comes from: a file, a variable, a command, GitHub Actions or a login.

A source is described by `Settings`, which are the flags of `kubegate credential` without their
dashes. Asking a source may block on a program, the network or a person.
"""

import os
import re
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping

from cli.plugin import cache, claims, inputs
from kubegate.runtime.errors import SettingError

Settings = Mapping[str, str]

SOURCE_FLAGS = ("ticket-file", "ticket-command", "ticket-env", "ticket-github", "issuer")
LOGIN_FLAGS = (
    "client-id",
    "client-secret",
    "scope",
    "issuer-ca-data",
    "redirect-uri",
    "prompt",
    "flow",
)
LOGIN_SUFFIX = ".login"  # Of the entry in the cache that has a login's settings and refresh token.

# A source that has no newer ticket yet is asked again this often.
RETRY_SECONDS = 2
# `kubegate ticket issue > FILE` empties the file a moment before it fills it.
EMPTY_FILE_WAIT_SECONDS = 2


class TicketSource(ABC):
    """Gives the current ticket. `id` starts the name of each of its entries in the cache."""

    def __init__(self, settings: Settings, *identity: str) -> None:
        self.settings = settings
        self.id = cache.digest(type(self).__name__, *identity)

    @abstractmethod
    def ticket(self, interactive: bool = False) -> str:
        """The ticket to show now. `interactive` allows asking the user. Raises SettingError."""


class FileSource(TicketSource):
    """A file that something else keeps up to date. It is read every time."""

    def __init__(self, settings: Settings) -> None:
        self._path = settings["ticket-file"]
        if claims.claims_of(os.path.basename(self._path)):
            raise SettingError("--ticket-file takes a file's name, not its content")
        super().__init__(settings, self._path)

    def ticket(self, interactive: bool = False) -> str:
        until = time.monotonic() + EMPTY_FILE_WAIT_SECONDS
        while not (text := inputs.read_text(self._path)) and time.monotonic() < until:
            time.sleep(0.05)
        return claims.checked(text, self._path)


class VariableSource(TicketSource):
    """An environment variable, such as one of a GitLab job's `id_tokens`."""

    def __init__(self, settings: Settings) -> None:
        self._name = settings["ticket-env"]
        if not re.fullmatch(r"[A-Za-z_]\w*", self._name):
            raise SettingError("--ticket-env takes a variable's name, with no $ before it")
        super().__init__(settings, self._name)

    def ticket(self, interactive: bool = False) -> str:
        if self._name not in os.environ:
            raise SettingError(
                f"the variable {self._name} is not set; in GitLab, list it under `id_tokens`"
            )
        return claims.checked(os.environ[self._name], f"the variable {self._name}")


class CachedSource(TicketSource):
    """A source that is costly to ask. One process asks it, and all share the answer."""

    @abstractmethod
    def fetch(self, interactive: bool) -> str:
        """Get a new ticket. The caller holds the source's lock."""

    def ticket(self, interactive: bool = False) -> str:
        if fresh := self._fresh():
            return fresh
        with cache.locked(self.id):
            if fresh := self._fresh():
                return fresh
            try:
                return self.keep(self.fetch(interactive))
            except SettingError as error:
                last = str(cache.read(f"{self.id}.ticket").get("ticket"))
                if claims.expiry(last) <= time.time():
                    raise
                print(f"kubegate: warning: cannot renew the ticket: {error}", file=sys.stderr)
                return self.keep(last)

    def keep(self, ticket: str) -> str:
        cache.write(f"{self.id}.ticket", {"ticket": ticket, "asked_at": int(time.time())})
        return ticket

    def _fresh(self) -> str | None:
        entry, now = cache.read(f"{self.id}.ticket"), time.time()
        ticket, asked_at = str(entry.get("ticket")), entry.get("asked_at")
        just_asked = isinstance(asked_at, int) and 0 <= now - asked_at < RETRY_SECONDS
        return ticket if just_asked or now < claims.renewal_time(ticket) else None


class CommandSource(CachedSource):
    """A program that prints a ticket. Its words are split as a shell would, but no shell runs."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, settings["ticket-command"])

    def words(self) -> list[str]:
        import shlex

        try:
            return shlex.split(self.settings["ticket-command"])
        except ValueError as error:
            raise SettingError(f"--ticket-command: {str(error).lower()}") from None

    def fetch(self, interactive: bool) -> str:
        output = inputs.output_of(self.words(), "--ticket-command", interactive)
        return claims.checked(output, "the output of --ticket-command")


class GitHubSource(CachedSource):
    """The token that GitHub Actions gives a job, for one audience."""

    def __init__(self, settings: Settings) -> None:
        self._url = os.environ.get("ACTIONS_ID_TOKEN_REQUEST_URL", "")
        self._secret = os.environ.get("ACTIONS_ID_TOKEN_REQUEST_TOKEN", "")
        # Jobs on one runner share a cache, and must not get each other's tokens.
        super().__init__(settings, settings["ticket-github"], self._url, self._secret)

    def fetch(self, interactive: bool) -> str:
        from cli.plugin import github

        token = github.request_token(self._url, self._secret, self.settings["ticket-github"])
        return claims.checked(token, "the answer of GitHub Actions")


class LoginSource(CachedSource):
    """The ID token of a person's login at an OpenID Connect provider."""

    def __init__(self, settings: Settings) -> None:
        if "client-id" not in settings:
            raise SettingError("--issuer needs --client-id")
        if not re.fullmatch(r"https://[^\s/?#@]+[^\s?#]*", settings["issuer"]):
            raise SettingError("--issuer must be a URL like https://login.example.com")
        identity = (settings["issuer"], settings["client-id"], settings.get("scope", ""))
        super().__init__(settings, *identity)

    def fetch(self, interactive: bool) -> str:
        from cli.plugin.login import Login

        return Login(self.id, self.settings).next_token(interactive)


def source_of(settings: Settings) -> TicketSource | None:
    """The source that the settings name, if any. Raises SettingError if they name several."""
    named = [flag for flag in SOURCE_FLAGS if flag in settings]
    if len(named) > 1:
        raise SettingError(f"a ticket comes from one source: drop --{named[0]} or --{named[1]}")
    stray = [flag for flag in LOGIN_FLAGS if flag in settings]
    if stray and "issuer" not in settings:
        raise SettingError(f"--{stray[0]} needs --issuer")
    kinds = (FileSource, CommandSource, VariableSource, GitHubSource, LoginSource)
    return kinds[SOURCE_FLAGS.index(named[0])](settings) if named else None
