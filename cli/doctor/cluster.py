"""What differs between the cluster's hosts, which no look at one host can show."""

from collections.abc import Iterator
from time import monotonic

import gevent

from cli.doctor.host import LocalHost
from cli.doctor.results import Result, note, ok, problem, skipped
from kubegate.cluster.identity import node_name
from kubegate.view.client import ClusterReader
from kubegate.view.drift import VERSION
from kubegate.view.reports import REPORT_SECONDS

# The report of a host that has just been put right may still be on its way.
SETTLE_SECONDS = 2 * REPORT_SECONDS


def drift(host: LocalHost) -> Iterator[Result]:
    if node_name(host.credentials.certificate()):
        yield skipped(
            "a kubelet's credential may not read the cluster view; run this on a control plane,"
            " or give --kubeconfig"
        )
        return
    own = [host.api_address] if host.api_address else []
    reader = ClusterReader(host.credentials, own, host.timeout)
    view, give_up_at = reader.view(), monotonic() + SETTLE_SECONDS
    while view.drift and monotonic() < give_up_at:
        gevent.sleep(SETTLE_SECONDS / 4)
        view = reader.view()
    if not view.nodes:
        yield skipped(view.unseen[0].text)
        return
    for found in view.drift:
        # Releases work together, and every rolling upgrade mixes them.
        yield (note if found.setting == VERSION else problem)(found.text, found.cure)
    for gap in view.unseen:
        yield note(gap.text, gap.cure)
    if not view.drift:
        yield ok("the hosts that report agree in their settings, versions and parts")
