"""The simulated users. All of them only read, so they are safe to aim at a live cluster."""

import itertools
import os
import random
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import Any

import gevent
from locust import User, events, task
from locust.env import Environment

from demo.client import DOOR_NAME, Client, ConnectRefusedError, dial, dial_door, dial_egress
from gateway.gate.limits import WASTED_PER_SECOND
from kubegate.runtime.backoff import TokenBucket
from kubegate.wire.address import HostPort
from loadtest.scenarios.outcome import WATCH_SECONDS, Outcome
from loadtest.scenarios.target import FOLDER_VARIABLE, JOURNAL_FILE, STOP_FILE, Target

REQUEST_SECONDS = 10  # A kubelet gives a heartbeat as long.
MEAN_PAUSE_SECONDS = 0.1
# Any node may read these two, and so may any administrator.
OBJECT = "/api/v1/namespaces/default/endpoints/kubernetes"
WATCH = f"/api/v1/namespaces/default/services?watch=1&timeoutSeconds={WATCH_SECONDS}"

FOLDER = Path(os.environ[FOLDER_VARIABLE])
TARGET = Target.load(FOLDER)
CONTEXT = TARGET.login.context()
# Like kube-apiserver by default: a kubelet's serving certificate is usually self-signed.
KUBELET_CONTEXT = TARGET.login.context(verify=False)
JOURNAL = (FOLDER / JOURNAL_FILE).open("a", buffering=1)

_numbers = itertools.count()


class WrongAnswerError(Exception):
    """An answer came, but not the one that was due."""


class Measured(User):
    """Reports each step to Locust, and to the journal from which the launcher judges the run."""

    abstract = True

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        self.number = next(_numbers)

    def wait_time(self) -> float:
        return random.uniform(0, 2 * MEAN_PAUSE_SECONDS)

    @contextmanager
    def step(self, name: str, *, timed: bool = True) -> Iterator[None]:
        began, failure = time.perf_counter(), None
        try:
            yield
        except (OSError, HTTPException, WrongAnswerError) as error:
            failure = error
        except gevent.GreenletExit:
            # At the end Locust kills a step that outlasts its timeout, but also one just begun.
            if time.perf_counter() - began > REQUEST_SECONDS:
                JOURNAL.write(Outcome(time.monotonic(), self.number, False).line())
            raise
        JOURNAL.write(Outcome(time.monotonic(), self.number, failure is None).line())
        self.environment.events.request.fire(
            request_type=type(self).__name__,
            name=name,
            response_time=1000 * (time.perf_counter() - began) if timed else None,
            response_length=0,
            exception=failure,
        )


class ApiUser(Measured):
    """Keeps one connection to the API server, and opens another when it must."""

    abstract = True
    server_name = "kubernetes"

    def connect(self) -> socket.socket:
        raise NotImplementedError

    def on_start(self) -> None:
        token = TARGET.login.token
        self.api = Client(self.connect, CONTEXT, self.server_name)
        self.api.headers |= {"Authorization": f"Bearer {token}"} if token else {}

    def on_stop(self) -> None:
        self.api.close()

    def get(self, name: str) -> None:
        with self.step(name):
            reply = self.api.get(OBJECT)
            if reply.status != 200 or b'"kubernetes"' not in reply.body:
                raise WrongAnswerError(f"status {reply.status}")

    @task(40)
    def request(self) -> None:
        self.get("request")

    @task(8)
    def reconnect(self) -> None:
        self.api.close()
        self.get("new connection and request")

    @task(1)
    def watch(self) -> None:
        with self.step("watch held to its end", timed=False):
            reply = self.api.get(WATCH)
            if reply.status != 200:
                raise WrongAnswerError(f"status {reply.status}")


# However many users there are, since a gate throttles an address that it refuses too often.
_bad_tickets = TokenBucket(rate=WASTED_PER_SECOND / 2, burst=WASTED_PER_SECOND)


class TicketHolder(ApiUser):
    server_name = DOOR_NAME

    def connect(self) -> socket.socket:
        return self.connect_with(TARGET.ticket)

    def connect_with(self, ticket: str | None) -> socket.socket:
        return dial_door(HostPort.parse(TARGET.gate), CONTEXT, ticket, REQUEST_SECONDS)

    @task(2)
    def bad_ticket(self) -> None:
        if not _bad_tickets.take(time.monotonic()):
            return
        signed, _, signature = str(TARGET.ticket).rpartition(".")
        bad = random.choice([None, "not-a-ticket", f"{signed}.{signature[::-1]}"])
        with self.step("bad ticket refused"):
            expect_refusal(partial(self.connect_with, bad))


class Kubelet(ApiUser):
    def connect(self) -> socket.socket:
        proxy = TARGET.proxies[self.number % len(TARGET.proxies)]
        return dial(HostPort.parse(proxy), REQUEST_SECONDS)


class Heartbeat(Kubelet):
    """A kubelet that only asks and asks again, so that each gap in its answers is an outage."""

    def wait_time(self) -> float:
        return MEAN_PAUSE_SECONDS


Heartbeat.tasks = [ApiUser.request]


class ApiServer(Measured):
    def connect(self, target: str) -> socket.socket:
        return dial_egress(Path(random.choice(TARGET.sockets)), target, REQUEST_SECONDS)

    @task(20)
    def ask_kubelet(self) -> None:
        connect = partial(self.connect, random.choice(TARGET.kubelets))
        with self.step("dial and ask a kubelet"), Client(connect, KUBELET_CONTEXT) as kubelet:
            # Even a 401 is the kubelet's own answer, carried there and back.
            if (status := kubelet.get("/healthz").status) >= 500:
                raise WrongAnswerError(f"status {status}")

    @task(1)
    def unrouted_target(self) -> None:
        with self.step("unrouted target refused"):
            expect_refusal(partial(self.connect, "unrouted.invalid:443"))


def expect_refusal(connect: Callable[[], socket.socket]) -> None:
    try:
        connect().close()
    except ConnectRefusedError:
        return
    raise WrongAnswerError("it was let through")


def quit_when_told(environment: Environment, **_: Any) -> None:
    def wait() -> None:
        while not (FOLDER / STOP_FILE).exists():
            gevent.sleep(0.1)
        assert environment.runner is not None
        environment.runner.quit()
        if environment.web_ui:
            environment.web_ui.stop()  # type: ignore[no-untyped-call]

    gevent.spawn(wait)


def fail_the_run(**_: Any) -> None:
    """A task that crashes makes no request, so no budget would notice it."""
    JOURNAL.write(Outcome(time.monotonic(), -1, False).line())


events.init.add_listener(quit_when_told)  # type: ignore[no-untyped-call]
events.user_error.add_listener(fail_the_run)  # type: ignore[no-untyped-call]
