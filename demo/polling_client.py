"""A client that makes requests in a loop, as a kubelet does, and records each result."""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPException
from itertools import pairwise
from typing import Self

from demo.client import Client
from demo.serving import in_thread

PAUSE_SECONDS = 0.01


def who_answers(client: Client) -> str:
    """Make one request, and return the name of the API server that answered it."""
    reply = client.get("/version")
    if reply.status != HTTPStatus.OK:
        raise HTTPException(f"status {reply.status}")
    return str(reply.json().get("server", "a real API server"))


@dataclass(frozen=True)
class RequestResult:
    """When a request ended, and which API server answered it or what went wrong."""

    at: float
    server: str = ""
    error: Exception | None = None


class PollingClient:
    """Makes one request at a time on one connection, which it replaces only when that fails."""

    def __init__(self, client: Client) -> None:
        self.outcomes: list[RequestResult] = []
        self._client = client
        self._stopped = threading.Event()

    def __enter__(self) -> Self:
        in_thread(self._run)
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopped.set()

    @property
    def server(self) -> str:
        """Who answered the last request; empty if nobody did."""
        return self.outcomes[-1].server if self.outcomes else ""

    def answers(self, since: float) -> list[RequestResult]:
        return [outcome for outcome in self.outcomes if outcome.at > since and outcome.server]

    def errors(self, since: float) -> list[Exception]:
        return [outcome.error for outcome in self.outcomes if outcome.at > since and outcome.error]

    def longest_gap(self, since: float) -> float:
        """The longest time without an answer, up to now."""
        times = [since, *(outcome.at for outcome in self.answers(since)), time.monotonic()]
        return max(later - earlier for earlier, later in pairwise(times))

    def _run(self) -> None:
        with self._client:
            while not self._stopped.wait(PAUSE_SECONDS):
                try:
                    server = who_answers(self._client)
                    self.outcomes.append(RequestResult(time.monotonic(), server))
                except (OSError, HTTPException) as error:
                    self.outcomes.append(RequestResult(time.monotonic(), error=error))
