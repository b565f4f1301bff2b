"""The renewer: for as long as a client runs, shows the gate each next ticket before the last ends.

`cli.plugin.renewer` starts it, with the plugin's own environment. It never asks the user anything.
"""

import base64
import os
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import filelock

from cli.plugin import cache, claims, credential
from cli.plugin.renewer import lives_until
from gateway.tickets.renewal import send_renewal
from kubegate.runtime.errors import SettingError, describe

# The pause between attempts is a quarter of the time that is left, within these bounds. Once none
# is left it is the longest, since a provider's token leaves a session that can still be renewed.
RETRY_SECONDS = (0.5, 30.0)
# The client may still connect with the older ticket until `claims.last_use_time`, so a renewal is
# sent again after that.
SENDS = 2
LAST_FAILURE = "renewal-failure.txt"


@dataclass
class Schedule:
    """When to try next, given when the ticket of the open connections expires."""

    due: float
    expires_at: float
    sent: int = 0

    def attempted(self, shown: str | None, now: float) -> None:
        """Record an attempt. `shown` is the newer ticket that the gate took, if it took one."""
        left = self.expires_at - now
        self.sent += shown is not None
        if shown is not None and (self.sent >= SENDS or left <= 0):
            self.expires_at, self.sent = claims.expiry(shown), 0
            self.due = claims.renewal_time(shown)
        elif shown is not None:
            self.due = self.expires_at - left / 3
        else:
            shortest, longest = RETRY_SECONDS
            self.due = now + (min(max(left / 4, shortest), longest) if left > 0 else longest)


def renew_while_running(
    client: int, schedule: Schedule, ticket: Callable[[], str], send: Callable[[str], None]
) -> None:
    while lives_until(client, schedule.due):
        shown = None
        try:
            if claims.expiry(newest := ticket()) > schedule.expires_at:
                send(newest)
                shown = newest
        except (SettingError, OSError) as error:
            with suppress(SettingError):
                cache.write_text(LAST_FAILURE, f"{time.ctime()}: {describe(error)}\n")
        schedule.attempted(shown, time.time())


def _sender(cluster: Mapping[str, Any], thumbprint: str) -> Callable[[str], None]:
    door = urlsplit(cluster.get("proxy-url") or cluster["server"])
    ca = base64.b64decode(cluster.get("certificate-authority-data") or "")
    return lambda ticket: send_renewal(
        door.hostname or "", door.port or 443, ca, ticket, thumbprint
    )


def main(client: str, due: str, expires_at: str, thumbprint: str, *arguments: str) -> None:
    plugin, asked = credential.from_environment(credential.settings_in(arguments) or {})
    cluster = asked["spec"]["cluster"]
    # A client that asks its plugin again starts another renewer, which finds this lock taken.
    name = cache.digest(client, thumbprint, cluster["server"], *arguments)
    path = os.path.join(cache.folder(), f"renewer-{name}.lock")
    with suppress(filelock.Timeout), filelock.FileLock(path, timeout=0, mode=0o600):
        schedule = Schedule(float(due), float(expires_at))
        ticket = partial(plugin.ticket, cluster=cluster)
        renew_while_running(int(client), schedule, ticket, _sender(cluster, thumbprint))
        os.unlink(path)


if __name__ == "__main__":
    main(*sys.argv[1:])
