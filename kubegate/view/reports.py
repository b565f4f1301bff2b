"""What a host says of its daemons, and how that is read: bounded, printable, and never trusted.

A report names no node and holds no clock. So it cannot be about another node, it is sent only when
something has changed, and the thousands of nodes that are well all send the same one.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from kubegate.cluster import objects
from kubegate.link.messages import MAX_MEMBERS
from kubegate.view.model import Diagnosis, PartName, State

REPORT_SECONDS = 5.0  # How often an agent looks whether its report has changed.
MAX_REPORT_BYTES = 16 << 10  # A healthy worker's is under 1 KiB.
MAX_PROBLEMS = 6  # For each daemon. Its own page has the rest.
MAX_SETTINGS = 16
MAX_TEXT_LENGTH = 400
MAX_NAME_LENGTH = 64

# Whom a Sighting is of, besides a control plane's address.
BALANCER, API_SERVER = "balancer", "API server"
CONTROL_PLANE_PARTS = (PartName.GATE, PartName.TUNNEL)
RELEASES_WITHOUT_REPORTS = ("0.1.0",)

_STATES = {state.value: state for state in State}


@dataclass(frozen=True, slots=True)
class Sighting:
    """How a daemon finds something that it depends on."""

    peer: str
    state: State
    detail: str = ""
    release: str = ""
    """Of the gate or tunnel there, if it has said hello."""


@dataclass(frozen=True)
class Observations:
    """What a daemon adds to the view, beside its checks and warnings."""

    settings: Mapping[str, str] = field(default_factory=dict)
    """Those that should be the same on every host of its kind, by the name of their flag."""
    sightings: tuple[Sighting, ...] = ()
    proxies: Mapping[str, str] = field(default_factory=dict)
    """A gate's linked proxies: the release of each, by the Node that its certificate names."""


@dataclass(frozen=True, slots=True)
class PartReport:
    """One daemon, as it or a daemon beside it says."""

    state: State
    version: str = ""
    problems: tuple[Diagnosis, ...] = ()
    settings: Mapping[str, str] = field(default_factory=dict)
    sightings: tuple[Sighting, ...] = ()

    def to_json(self) -> dict[str, Any]:
        fields = {
            "state": self.state,
            "version": self.version,
            "problems": [{"text": each.text, "cure": each.cure} for each in self.problems],
            "settings": self.settings,
            "sightings": [
                {"peer": s.peer, "state": s.state, "detail": s.detail, "release": s.release}
                for s in self.sightings
            ],
        }
        return {key: value for key, value in fields.items() if value}

    def sighting_of(self, peer: str) -> Sighting | None:
        return next((each for each in self.sightings if each.peer == peer), None)


HostReport: TypeAlias = Mapping[PartName, PartReport]


def list_setting(values: Iterable[object]) -> str:
    """A setting with several values, whose order does not count."""
    return ", ".join(sorted(map(str, values))) or "none"


def parse_part(fields: object) -> PartReport:
    """Read what `PartReport.to_json` wrote. What is missing, too long or unknown is left out."""
    settings = objects.field(fields, "settings")
    named = list(settings.items())[:MAX_SETTINGS] if isinstance(settings, dict) else []
    return PartReport(
        _state(fields),
        name_in(fields, "version"),
        tuple(
            Diagnosis(text_in(each, "text"), text_in(each, "cure"))
            for each in objects.items(fields, "problems")[:MAX_PROBLEMS]
        ),
        {name_in(key): _setting(value) for key, value in named},
        tuple(
            Sighting(
                text_in(each, "peer"),
                _state(each),
                text_in(each, "detail"),
                name_in(each, "release"),
            )
            for each in objects.items(fields, "sightings")[: MAX_MEMBERS + 1]
        ),
    )


def parse_report(fields: object) -> HostReport:
    """Read a host's report, and cut it down to MAX_REPORT_BYTES."""
    listed = {name: objects.field(fields, name) for name in PartName}
    report = {name: parse_part(part) for name, part in listed.items() if isinstance(part, dict)}
    if len(encode_report(report)) > MAX_REPORT_BYTES:
        report = {name: replace(part, problems=part.problems[:1]) for name, part in report.items()}
    if len(encode_report(report)) > MAX_REPORT_BYTES:
        report = {name: PartReport(part.state, part.version) for name, part in report.items()}
    return report


def report_to_json(report: HostReport) -> dict[str, Any]:
    return {str(name): part.to_json() for name, part in report.items()}


def encode_report(report: HostReport) -> str:
    return json.dumps(report_to_json(report), separators=(",", ":"))


def text_in(fields: object, *path: str, limit: int = MAX_TEXT_LENGTH) -> str:
    """The text at this path as one short line, with nothing in it that a terminal would obey."""
    text = objects.text(fields, *path)
    text = text if len(text) <= limit else f"{text[: limit - 3]}..."
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def name_in(fields: object, *path: str) -> str:
    return text_in(fields, *path, limit=MAX_NAME_LENGTH)


def _setting(value: object) -> str:
    """A value that is too long starts with a digest of all of it, so any difference still shows."""
    text = objects.text(value)
    if len(text) > MAX_TEXT_LENGTH:
        digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()
        text = f"(digest {digest[:8]}) {text}"
    return text_in(text)


def _state(fields: object) -> State:
    return _STATES.get(objects.text(fields, "state"), State.UNKNOWN)
