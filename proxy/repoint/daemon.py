"""The repoint daemon, which checks the kubelet's path at every interval."""

from gevent.lock import Semaphore
from prometheus_client import CollectorRegistry, Counter, Gauge

from kubegate.runtime import log
from kubegate.runtime.errors import SettingError
from kubegate.runtime.problem import Problem
from kubegate.runtime.status import Check, Status, Timeline
from kubegate.runtime.tasks import Tasks
from proxy.repoint.decision import RoundOutcome
from proxy.repoint.repointer import Repointer, RepointError

# A round that is cut short is finished by the next run, so a stop need not wait long for it.
DRAIN_TIMEOUT = 5.0


class RepointDaemon:
    """Runs a round every `--interval`, and reports the last one."""

    name = "repoint"

    def __init__(self, repointer: Repointer) -> None:
        self.registry = CollectorRegistry()
        self._repointer = repointer
        self._in_round = Semaphore()
        self._check = Check("kubelet-path", False, "not checked yet")
        self._timeline = Timeline()
        self._warnings: list[str] = []
        self._on_proxy = Gauge(
            "kubegate_repoint_on_proxy",
            "Whether the kubelet's kubeconfig points at a proxy that works.",
            registry=self.registry,
        )
        self._rounds = Counter(
            "kubegate_repoint_rounds",
            "Checks of the kubelet's path, by outcome.",
            ["outcome"],
            registry=self.registry,
        )

    def start(self, tasks: Tasks) -> None:
        tasks.every("repoint", self._repointer.settings.interval, self._round)

    def drain(self) -> None:
        self._in_round.acquire(timeout=DRAIN_TIMEOUT)

    def checks(self) -> list[Check]:
        return [self._check]

    def status(self) -> Status:
        return Status(
            node=self._repointer.node,
            figures={"kubelet": self._check.detail},
            warnings=self._warnings,
            timeline=list(self._timeline),
        )

    def _round(self) -> None:
        try:
            with self._in_round:
                result = self._repointer.reconcile()
        except (RepointError, SettingError) as error:
            self._rounds.labels("error").inc()
            self._note(False, str(error))
            return
        self._rounds.labels(result.outcome.name.lower()).inc()
        if result.outcome is RoundOutcome.SERVER_BUSY:  # What the last round found still stands.
            text = f"cannot check the kubelet's path: {'; '.join(result.failures)}"
            self._warnings = [Problem(text, "Check the API servers' load. The next round retries.")]
            return
        self._on_proxy.set(result.outcome in (RoundOutcome.ON_PROXY, RoundOutcome.TO_PROXY))
        self._note(result.outcome.ok, result.outcome, "; ".join(result.failures) or None)
        if result.outcome in (RoundOutcome.ON_ORIGINAL, RoundOutcome.TO_ORIGINAL):
            text = f"the kubelet is {RoundOutcome.ON_ORIGINAL}"
            cure = "Run `systemctl status kubegate-proxy`. The kubelet returns to it by itself."
            self._warnings = [Problem(text, cure)]

    def _note(self, ok: bool, detail: str, cause: str | None = None) -> None:
        self._warnings = []
        if detail != self._check.detail:
            self._check = Check(self._check.name, ok, detail)
            self._timeline.add(detail if cause is None else f"{detail} ({cause})")
            (log.info if ok else log.warning)("kubelet's path", state=detail, cause=cause)
