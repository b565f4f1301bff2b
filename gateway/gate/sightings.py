"""The gate's part in the cluster view: its settings, and how it finds what stands beside it."""

from collections.abc import Mapping

from gateway.gate.balancer import RECENT_SECONDS, PeerStats
from gateway.gate.report import ProcessReport
from gateway.gate.settings import Settings
from gateway.tickets.policy import Policy
from kubegate.link.messages import Readiness
from kubegate.view.model import State
from kubegate.view.reports import API_SERVER, BALANCER, Observations, Sighting, list_setting
from kubegate.wire.address import IPAddress


def observe(
    settings: Settings, policy: Policy, api_server: Readiness, report: ProcessReport, now: float
) -> Observations:
    balancers = settings.balancers
    agreed = {
        "mode": settings.mode,
        "proxy-protocol": balancers.proxy_protocol,
        "load-balancer": list_setting(balancers.networks),
        "inside": list_setting(settings.inside),
        "source-cidr": list_setting(settings.source_cidrs),
        "cluster-name": settings.cluster_name,
        "trusted keys": list_setting(policy.keys),
        "trusted issuers": list_setting(
            f"{k} ({each.digest})" for k, each in policy.issuers.items()
        ),
    }
    state = State.READY if api_server.ready else State.NOT_READY
    sightings = [Sighting(API_SERVER, state, "" if api_server.ready else api_server.detail)]
    if balancers.networks:
        sightings.append(balancer_sighting(report.totals.peers, now))
    return Observations(agreed, tuple(sightings), dict(report.proxies))


def balancer_sighting(peers: Mapping[IPAddress, PeerStats], now: float) -> Sighting:
    """A balancer shows that it lives by its health checks, or failing those by its clients."""
    probed_at = max((stats["last_probe_at"] for stats in peers.values()), default=0)
    used_at = max((s["last_hello_at"] for s in peers.values() if s["balancer"]), default=0)
    if now - max(probed_at, used_at) < RECENT_SECONDS:
        return Sighting(BALANCER, State.READY)
    if probed_at:
        return Sighting(BALANCER, State.DOWN, "its health checks have stopped")
    return Sighting(BALANCER, State.UNKNOWN, "it has sent no health check")
