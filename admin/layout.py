"""What each daemon's page says and charts beyond its status."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from admin.history import Chart, Series


@dataclass(frozen=True)
class Layout:
    when_ready: str = "Every check passes."
    charts: Sequence[Chart] = ()
    notes: Mapping[str, str] = field(default_factory=dict)
    """A line under a table's heading, by the table's name."""


LAYOUTS = {
    "gate": Layout(
        charts=[
            Chart(
                "New connections",
                [
                    Series("admitted", "kubegate_gate_connections_total", {"verdict": "admitted"}),
                    Series("refused", "kubegate_gate_connections_total", {"verdict": "refused"}),
                ],
            ),
        ],
    ),
}
