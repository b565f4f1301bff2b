"""The steps of `kubegate demo`. Each checks what it claims, and measures what it quotes."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from statistics import median
from typing import TypeVar

from demo.client import Client, ConnectRefusedError, dial
from demo.hosts import ControlPlane, Host
from demo.polling_client import PollingClient, RequestResult
from demo.serving import Server, echo
from demo.stack import OUTSIDER, Stack
from demo.waiting import eventually
from kubegate.wire.address import HostPort

Step = Callable[[], Iterator[str]]
_T = TypeVar("_T")

# Answers that each kubelet must get before a fault counts as survived.
ANSWERS = 100
# No daemon asks for this, so a request that reaches an API server is the outsider's.
PODS = "/api/v1/namespaces/default/pods"


class DemoError(Exception):
    """A step did not go as the demo says."""


class Walkthrough:
    """The demo's steps. They run in order, and each yields the lines that tell what it saw."""

    def __init__(self, stack: Stack, cleanup: ExitStack) -> None:
        self._stack = stack
        self._cleanup = cleanup
        self._kubelets: list[PollingClient] = []
        self._frozen: ControlPlane | None = None

    @property
    def steps(self) -> dict[str, Step]:
        return {
            "Start 3 control planes and 2 workers": self._start,
            "An outsider comes without a ticket": self._without_ticket,
            "The same outsider comes with a ticket": self._with_ticket,
            "The API servers read pod logs through the tunnel": self._logs,
            "An API server is tricked into dialling a forbidden target": self._forbidden_target,
            "The load balancer dies": self._balancer_dies,
            "A control plane freezes as well": self._control_plane_freezes,
            "Both come back": self._recovery,
        }

    def _start(self) -> Iterator[str]:
        stack, began = self._stack, time.monotonic()
        self._cleanup.enter_context(stack)
        stack.wait_linked()
        yield f"{len(stack.daemons)} real daemons are ready after {time.monotonic() - began:.1f} s."
        yield "The API servers, kubelets and load balancer around them are small stand-ins."

    def _without_ticket(self) -> Iterator[str]:
        stack = self._stack
        connect = partial(dial, stack.balancer.address_for(OUTSIDER))
        with Client(connect, stack.authority.client_context(stack.operator)) as kubectl:
            reply = kubectl.get(PODS)
        _require(reply.status == 403, f"the gate answered {reply.status}")
        arrived = sum(host.api.requests[PODS] for host in stack.control_planes)
        _require(not arrived, "the request reached an API server")
        yield f"Refused with {reply.status}: {reply.json()['message']}"
        yield "It held an administrator's certificate, yet no API server saw the request."

    def _with_ticket(self) -> Iterator[str]:
        ticket = self._stack.ticket("operator", "--ttl", "1h")
        with self._stack.ticket_client(ticket) as kubectl:
            first, reply = _timed(partial(kubectl.get, PODS))
            _require(reply.status == 200, f"the answer was {reply.status}")
            later = median(_timed(partial(kubectl.get, PODS))[0] for _ in range(20))
        yield (
            f"Admitted: it lists {len(reply.json()['items'])} pods in {_ms(first)} with both"
            f" handshakes, and in {_ms(later)} after that."
        )

    def _logs(self) -> Iterator[str]:
        stack = self._stack
        times = [self._read_logs(via, of) for via in stack.control_planes for of in stack.hosts]
        yield (
            f"Each of {len(stack.control_planes)} control planes read from each of"
            f" {len(stack.hosts)} nodes, typically in {_ms(median(times))}."
        )
        yield "Every read went over a link that the node's agent had dialled out."

    def _forbidden_target(self) -> Iterator[str]:
        with Server(HostPort(self._stack.workers[0].spare_ip, 0), echo) as secret:
            try:
                self._stack.control_planes[0].dial(secret.address).close()
            except ConnectRefusedError as refusal:
                _require(not secret.accepted, "the target was dialled before the refusal")
                yield f"Refused with {refusal.status}: {refusal.reason}"
                yield f"The server that listens there saw {secret.accepted} connections."
            else:
                raise DemoError(f"the tunnel connected to {secret.address}")

    def _balancer_dies(self) -> Iterator[str]:
        stack = self._stack
        for worker in stack.workers:
            client = stack.client(worker.proxy_address, worker.identity)
            self._kubelets.append(self._cleanup.enter_context(PollingClient(client)))
        self._await(lambda: all(each.server for each in self._kubelets), "the kubelets' requests")
        stack.balancer.stop()
        since = time.monotonic()
        answers, errors = self._await_answers(since)
        _require(not errors, f"{len(errors)} requests failed: {errors[:1]}")
        gap = max(kubelet.longest_gap(since) for kubelet in self._kubelets)
        yield f"The workers' kubelets, on their proxies, made {answers} requests; none failed."
        yield f"The longest gap between two answers was {_ms(gap)}."

    def _control_plane_freezes(self) -> Iterator[str]:
        stack, kubelet = self._stack, self._kubelets[0]
        worker, name = stack.workers[0], self._await(lambda: kubelet.server, "an answer")
        self._frozen = next(host for host in stack.control_planes if host.name == name)
        since = time.monotonic()
        self._frozen.freeze()
        yield f"{name}, which {worker.name} was using, now answers nothing and closes nothing."

        def moved() -> RequestResult | None:
            return next((each for each in kubelet.answers(since) if each.server != name), None)

        answer = self._await(moved, "another control plane to answer")
        assert answer
        waited = any(isinstance(error, TimeoutError) for error in kubelet.errors(since))
        _require(not waited, "the proxy left the kubelet to time out")
        yield (
            f"The proxy closed the hung connection, and {answer.server} answered"
            f" {answer.at - since:.1f} s after the freeze."
        )
        answers, errors = self._await_answers(since)
        other = next(host for host in stack.control_planes if host is not self._frozen)
        yield f"Requests carry on: {answers} answered, {len(errors)} cut short and sent again."
        yield f"{other.name} still reads logs, in {_ms(self._read_logs(other, worker))}."

    def _recovery(self) -> Iterator[str]:
        stack, since = self._stack, time.monotonic()
        assert self._frozen
        self._frozen.thaw()
        stack.balancer.start()
        stack.wait_linked()
        seconds = time.monotonic() - since
        yield f"Every node is linked to every control plane again after {seconds:.1f} s, unaided."

    def _read_logs(self, via: ControlPlane, of: Host) -> float:
        with self._stack.client(via.address) as kubectl:
            seconds, reply = _timed(partial(kubectl.get, f"{PODS}/{of.pod}/log"))
        _require(reply.body == of.kubelet.logs(of.pod), f"{via.name} read {reply.body!r}")
        return seconds

    def _await_answers(self, since: float) -> tuple[int, list[Exception]]:
        kubelets = self._kubelets
        self._await(
            lambda: all(len(each.answers(since)) >= ANSWERS for each in kubelets), "answers"
        )
        errors = [error for kubelet in kubelets for error in kubelet.errors(since)]
        return sum(len(kubelet.answers(since)) for kubelet in kubelets), errors

    def _await(self, check: Callable[[], _T], what: str) -> _T:
        def checked() -> _T:
            for daemon in self._stack.daemons:
                daemon.require_running()
            return check()

        return eventually(checked, what)


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise DemoError(otherwise)


def _timed(action: Callable[[], _T]) -> tuple[float, _T]:
    began = time.monotonic()
    result = action()
    return time.monotonic() - began, result


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms"
