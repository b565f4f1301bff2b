"""The headline, charts and table notes of each daemon's status page."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from admin import formatting
from admin.history import Chart, Series
from kubegate.runtime.status import Row


@dataclass(frozen=True)
class Count:
    """What the badge beside a table's heading counts. By default, its rows."""

    unit: str = ""
    column: str | None = None
    """Add this column up, where one row stands for many events."""
    figure: str | None = None
    """The figure with the number of all events, where the table keeps only the latest."""
    beside: str | None = None
    """The name of a row that is not one of the things counted."""

    def of(self, rows: Sequence[Row], figures: Row) -> str:
        rows = [row for row in rows if self.beside is None or row.get("name") != self.beside]
        amounts = (row.get(self.column) if self.column else 1 for row in rows)
        listed = sum(amount for amount in amounts if isinstance(amount, int))
        total = figures.get(self.figure or "")
        if isinstance(total, int) and total > listed:
            return f"latest {formatting.number(listed)} of {formatting.number(total)}"
        plural = "s" if self.unit and listed != 1 else ""
        return f"{formatting.number(listed)} {self.unit}{plural}".strip()


@dataclass(frozen=True)
class Layout:
    """What one daemon's page adds to its status."""

    when_ready: str = "Every check passes."
    charts: Sequence[Chart] = ()
    notes: Mapping[str, str] = field(default_factory=dict)
    """A line under a table's heading, by the table's name."""
    narrow: Collection[str] = ()
    """Tables that fit side by side."""
    counts: Mapping[str, Count] = field(default_factory=dict)
    first: Sequence[str] = ()
    """Tables that come before the others."""
    optional: Collection[str] = ()
    """Tables that are left out while they are empty."""

    def in_order(self, tables: Mapping[str, Sequence[Row]]) -> list[str]:
        names = dict.fromkeys((*self.first, *tables))
        return [n for n in names if n in tables and (tables[n] or n not in self.optional)]


def _traffic(metric: str, **directions: str) -> Chart:
    series = [Series(label, metric, {"direction": value}) for label, value in directions.items()]
    return Chart("Traffic", series)


def _outcomes(title: str, metric: str, label: str, good: str) -> Chart:
    failed = Series("failed", metric, lacking={label: good})
    return Chart(title, [Series("succeeded", metric, {label: good}), failed])


_VERDICTS = "kubegate_gate_connections_total"

_GATE = Layout(
    when_ready="The API server is ready, and every check passes.",
    charts=[
        Chart(
            "New connections",
            [
                Series("let in", _VERDICTS, lacking={"verdict": "refused"}),
                Series("refused", _VERDICTS, {"verdict": "refused"}),
            ],
        ),
        Chart(
            "Open connections",
            [
                Series("in all", "kubegate_gate_open_connections"),
                Series("by ticket", "kubegate_gate_open_connections", {"path": "door"}),
            ],
        ),
        _traffic("kubegate_gate_bytes_total", sent="out", received="in"),
    ],
    notes={
        "admissions": "Connections let in since the start, by reason.",
        "refusals": "Connections turned away since the start, by reason.",
        "recent_refusals": "Repeats share a row. Only a validly signed ticket has a subject.",
        "ticket_connections": "The open connections that a ticket let in, newest first.",
        "subjects": "Who holds the open connections.",
        "tickets": "In use now, or within the last day.",
        "audit": "Sources that audit mode let in, and that enforce would refuse.",
        "peers": "Addresses that --load-balancer covers, that probe, or that send a PROXY header.",
    },
    narrow=("admissions", "refusals", "subjects"),
    counts={
        "admissions": Count("connection", "connections"),
        "refusals": Count("connection", "connections"),
        "recent_refusals": Count("connection", "connections", "refused"),
        "ticket_connections": Count("connection", figure="ticket_connections"),
        "subjects": Count("connection", "open_connections"),
        "audit": Count("connection", "connections"),
    },
    first=("recent_refusals", "ticket_connections"),
    optional=("issuers",),
)
_TUNNEL = Layout(
    when_ready="No Node lacks an agent, and no dials keep failing.",
    charts=[
        Chart(
            "Agents",
            [
                Series("linked", "kubegate_tunnel_links"),
                Series("missing", "kubegate_tunnel_nodes_without_agent"),
            ],
        ),
        _outcomes("Dials", "kubegate_tunnel_dials_total", "result", "ok"),
        _traffic("kubegate_tunnel_bytes_total", received="from_target", sent="to_target"),
    ],
    notes={"failed_dials": "The latest, with the words that the API server was given."},
    counts={"failed_dials": Count(figure="failed_dials")},
)
_AGENT = Layout(
    when_ready="It is linked to every control plane, and no dials keep failing.",
    charts=[
        Chart(
            "Tunnels",
            [
                Series("linked", "kubegate_agent_links"),
                Series("missing", "kubegate_agent_tunnels_missing"),
            ],
        ),
        _outcomes("Dials", "kubegate_agent_dials_total", "result", "ok"),
        _traffic("kubegate_agent_bytes_total", sent="from_target", received="to_target"),
    ],
)
_PROXY = Layout(
    when_ready="This node reaches the API server, and does not depend on the balancer.",
    charts=[
        Chart(
            "Control planes",
            [
                Series("serving", "kubegate_proxy_control_planes_serving"),
                Series("known", "kubegate_proxy_control_planes"),
            ],
        ),
        _outcomes("New clients", "kubegate_proxy_clients_total", "outcome", "served"),
        _traffic("kubegate_proxy_relayed_bytes_total", received="down", sent="up"),
    ],
    counts={"control_planes": Count(beside="balancer")},
)

LAYOUTS = {"gate": _GATE, "tunnel": _TUNNEL, "agent": _AGENT, "proxy": _PROXY}
