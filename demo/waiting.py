"""Polling for a condition, for the demo and the tests."""

from __future__ import annotations

import time
from collections.abc import Callable
from http.client import HTTPException
from typing import TypeVar

import gevent

# Generous, so that only a real failure reaches it, even on an overloaded machine.
DEADLINE_SECONDS = 60.0

_T = TypeVar("_T")


def eventually(
    check: Callable[[], _T],
    what: str = "",
    *,
    timeout: float = DEADLINE_SECONDS,
    interval: float = 0.05,
) -> _T:
    """Call `check` until it returns something true, and return that.

    A network error or a failed assertion counts as "not yet". Greenlets run meanwhile.
    """
    deadline = time.monotonic() + timeout
    while True:
        cause: Exception | None = None
        try:
            if result := check():
                return result
        except (OSError, HTTPException, AssertionError) as error:
            cause = error
        if time.monotonic() > deadline:
            last = repr(cause or result)
            message = f"waited {timeout:g} s for {what or 'a condition'}; last saw {last}"
            raise WaitError(message) from cause
        gevent.sleep(interval)


class WaitError(Exception):
    """What was waited for did not happen."""
