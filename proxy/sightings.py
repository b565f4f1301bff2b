"""How the proxy finds each control plane and the balancer, for the cluster view."""

from collections.abc import Iterable

from kubegate.view.model import State
from kubegate.view.reports import BALANCER, Observations, Sighting
from proxy.backend import Backend
from proxy.balancer_check import BalancerCheck
from proxy.health import ANSWERING, SERVING, UNKNOWN, BackendState


def observe(backends: Iterable[Backend], check: BalancerCheck) -> Observations:
    current = sorted((b for b in backends if not b.retired), key=lambda backend: backend.address)
    return Observations(sightings=tuple(_sighting(backend, check) for backend in current))


def _sighting(backend: Backend, check: BalancerCheck) -> Sighting:
    if check.has_checked(backend):
        failure = check.failure_of(backend)
        return Sighting(BALANCER, State.DOWN if failure else State.READY, failure or "")
    health, state = backend.health, _state(backend.health.state)
    return Sighting(
        BALANCER if backend.is_balancer else str(backend.address),
        state,
        "" if state is State.READY else health.detail or health.state,
        backend.path.release if backend.path else "",
    )


def _state(state: BackendState) -> State:
    """DOWN if the way to the API server is broken, and NOT_READY if only that server is."""
    if state is BackendState.UNVERIFIED:
        return State.ATTENTION
    if state in SERVING:
        return State.READY
    if state in ANSWERING:
        return State.NOT_READY
    return State.UNKNOWN if state in UNKNOWN else State.DOWN
