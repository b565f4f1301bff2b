"""What a daemon answers on its status socket, for the cluster view. It needs no web server."""

import json
import platform
import re
import time
from collections.abc import Mapping
from typing import Any

from prometheus_client import generate_latest

from admin.metrics import with_common_metrics
from admin.report import DaemonView, report
from kubegate.runtime.problem import Severity
from kubegate.runtime.tasks import Tasks
from kubegate.view.host import HostDaemons, Question
from kubegate.view.model import Diagnosis, State
from kubegate.view.reports import API_SERVER, BALANCER, Observations, PartReport


def serve_on_host(daemon: DaemonView, host: HostDaemons, tasks: Tasks) -> None:
    """Answer the questions of the host's other daemons from now on."""
    registry, observe = with_common_metrics(daemon), host.observe

    def answer(question: Question) -> bytes:
        if question is Question.METRICS:
            return generate_latest(registry)
        if question is Question.PROXIES:
            return json.dumps(observe().proxies).encode()
        document = report(daemon, platform.node(), time.time())
        if question is Question.SUMMARY:
            document = summarize(document, observe()).to_json()
        return json.dumps(document, default=dict).encode()

    host.serve(answer, tasks)


def summarize(document: Mapping[str, Any], observed: Observations) -> PartReport:
    """A /status document as a report.

    A warning about a control plane or the balancer is left out, since a sighting says the same. The
    view can then tell a node's own trouble from that of something which every node misses.
    """
    failing = (each.peer for each in observed.sightings if each.state.is_wrong)
    sighted = [peer for peer in failing if peer != API_SERVER]
    problems = [
        each
        for each in document["problems"]
        if each["severity"] == Severity.CRITICAL
        or not any(_names(each["text"], p) for p in sighted)
    ]
    is_critical = any(each["severity"] == Severity.CRITICAL for each in problems)
    return PartReport(
        State.NOT_READY if is_critical else State.ATTENTION if problems else State.READY,
        document["version"],
        tuple(Diagnosis(each["text"], each["cure"]) for each in problems),
        observed.settings,
        observed.sightings,
    )


def _names(text: str, peer: str) -> bool:
    """Whether the text has this peer, and not merely a longer address that contains it."""
    if peer == BALANCER:
        return f"the {peer} (" in text
    return re.search(rf"(?<![\w.-]){re.escape(peer)}(?!\d)", text) is not None
