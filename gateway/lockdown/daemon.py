"""The daemon behind `kubegate lockdown watch`: it keeps the table in step with the cluster."""

import time
from collections.abc import Callable
from pathlib import Path

from prometheus_client import CollectorRegistry

from gateway.lockdown import nft, peers, ruleset
from gateway.lockdown.nft import FirewallError
from gateway.lockdown.peers import ClusterView, NodeView
from gateway.lockdown.plan import LockdownSettings, Peers
from kubegate.runtime import log
from kubegate.runtime.state import StateFile
from kubegate.runtime.status import Check, Status
from kubegate.runtime.tasks import Tasks
from kubegate.view.host import HostDaemons
from kubegate.view.model import PartName
from kubegate.view.reports import Observations

# How often the cluster is compared with the table. Nodes that join together then cost one load.
STEP_SECONDS = 0.5

# How soon a table that another program flushed is put back, and a failed load is tried again.
INSPECT_SECONDS = 5.0


class LockdownDaemon:
    """Reloads the table when the cluster changes, or when another program has changed the table.

    It loads nothing until it knows the cluster, from the API server or from its last run.
    """

    name = "lockdown"

    def __init__(
        self,
        settings: LockdownSettings,
        state_dir: Path,
        make_view: Callable[[Peers | None], ClusterView | NodeView],
    ) -> None:
        self.registry = CollectorRegistry()
        self.host = HostDaemons(state_dir, PartName.LOCKDOWN, self._observe)
        self._settings = settings
        self._saved = StateFile(state_dir / "lockdown.json", peers.STATE_VERSION)
        self._view = make_view(self._saved.load(peers.from_state))
        self._attempted: Peers | None = None
        self._loaded_rules: str | None = None
        self._inspect_at = 0.0
        self._problem: str | None = "the cluster's members are not known yet"

    def start(self, tasks: Tasks) -> None:
        self._view.start(tasks)
        tasks.every("keep the table", STEP_SECONDS, self._step)

    def drain(self) -> None:
        """Do nothing: the table stays, so that a restart opens nothing."""

    def checks(self) -> list[Check]:
        return [Check("table", self._problem is None, self._problem or "")]

    def status(self) -> Status:
        return Status(warnings=[text for text in (self._problem, self._saved.problem) if text])

    def _observe(self) -> Observations:
        return Observations({"default-deny": "yes" if self._settings.default_deny else "no"})

    def _step(self) -> None:
        current, now = self._view.peers(), time.monotonic()
        if current is None or (current == self._attempted and now < self._inspect_at):
            return
        self._inspect_at = now + INSPECT_SECONDS
        if current != self._attempted:
            self._attempted, self._loaded_rules = current, None
        try:
            self._ensure(current)
        except FirewallError as error:
            if str(error) != self._problem:
                log.error("cannot apply the table", cause=error)
            self._problem = str(error)
        else:
            self._problem = None
        self._saved.save_soon(peers.to_state(current))

    def _ensure(self, current: Peers) -> None:
        if self._loaded_rules is not None:
            if nft.rules() == self._loaded_rules:
                return
            log.warning("another program changed the table")
        nft.load(ruleset.render(self._settings, current, time.time()))
        self._loaded_rules = nft.rules() or None  # If it was flushed at once, load it again.
        log.info(
            "table applied",
            role=self._settings.role,
            control_planes=len(current.control_planes),
            node_addresses=len(current.nodes),
            admitted=len(current.admitted),
        )
