"""One run: a cluster, steady traffic, rounds of faults, and the checks after each and after all."""

import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from http.client import HTTPException

from proxy.repoint.decision import RoundOutcome
from tests.chaos import faults, memory, schedule, watchers
from tests.chaos.held import HeldConnections
from tests.chaos.keyring import Keyring
from tests.chaos.kubelets import RESTART_COMMAND, Kubelets
from tests.chaos.traffic import ECHO_PORT, PortScan, SteadyTraffic
from tests.chaos.verdict import Judge, Observations
from tests.lab import deploy
from tests.lab.deployment import PARTS

RECOVERY_SECONDS = 180


class ChaosError(AssertionError):
    """A promise was broken. The message ends with the command that repeats the run."""


def run(seed, seconds, longest, say=print, only=()):
    """Strike for about `seconds`, with faults held for up to `longest`.

    With `only`, skip the rounds that have none of those actions.
    """
    flags = [f"--seed {seed} --duration {seconds:g}s --longest {longest:g}s"]
    again = f"make chaos ARGS='{' --only '.join([*flags, *only])}'"
    say(f"seed {seed}")
    rounds = (
        round_
        for round_ in schedule.rounds(seed, longest)
        if not only or any(fault.action in only for fault in round_.faults)
    )
    try:
        with _cluster() as lab:
            _Run(lab, say).go(seed, rounds, seconds)
    except Exception as error:
        raise ChaosError(f"{error}\nfailed with seed {seed}; repeat it with: {again}") from error


@contextmanager
def _cluster():
    with deploy(
        parts=(),
        flags={
            "agent": [f"--node-port={ECHO_PORT}"],
            "repoint": ["--interval=5s", f"--restart-command={RESTART_COMMAND}"],
            # The gate's port stays open, so that it is the gate that turns the outsider away.
            "lockdown": ["--default-deny", "--allow=6443"],
        },
        control_planes=len(schedule.CONTROL_PLANES),
        workers=len(schedule.WORKERS),
        bind="loopback",
        lb_send_proxy=True,
        lb_readyz_port=9443,
        egress={"cp1": "HTTPConnect", "cp2": "GRPC", "cp3": "HTTPConnect"},
        isolate_workers=True,
        spare_ca_count=2,
        kubelet_config=watchers.KUBELET_SETTINGS,
        autostart_kubelets=False,
    ) as lab:
        for name in (*schedule.CONTROL_PLANES, *schedule.WORKERS):
            faults.mount_state_folder(lab.cluster.host(name))
        for name in ("cp2", "cp3"):
            lab.cluster.host(name).write("/etc/kubegate/config.yaml", "gate: {workers: 2}")
        lab.keyring = Keyring(lab)
        lab.port_scan = PortScan(lab.cluster)
        lab.cluster.add_host("joiner")
        with Kubelets(lab.cluster) as lab.kubelets:
            lab.start(*PARTS, pipe_logs=True)
            lab.start("repoint", pipe_logs=True)
            for cp in schedule.CONTROL_PLANES:
                lockdown = lab.add("lockdown", cp)
                lockdown.pipe_log()
                lockdown.start(wait=False)
            for cp in schedule.CONTROL_PLANES:
                faults.await_tunnel_port(lab, "client", cp, is_open=False)
            yield lab


def _await_none(what, find_wrong):
    deadline = time.monotonic() + RECOVERY_SECONDS
    while True:
        try:
            wrong = find_wrong()
        except (OSError, HTTPException) as error:
            wrong = [repr(error)]
        if not wrong:
            return
        if time.monotonic() > deadline:
            raise AssertionError(f"{what} after {RECOVERY_SECONDS} s: {'; '.join(wrong)}")
        time.sleep(0.25)


class _Run:
    def __init__(self, lab, say):
        self._lab, self._say = lab, say
        self._daemons = list(lab.daemons.values())
        self._with_admin_port = [d for d in self._daemons if d.part != "lockdown"]
        self._never_killed = [d for d in self._daemons if d.host.name in schedule.NEVER_KILLED]
        self._violations = []
        self._memory = []
        self._judge = Judge()

    def go(self, seed, rounds, seconds):
        cluster = self._lab.cluster
        baseline = self._baseline()
        self._lab.kubelets.start()
        for worker in schedule.WORKERS:
            cluster.run_pod(f"web-{worker}", worker)
        self._traffic = SteadyTraffic(self._lab, seed, self._violations)
        with (
            watchers.NodeWatcher(cluster) as self._nodes,
            watchers.StarvationMeter() as self._starvation,
            self._traffic,
        ):
            self._recover()
            self._began = time.monotonic()
            try:
                for round_ in rounds:
                    sizes = memory.resident_megabytes(self._never_killed)
                    self._memory.append((self._elapsed(), sizes))
                    if self._elapsed() >= seconds:
                        break
                    self._play(round_)
            finally:
                self._report()
        # The baseline was taken without kubelets, whose connections come and go.
        self._lab.kubelets.stop()
        watcher = watchers.LeakWatcher(baseline)
        try:
            _await_none(
                "a leak", lambda: watcher.leaks(watchers.resource_counts(self._with_admin_port))
            )
        except Exception:
            for daemon in self._with_admin_port:
                self._say(f"{daemon} holds {' '.join(watchers.descriptors(daemon.process.pid))}")
            raise
        self._fail_on_violations()
        self._say(f"passed: all {len(baseline)} counts are back at their baseline")

    def _elapsed(self):
        return time.monotonic() - self._began

    def _baseline(self):
        """The daemons at rest: the same counts twice, a second apart, with every link up."""
        seen = [{}]

        def changes():
            time.sleep(1)
            seen.append(watchers.resource_counts(self._with_admin_port))
            return [name for name, count in seen[-1].items() if seen[-2].get(name) != count]

        _await_none("no rest", lambda: self._unhealthy_daemons() or changes())
        return seen[-1]

    def _play(self, round_):
        self._say(f"{self._elapsed():5.0f} s  {round_}")
        self._nodes.source = round_.healthy_control_plane
        self._starvation.take_longest_delay()
        seen, failed_before = Observations(), Counter(self._traffic.failures())
        if round_.consists_of(schedule.HARMLESS + schedule.DEGRADING):
            with HeldConnections(self._lab) as held:
                lifted = self._strike(round_, paths_must_work=True)
                seen.cut_connections.update(held.cut())
        else:
            lifted = self._strike(round_, paths_must_work=False)
        self._recover()
        self._lab.keyring.expect_withdrawal()
        gap, seen.node_findings = self._nodes.take_findings(
            {f.isolated_worker for f in round_.faults}
        )
        seen.failed_exchanges = Counter(self._traffic.failures()) - failed_before
        seen.kubelet_restarts = self._lab.kubelets.take_restarts()
        seen.starved_seconds = self._starvation.take_longest_delay()
        for worker in seen.kubelet_restarts:
            self._lab.kubelets.forget_restarts(worker)
        errors = ", ".join(f"{name} {count}" for name, count in seen.failed_exchanges.items())
        self._say(
            f"         all well after {time.monotonic() - lifted:.1f} s; "
            f"longest lease gap {gap:.1f} s; kubelet restarts {seen.kubelet_restarts.total()}; "
            f"starved {seen.starved_seconds:.1f} s; errors: {errors or 'none'}"
        )
        violations, excused = self._judge.judge(round_, seen)
        for finding in excused:
            self._say(f"         put down to starvation: {finding}")
        self._violations += violations
        self._fail_on_violations()

    def _strike(self, round_, *, paths_must_work):
        """Hold the round's faults and lift them. Returns when that was."""
        with ExitStack() as background:
            with ExitStack() as foreground:
                for fault in round_.faults:
                    stack = background if fault.action in schedule.BACKGROUND else foreground
                    stack.enter_context(getattr(faults, fault.action)(self._lab, fault))
                time.sleep(round_.seconds)
                if paths_must_work:
                    self._await_paths("no traffic under the fault")
            lifted = time.monotonic()
            if any(fault.action in schedule.BACKGROUND for fault in round_.faults):
                self._await_paths("no recovery under the stall")
                for daemon in self._with_admin_port:
                    _await_none(f"no health from {daemon}", lambda d=daemon: _unhealthy(d))
        return lifted

    def _await_paths(self, failure):
        """Wait, doing nothing, until every path has carried something new."""
        since, wall = time.monotonic(), time.time()
        _await_none(failure, lambda: self._traffic.lagging(since) or self._nodes.lagging(wall))

    def _recover(self):
        _await_none("no recovery", self._unhealthy_daemons)
        self._await_paths("no recovery")
        _await_none("no recovery", self._unhealthy_daemons)

    def _unhealthy_daemons(self):
        self._lab.kubelets.check()
        for daemon in self._daemons:
            if (code := daemon.process.poll()) is not None:
                raise AssertionError(f"{daemon} exited by itself with {code}")
        wrong = []
        for daemon in self._with_admin_port:
            status = daemon.status()
            wrong += [f"{daemon}: {c['detail']}" for c in status["checks"] if not c["ok"]]
            wrong += [f"{daemon}: {warning}" for warning in status["warnings"]]
            if daemon.part == "repoint" and status["figures"]["kubelet"] != RoundOutcome.ON_PROXY:
                wrong.append(f"{daemon}: the kubelet is {status['figures']['kubelet']}")
        return wrong

    def _fail_on_violations(self):
        self._violations += [
            f"{daemon} logged {line}"
            for daemon in self._daemons
            for line in daemon.log().splitlines()
            if "unexpected error" in line or line.startswith("Traceback")
        ]
        if self._violations:
            raise AssertionError("\n".join(self._violations[:20]))

    def _report(self):
        self._say(f"\n{'flow':16}{'passed':>8}{'failed':>8}")
        for flow in self._traffic.flows:
            self._say(f"{flow.name:16}{flow.passed:8}{flow.failed:8}")
        self._say(f"\n{self._judge.rounds} rounds, {self._judge.excused} excused by starvation\n")
        for line in memory.report(self._memory):
            self._say(line)


def _unhealthy(daemon):
    status, body = daemon.get("/healthz")
    return [] if status == 200 else [body]
