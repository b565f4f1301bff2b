"""Starts the process that renews a running client's connections, at next to no cost for the rest.

A client that only watches makes no new request, so it never asks its plugin for the next ticket.
`cli.plugin.renewing` shows that ticket to the gate for it.
"""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from cli.plugin import claims

# Most clients have ended by then, and so never cost the start of another Python.
START_DELAY_SECONDS = 2.0
POLL_SECONDS = 0.25  # How long a renewer can outlive its client.
_INHERITED_DESCRIPTORS = 1024


def start(arguments: Sequence[str], ticket: str, thumbprint: str) -> None:
    """Leave a detached process that serves this process's parent. Windows gets none."""
    if not hasattr(os, "fork"):
        return
    client, due = os.getppid(), claims.renewal_time(ticket)
    with suppress(OSError):  # With no process to spare, the client still has its ticket.
        if os.fork() == 0:
            try:
                _detach()
                if lives_until(client, min(due, time.time() + START_DELAY_SECONDS)):
                    facts = map(str, (client, due, claims.expiry(ticket), thumbprint))
                    module = ("-E", "-P", "-B", "-m", "cli.plugin.renewing")
                    os.execv(sys.executable, [sys.executable, *module, *facts, *arguments])
            finally:
                os._exit(0)


def lives_until(pid: int, moment: float) -> bool:
    """Wait for a time of day, which goes on while a laptop sleeps. False once the process ends."""
    while True:
        try:
            os.kill(pid, 0)
        except OSError:
            return False
        if time.time() >= moment:
            return True
        time.sleep(POLL_SECONDS)


def _detach() -> None:
    """The client reads the plugin's output to its end, so no descriptor may stay open."""
    os.setsid()
    nowhere = os.open(os.devnull, os.O_RDWR)
    for standard in range(3):
        os.dup2(nowhere, standard)
    os.closerange(3, _INHERITED_DESCRIPTORS)
