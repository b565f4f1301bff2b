"""Why a dial failed, in the one sentence that reaches the user.

kubectl shows nothing but this text, so each names the node, the cause and the cure. None may say
"connection refused": kubectl would replace it with a hint about its own server address.
"""

import time
from collections.abc import Set
from enum import StrEnum

from kubegate.link.dials import Denial
from kubegate.runtime.durations import readable_duration
from kubegate.runtime.text import short_list
from kubegate.wire.address import HostPort

_NAMES_SHOWN = 3


class DialFailure(StrEnum):
    """The `result` label of a failed dial."""

    MALFORMED = "malformed"
    NOT_ROUTED = "not_routed"
    DISPUTED = "disputed"
    NO_AGENT = "no_agent"
    FORBIDDEN = "forbidden"
    NOT_LISTENING = "not_listening"
    NO_ROUTE = "no_route"
    TIMED_OUT = "timed_out"
    UNAVAILABLE = "unavailable"


_STATUSES = {
    DialFailure.MALFORMED: 400,
    DialFailure.NOT_ROUTED: 403,
    DialFailure.DISPUTED: 403,
    DialFailure.FORBIDDEN: 403,
    DialFailure.NOT_LISTENING: 502,
    DialFailure.NO_ROUTE: 502,
    DialFailure.NO_AGENT: 503,
    DialFailure.UNAVAILABLE: 503,
    DialFailure.TIMED_OUT: 504,
}
_DENIALS: dict[int, DialFailure] = {denial: DialFailure[denial.name] for denial in Denial}


class DialError(Exception):
    """A failed dial. Its message is what kubectl shows."""

    def __init__(self, cause: DialFailure, sentence: str, node: str | None = None) -> None:
        super().__init__(f"kubegate: {sentence}")
        self.cause, self.node = cause, node

    @property
    def status(self) -> int:
        """The answer to a CONNECT."""
        return _STATUSES[self.cause]


def malformed(problem: str) -> DialError:
    return DialError(DialFailure.MALFORMED, problem)


def unknown_name(target: HostPort) -> DialError:
    return DialError(
        DialFailure.NOT_ROUTED,
        f"{target} is refused: no Node has that name, and the tunnel resolves no other but"
        " SERVICE.NAMESPACE.svc; give a webhook outside the cluster as a url, not as an"
        " ExternalName Service",
    )


def unknown_service(target: HostPort, service: str) -> DialError:
    return DialError(DialFailure.NOT_ROUTED, f"{target} is refused: there is no Service {service}")


def external_name(target: HostPort) -> DialError:
    return DialError(
        DialFailure.NOT_ROUTED,
        f"{target} is refused: it is an ExternalName Service that leads to no other Service",
    )


def not_a_service_port(target: HostPort) -> DialError:
    return DialError(
        DialFailure.NOT_ROUTED, f"{target} is refused: the Service has no TCP port {target.port}"
    )


def no_endpoint(target: HostPort) -> DialError:
    return DialError(DialFailure.NO_ROUTE, f"{target} has no ready endpoint")


def service_unreadable(target: HostPort, cause: str) -> DialError:
    return DialError(
        DialFailure.UNAVAILABLE, f"the tunnel cannot look up the Service of {target}: {cause}"
    )


def outside(target: HostPort) -> DialError:
    return DialError(
        DialFailure.NOT_ROUTED,
        f"{target} is refused: it is no Node's address and in no pod or Service range;"
        " if it should be, see --pod-cidr, --service-cidr and --node-cidr of kubegate tunnel",
    )


def cluster_not_listed(target: HostPort) -> DialError:
    return DialError(
        DialFailure.UNAVAILABLE,
        f"{target} has no route yet: the tunnel has not been able to list the cluster's Nodes"
        " and ranges; see kubegate status on the control plane",
    )


def disputed_name(target: HostPort, claimants: Set[str]) -> DialError:
    return DialError(
        DialFailure.DISPUTED,
        f"{target} is refused: nodes {_some(claimants)} claim the same hostname;"
        " correct or delete the Node that is wrong",
    )


def disputed_address(target: HostPort, claimants: Set[str]) -> DialError:
    return DialError(
        DialFailure.DISPUTED,
        f"{target} is refused: nodes {_some(claimants)} claim the same address, and their links"
        " do not show whose it is; correct or delete the Node that is wrong",
    )


def only_claimants_linked(target: HostPort, claimants: Set[str]) -> DialError:
    return DialError(
        DialFailure.DISPUTED,
        f"{target} is refused: the claims of {_some(claimants)} to it are in conflict, and no"
        " other node has an agent; correct or delete the Node that is wrong",
    )


def no_agent(node: str, since: float, cause: str | None, now: float) -> DialError:
    """Make the error for a node that has no agent.

    `cause` is why its last link ended, or None if this tunnel never had one.
    """
    moment = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(since))
    age = readable_duration(max(1, round(now - since)))
    return DialError(
        DialFailure.NO_AGENT,
        f"node {node} has had no agent since {moment}, {age} ago"
        f" ({cause or 'when this tunnel started'}); check kubegate agent on {node}",
        node,
    )


def no_agent_at_all(target: HostPort) -> DialError:
    return DialError(
        DialFailure.NO_AGENT,
        f"no agent is linked to carry {target}; check kubegate agent on the nodes",
    )


def denied(agent: str, node: str | None, status: int, reason: str) -> DialError:
    """Make the error for a dial that an agent refused. `agent` is "node NAME" or "relay NAME"."""
    behalf = f", dialling for node {node}" if node and agent != f"node {node}" else ""
    return DialError(
        _DENIALS.get(status, DialFailure.UNAVAILABLE), f"{agent}{behalf}: {reason}", node
    )


def link_failed(agent: str, node: str | None, target: HostPort, cause: str) -> DialError:
    return DialError(
        DialFailure.UNAVAILABLE,
        f"the link to {agent} failed while dialling {target}: {cause}",
        node,
    )


def unanswered(agent: str, node: str | None, target: HostPort) -> DialError:
    return DialError(
        DialFailure.TIMED_OUT, f"timed out waiting for the agent of {agent} to dial {target}", node
    )


def overloaded(limit: int) -> DialError:
    return DialError(DialFailure.UNAVAILABLE, f"the tunnel already has {limit} dials under way")


def stopping() -> DialError:
    return DialError(
        DialFailure.UNAVAILABLE, "the tunnel on this control plane is stopping; try again"
    )


def _some(names: Set[str]) -> str:
    return short_list(sorted(names), _NAMES_SHOWN)
