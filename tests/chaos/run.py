"""One run: a cluster, steady traffic, rounds of faults, and the checks after each and after all."""

import time
from contextlib import ExitStack, contextmanager
from http.client import HTTPException

from tests.chaos import faults, schedule, watchers
from tests.chaos.keyring import Keyring
from tests.chaos.traffic import ECHO_PORT, Traffic
from tests.lab import deploy
from tests.lab.deployment import PARTS, PROXY_URL

RECOVERY_SECONDS = 180
MEMORY_ROWS = 12


class ChaosError(AssertionError):
    """A promise was broken. The message ends with the command that repeats the run."""


def run(seed, seconds, longest, say=print):
    """Strike for about `seconds`, with no fault held for more than `longest`."""
    again = f"make chaos ARGS='--seed {seed} --duration {seconds:g}s --longest {longest:g}s'"
    say(f"seed {seed}")
    try:
        with _cluster() as lab:
            _Run(lab, say).go(seed, seconds, longest)
    except Exception as error:
        raise ChaosError(f"{error}\nfailed with seed {seed}; repeat it with: {again}") from error


@contextmanager
def _cluster():
    with deploy(
        parts=(),
        flags={"agent": [f"--node-port={ECHO_PORT}"]},
        control_planes=len(schedule.CONTROL_PLANES),
        workers=len(schedule.WORKERS),
        bind="loopback",
        lb_send_proxy=True,
        lb_readyz_port=9443,
        egress={"cp1": "HTTPConnect", "cp2": "GRPC", "cp3": "HTTPConnect"},
        isolate_workers=True,
        kubelet_server=PROXY_URL,
        kubelet_config=watchers.KUBELET_SETTINGS,
        autostart_kubelets=False,
    ) as lab:
        for name in (*schedule.CONTROL_PLANES, *schedule.WORKERS):
            faults.mount_state_folder(lab.cluster.host(name))
        lab.cluster.host("cp2").write("/etc/kubegate/config.yaml", "gate: {workers: 2}")
        lab.keyring = Keyring(lab)
        lab.start(*PARTS)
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
        self._witnesses = [d for d in self._daemons if d.host.name in schedule.WITNESSES]
        self._violations = []
        self._memory = []

    def go(self, seed, seconds, longest):
        cluster = self._lab.cluster
        baseline = self._steady_census()
        cluster.start_kubelets()
        for worker in schedule.WORKERS:
            cluster.run_pod(f"web-{worker}", worker)
        self._traffic = Traffic(self._lab, seed, self._violations)
        with watchers.NodeWatcher(cluster) as self._nodes, self._traffic:
            self._recover()
            self._began = time.monotonic()
            try:
                for round_ in schedule.rounds(seed, longest):
                    self._memory.append((self._elapsed(), watchers.memory(self._witnesses)))
                    if self._elapsed() >= seconds:
                        break
                    self._play(round_)
            finally:
                self._report()
        # The baseline was taken without kubelets, whose connections come and go.
        for worker in schedule.WORKERS:
            cluster.host(worker).kill("kubelet")
        watcher = watchers.LeakWatcher(baseline)
        _await_none("a leak", lambda: watcher.leaks(watchers.census(self._daemons)))
        self._judge()
        self._say(f"passed: all {len(baseline)} counts are back at their baseline")

    def _elapsed(self):
        return time.monotonic() - self._began

    def _steady_census(self):
        """The daemons at rest: the same counts twice, a second apart, with every link up."""
        seen = [{}]

        def changes():
            time.sleep(1)
            seen.append(watchers.census(self._daemons))
            return [name for name, count in seen[-1].items() if seen[-2].get(name) != count]

        _await_none("no rest", lambda: self._unwell() or changes())
        return seen[-1]

    def _play(self, round_):
        self._say(f"{self._elapsed():5.0f} s  {round_}")
        self._nodes.source = round_.spared
        failed_before = self._traffic.failures()
        with ExitStack() as struck:
            for fault in round_.faults:
                struck.enter_context(getattr(faults, fault.action)(self._lab, fault))
            time.sleep(round_.seconds)
        lifted = time.monotonic()
        self._recover()
        self._lab.keyring.settle()
        gap, wrong = self._nodes.take_findings({fault.strands for fault in round_.faults})
        self._violations += wrong
        failed = {name: n - failed_before[name] for name, n in self._traffic.failures().items()}
        errors = ", ".join(f"{name} {count}" for name, count in failed.items() if count)
        self._say(
            f"         all well after {time.monotonic() - lifted:.1f} s; "
            f"longest lease gap {gap:.1f} s; errors: {errors or 'none'}"
        )
        self._judge()

    def _recover(self):
        """Wait, doing nothing, until every path has carried something new."""
        since, wall = time.monotonic(), time.time()
        _await_none(
            "no recovery",
            lambda: self._traffic.lagging(since) or self._nodes.lagging(wall) or self._unwell(),
        )

    def _unwell(self):
        wrong = []
        for daemon in self._daemons:
            if (code := daemon.process.poll()) is not None:
                raise AssertionError(f"{daemon} exited by itself with {code}")
            status = daemon.status()
            wrong += [f"{daemon}: {c['detail']}" for c in status["checks"] if not c["ok"]]
            wrong += [f"{daemon}: {warning}" for warning in status["warnings"]]
        return wrong

    def _judge(self):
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
        self._say("\nResident MB of the daemons that are never killed")
        self._say(f"{'seconds':>8}" + "".join(f"{name:>12}" for name in self._memory[0][1]))
        *earlier, last = self._memory
        for at, sizes in [*earlier[:: len(earlier) // MEMORY_ROWS + 1], last]:
            self._say(f"{at:8.0f}" + "".join(f"{size:12.1f}" for size in sizes.values()))
