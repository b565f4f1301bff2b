import time
from contextlib import closing
from http.client import HTTPConnection

import pytest

from kubegate import __version__
from tests.admin.specimen import ODD_NAME, Specimen, fleet
from tests.support import eventually

DAY = 86400
ROUTES = ["/", "/status", "/metrics", "/healthz", "/livez", "/readyz", "/static/page.css"]


def ask(daemon, method, path, **headers):
    with closing(HTTPConnection(*daemon.admin, timeout=30)) as http:
        http.request(method, path, headers=headers)
        response = http.getresponse()
        response.read()
        return response


def holding(days_left, of):
    not_after = time.time() + days_left * DAY
    return {"certificates": [["client", "worker1", not_after - of * DAY, not_after]]}


def test_readiness_is_listed_as_kubernetes_lists_it(daemon):
    assert daemon.get("/readyz").body == b"ok"
    assert daemon.get("/readyz?verbose").body == b"[+]socket ok\nreadyz check passed\n"

    daemon.says(checks=[["socket", True], ["nodes", False, "not listed\n[+]forged ok"]])
    reply = daemon.get("/readyz")
    assert reply.status == 503
    assert reply.body.decode().splitlines() == [
        "[+]socket ok",
        r"[-]nodes failed: not listed\n[+]forged ok",
        "readyz check failed",
    ]
    assert daemon.get("/readyz?exclude=nodes").status == 200
    assert daemon.get("/healthz").status == daemon.get("/livez").status == 200


@pytest.mark.parametrize(
    ("script", "verdict"),
    [
        ({}, "ready"),
        ({"warnings": ["The disk is full."]}, "needs attention"),
        (holding(days_left=3, of=365), "needs attention"),
        (holding(days_left=20, of=365), "ready"),
        (holding(days_left=0.5, of=1), "ready"),
        (holding(days_left=0.05, of=1), "needs attention"),
        (holding(days_left=-1, of=1), "needs attention"),
        ({"checks": [["nodes", False]], "warnings": ["The disk is full."]}, "not ready"),
    ],
)
def test_page_and_json_give_one_verdict(daemon, script, verdict):
    daemon.says(**script)
    assert daemon.status()["verdict"] == verdict
    assert f"<h1>{verdict.capitalize()}</h1>" in daemon.get("/").body.decode()


def test_every_problem_has_a_cure_and_the_worst_comes_first(daemon):
    warnings = [
        ["In audit.", "Enforce.", "notice"],
        "Plain.",
        ["No agent.", "Run `a`.", "critical"],
    ]
    daemon.says(warnings=warnings, checks=[["nodes", False, "not listed"]])
    problems = daemon.status()["problems"]
    texts = ["nodes: not listed", "No agent.", "Plain.", "In audit."]
    assert [problem["text"] for problem in problems] == texts
    assert all(problem["cure"] for problem in problems)
    assert "Run <code>a</code>." in daemon.get("/").body.decode()


def test_a_daemon_that_does_not_do_its_job_is_red_and_still_passes_its_probes(daemon):
    daemon.says(warnings=[["No agent.", "Start one.", "critical"]])
    page = daemon.get("/").body.decode()
    assert "<h1>Failing</h1>" in page
    assert 'id="verdict" class="verdict bad"' in page
    assert (daemon.status()["ready"], daemon.status()["verdict"]) == (True, "needs attention")
    assert daemon.get("/readyz").status == 200


def test_common_metrics(daemon):
    daemon.says(
        checks=[["socket", True], ["nodes", False]],
        certificates=[["ca", "kubernetes", 1.5e9, 2e9]],
    )
    assert daemon.metric("kubegate_build_info", daemon="tunnel", version=__version__) == 1
    assert daemon.metric("kubegate_ready") == 0
    assert daemon.metric("kubegate_check_ok", check="socket") == 1
    assert daemon.metric("kubegate_certificate_expiry_timestamp_seconds", certificate="ca") == 2e9
    assert daemon.metric("kubegate_certificate_lifetime_seconds", certificate="ca") == 5e8
    for name in ("greenlets", "process_open_fds", "process_resident_memory_bytes"):
        assert daemon.metric(f"kubegate_{name}") > 0


@pytest.mark.parametrize("path", ROUTES)
def test_every_route_is_read_only_and_refuses_a_foreign_host(daemon, path):
    assert ask(daemon, "GET", path).status == ask(daemon, "HEAD", path).status == 200
    assert ask(daemon, "GET", path, Host="rebound.example").status == 403
    for method in ("POST", "PUT", "DELETE"):
        assert ask(daemon, method, path).status == 405


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:9999", 200),
        ("LOCALHOST.", 200),
        ("[::1]:8181", 200),
        ("127.0.0.1", 200),
        ("localhost.example", 403),
        ("127.0.0.1.example:8181", 403),
        ("rebound.example@localhost", 403),
        ("localhost/rebound.example", 403),
        ("[", 403),
        ("", 403),
    ],
)
def test_hosts(daemon, host, status):
    assert ask(daemon, "GET", "/status", Host=host).status == status


def test_outside_names_stay_text(daemon):
    daemon.says(
        checks=[["nodes", False, ODD_NAME]],
        warnings=[ODD_NAME],
        figures={"mode": ODD_NAME},
        tables={"nodes": [{"node": ODD_NAME, "state": ODD_NAME, "ok": True}]},
        certificates=[["client", ODD_NAME, 0, 0]],
        timeline=[[0, ODD_NAME]],
    )
    page = daemon.get("/").body.decode()
    assert "<img src=x" not in page
    assert not {"\x1b", "\u202e"} & set(page)
    assert page.count("&lt;img src=x") == 9
    assert "<b>x" not in daemon.get("/?nodes.find=%22%3E%3Cb%3Ex").body.decode()
    assert daemon.status()["warnings"][0] == ODD_NAME
    assert "default-src 'none'" in ask(daemon, "GET", "/").getheader("Content-Security-Policy")


def test_a_large_fleet_makes_a_small_page_with_trouble_first(daemon):
    daemon.says(tables={"nodes": fleet(5000, missing=[4321])})
    page = daemon.get("/").body.decode()
    assert len(page) < 100_000
    assert page.index(">worker4321<") < page.index(">worker1<")
    assert len(daemon.status()["tables"]["nodes"]) == 5000


def test_a_fault_in_the_status_is_logged_and_spares_the_health_checks(workspace):
    daemon = Specimen(workspace).says(timeline=[["too few fields"]]).start().wait_live()
    assert daemon.get("/status").status == 500
    eventually(lambda: "unexpected error" in daemon.log())
    assert daemon.get("/readyz").status == 200


def test_a_draining_daemon_is_not_ready_and_its_successor_waits_for_the_port(workspace):
    old = Specimen(workspace).says(hold=True).start().wait_ready()
    old.terminate()
    eventually(lambda: b"[-]shutdown failed" in old.get("/readyz").body, "the drain to show")
    new = Specimen(workspace, old.admin).start()
    eventually(lambda: "waiting for the admin address" in new.log(), "the successor to wait")

    old.says(hold=False)
    assert old.wait() == 0
    new.wait_ready()
