import math
import os
import subprocess
import sys
import threading
import time

import pytest

from demo.stack import Stack
from kubegate.cluster.kubeconfig import Kubeconfig
from loadtest.scenarios.drill import lost_etcd
from loadtest.scenarios.outcome import Outcome, Phase, judge
from loadtest.scenarios.runner import Runner
from loadtest.scenarios.target import STOP_FILE, Login, Target
from tests.support import REPOSITORY, eventually


def loadtest(*arguments, **options):
    # Under nohup the child would inherit an ignored SIGHUP, and rightly keep ignoring it.
    python = ["env", "--default-signal=HUP", sys.executable]
    command = [*python, "-m", "loadtest.scenarios", "--users=3", *map(str, arguments)]
    return subprocess.run(
        command, cwd=REPOSITORY, capture_output=True, text=True, timeout=280, **options
    )


def rows(result):
    """The closing table, by phase: requests, failures and the verdict."""
    table = result.stdout.rpartition("longest gap\n")[2].partition("\n\n")[0]
    cells = [[cell.strip() for cell in line.split("  ") if cell] for line in table.splitlines()]
    return {row[0]: (int(row[1]), int(row[2]), row[-1]) for row in cells}


def test_every_scenario_runs_against_the_demo_stack(tmp_path):
    result = loadtest("--duration=1s", "--hold=500ms", "--gap=1m", f"--reports={tmp_path}")
    table = rows(result)
    assert len(table) == 9, result.stdout + result.stderr
    for steady in ("gate", "proxy", "tunnel"):
        assert table.pop(steady)[2] == "ok", result.stderr
    # Whether the drill keeps its budget depends on the machine's speed, so only that it tells.
    assert sum(requests - failed for requests, failed, _ in table.values()) > 0
    assert result.returncode == any(verdict != "ok" for _, _, verdict in table.values())
    assert "TicketHolder" in (tmp_path / "gate.html").read_text()
    assert len(list(tmp_path.glob("*.html"))) == 4


def test_a_deployment_that_fails_its_requests_is_over_budget(tmp_path):
    with Stack(1, 1, parts=["proxy"]) as stack:
        proxy = stack.workers[0].proxy_address
        flags = ["--kubeconfig", stack.kubeconfig, "--proxy", proxy, f"--reports={tmp_path}"]
        stack.store.delete("endpoints", "kubernetes", "default")
        traces = [tmp_path / "broken", tmp_path / "mended"]
        fault = ["--fault", *(f"touch {trace}" for trace in traces)]
        web = f"--web={stack.workspace.free_port()}"
        result = loadtest("failover", *flags, *fault, "--hold=200ms", web)
        assert result.returncode == 1
        assert "status 404" in result.stderr
        assert rows(result)["before any fault"][2] == "no request succeeded"
        assert all(trace.exists() for trace in traces)

        result = loadtest("tunnel", *flags)
        assert result.returncode == 2
        assert "needs --socket and --kubelet" in result.stderr


@pytest.mark.parametrize(
    ("cause", "mend"),
    [
        ("kill -TERM $PPID", "kill -TERM $PPID; sleep 0.5"),
        ("true", "if mkdir $TRACES/once; then kill -HUP $PPID; exec sleep 60; fi"),
    ],
    ids=["SIGTERM twice", "SIGHUP while mending"],
)
def test_a_signal_mends_the_fault_and_leaves_nothing_behind(tmp_path, cause, mend):
    (private := tmp_path / "private").mkdir()
    with Stack(1, 0, parts=[]) as stack:
        result = loadtest(
            *("failover", "--hold=200ms", f"--reports={tmp_path}"),
            *("--kubeconfig", stack.kubeconfig, "--proxy", stack.control_planes[0].address),
            *("--fault", cause, f"{mend}; touch $TRACES/mended"),
            env={**os.environ, "TMPDIR": str(private), "TRACES": str(tmp_path)},
        )
    assert (result.returncode, result.stderr.split()[-1]) == (1, "Aborted!")
    assert (tmp_path / "mended").exists()
    assert (tmp_path / "failover.html").exists()  # Locust writes it as it ends.
    assert not list(private.iterdir())


def test_a_client_that_stays_with_the_unready_server_gets_no_answer():
    with Stack(1, 0, parts=[]) as stack:
        api = stack.control_planes[0].api
        fault = lost_etcd(api)
        with stack.client(api.address) as patient, stack.client(api.address, timeout=0.3) as hasty:
            fault.cause()
            assert patient.get("/readyz").status == 500
            with pytest.raises(TimeoutError):
                hasty.get("/api/v1/nodes")
            fault.mend()
            assert patient.get("/readyz").status == patient.get("/api/v1/nodes").status == 200


def test_a_request_in_flight_at_the_end_counts(tmp_path):
    with Stack(1, 0, parts=[]) as stack:
        stack.balancer.stop()  # Or its probe could be what hangs, while the user is at rest.
        api, hanging = stack.control_planes[0].api, threading.Event()
        login = Login.of(Kubeconfig.load(stack.kubeconfig), tmp_path)
        Target(login, "", None, [str(api.address)], [], []).save(tmp_path)

        def hang_past_the_end():
            hanging.set()
            eventually((tmp_path / STOP_FILE).exists)
            time.sleep(0.5)
            api.cut_connections()

        def script():
            api.wait_awake = hang_past_the_end
            eventually(hanging.is_set)
            yield Phase("steady", -math.inf, math.inf)

        [result] = Runner(tmp_path, tmp_path, 1, None).run("proxy", "Heartbeat", script)
    assert result.breach == "a user lost more than 0"


@pytest.mark.parametrize(("last", "breach"), [(4, None), (11, "a gap of more than 5 s")])
def test_a_whole_run_is_judged_by_the_gaps_between_its_answers(last, breach):
    journal = [Outcome(at, 0, True) for at in (1, 2, last)]
    assert judge(journal, Phase("steady", -math.inf, math.inf, gap_allowed=5)).breach == breach


@pytest.mark.parametrize(
    ("second_user", "gap", "breach"),
    [
        ([(11, True), (12, False), (13, True)], 2, None),
        ([(11, False), (12, False), (12.5, True)], 2.5, "a user lost more than 1"),
        ([(9, True), (20, True)], 4, "a gap of more than 3 s"),
    ],
)
def test_a_phase_is_judged_by_its_worst_user(second_user, gap, breach):
    journal = [Outcome(at, 0, True) for at in range(20)]
    journal += [Outcome(at, 1, ok) for at, ok in second_user]
    result = judge(journal, Phase("fault", 10, 14, failures_per_user=1, gap_allowed=3))
    assert (result.longest_gap, result.breach) == (gap, breach)


def test_each_user_has_a_budget_of_its_own():
    journal = [Outcome(at, user, at != 1) for at in range(3) for user in range(5)]
    result = judge(journal, Phase("fault", 0, 3, failures_per_user=1))
    assert (result.failed, result.worst_user, result.breach) == (5, 1, None)


def test_a_phase_without_requests_fails():
    assert judge([], Phase("idle", 0, 1)).breach == "no request succeeded"
