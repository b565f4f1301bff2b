"""Gives the forwarder its first ticket, and each next one before the last expires."""

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gevent
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from cli.plugin import claims, entry
from cli.plugin.credential import CLIENT_KEY_FLAG
from cli.plugin.sources import Settings, source_of
from cli.plugin.user import credential_of
from cli.ticket.inputs import read_ticket
from gateway.tickets.client_key import thumbprint
from gateway.tickets.kubeconfig import ticket_in
from kubegate.cluster import objects
from kubegate.cluster.kubeconfig import Kubeconfig
from kubegate.cluster.kubeconfig_files import KubeconfigFiles
from kubegate.cluster.plugin import cluster_info
from kubegate.runtime import log
from kubegate.runtime.documents import read_text
from kubegate.runtime.errors import SettingError
from kubegate.runtime.threads import Threads
from proxy.forwarder import Forwarder
from proxy.user_credentials import UserCredentials

# The source is asked this often once the ticket is due or refused, and otherwise this seldom.
RETRY_SECONDS, REREAD_SECONDS = 1.0, 30.0

_sources = Threads()


def pause_after(unusable_seconds: float) -> float:
    """The time between two tries, once the ticket has been expired or refused for this long."""
    return min(max(unusable_seconds / 4, RETRY_SECONDS), REREAD_SECONDS)


class TicketRenewer:
    """Keeps the ticket in `credentials` current. Making one fetches the first, and may log in.

    The ticket comes from the flags, else the kubeconfig's plugin, else its proxy-url.
    """

    def __init__(
        self,
        files: KubeconfigFiles,
        config: Kubeconfig,
        settings: Settings,
        credentials: UserCredentials,
    ) -> None:
        plugin = entry.plugin_in(config.user)
        self._ask: Callable[[bool], str | None]
        if settings.get("ticket-file") == "-":
            piped = read_ticket(Path("-"))[0].token
            self._ask = lambda _: piped
        elif source := source_of(settings):
            self._ask = source.ticket
        elif plugin:
            self._ask = partial(plugin.ticket, cluster=cluster_info(config.user["exec"], config))
        else:
            self._ask = lambda _: _ticket_in_files(files, config)
        plugin_key_file = plugin.settings.get(CLIENT_KEY_FLAG) if plugin else None
        self._key_file = settings.get(CLIENT_KEY_FLAG) or plugin_key_file
        self._user = entry.unwrap(config.user)
        self._cluster = cluster_info(self._user.get("exec"), config)
        self._credentials = credentials
        self._ticket: str | None = None
        self._problem = ""
        self._take(self._fetch(sys.stderr.isatty()))

    def keep_renewing(self, forwarder: Forwarder) -> None:
        asked_at = usable_at = time.time()  # The time of day, which goes on while a laptop sleeps.
        while True:
            gevent.sleep(RETRY_SECONDS)
            now, ticket, refused = time.time(), self._ticket, forwarder.is_refused
            due = ticket is not None and now >= claims.renewal_time(ticket)
            if not refused and (ticket is None or now < claims.expiry(ticket)):
                usable_at = now
            pause = pause_after(now - usable_at) if due or refused else REREAD_SECONDS
            if pause <= RETRY_SECONDS or abs(now - asked_at) >= pause:
                asked_at = now
                if self.renew(report=due):
                    forwarder.pool.refresh()

    def renew(self, *, report: bool = False) -> bool:
        """Ask the source once, and return whether it had a new ticket."""
        try:
            # Each source has deadlines of its own.
            return self._take(_sources.call("getting a ticket", self._fetch, False, timeout=None))
        except SettingError as error:
            if report and str(error) != self._problem:
                self._problem = str(error)
                log.warning("cannot renew the ticket", cause=self._problem)
            return False

    def _take(self, fetched: tuple[str, Any] | None) -> bool:
        if fetched is not None:
            self._ticket, self._problem = fetched[0], ""
            self._credentials.set_ticket(*fetched)
        return fetched is not None

    def _fetch(self, interactive: bool) -> tuple[str, Any] | None:
        """A new ticket with the key that it is bound to, or None if there is no new one."""
        ticket = self._ask(interactive)
        if ticket is None or ticket == self._ticket:
            return None
        bound_to = objects.text(claims.claims_of(ticket), "cnf", "jkt")
        return ticket, self._key(bound_to, interactive) if bound_to else None

    def _key(self, bound_to: str, interactive: bool) -> Any:
        if self._key_file:
            origin, pem = self._key_file, read_text(Path(self._key_file))
        else:
            origin = "the user's client-key"
            request = {"interactive": interactive and os.isatty(0), "cluster": self._cluster}
            pem = credential_of(self._user, request).key
        if not pem:
            raise SettingError(f"the ticket is bound to a key; name it with --{CLIENT_KEY_FLAG}")
        try:
            key = load_pem_private_key(pem.encode(), password=None)
            matches = thumbprint(key.public_key()) == bound_to
        except (ValueError, TypeError, UnsupportedAlgorithm):
            raise SettingError(f"{origin} is no whole, unencrypted PEM private key") from None
        if not matches:
            raise SettingError(f"the ticket is bound to another key than {origin}")
        return key


def _ticket_in_files(files: KubeconfigFiles, config: Kubeconfig) -> str | None:
    """The ticket that the same cluster has now, as after `ticket kubeconfig --in-place`."""
    if not all(path.is_file() or not path.exists() for path in files.paths):
        return ticket_in(config)  # A pipe can be read only once.
    now = KubeconfigFiles(files.paths).select(config.context_name or None)
    return ticket_in(now) if now.server == config.server else None
