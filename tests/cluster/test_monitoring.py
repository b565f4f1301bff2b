"""deploy/ and the daemons' metrics, before the real promtool and Prometheus."""

import json
import subprocess
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlencode

import pytest
import yaml

from demo.workspace import Process
from kubegate.wire.address import HostPort
from tests.admin.monitored import DEPLOY, alert_rules, dashboard_queries, exercised_daemons
from tests.lab.tools import PROMETHEUS, PROMTOOL
from tests.support import eventually


@pytest.fixture(scope="module")
def running():
    with exercised_daemons() as running:
        yield running


def promtool(*arguments, stdin=None):
    result = subprocess.run([PROMTOOL, *arguments], input=stdin, capture_output=True, timeout=120)
    assert result.returncode == 0, (result.stdout + result.stderr).decode()


def test_alert_rules():
    promtool("check", "rules", "--lint-fatal", DEPLOY / "alerts.yaml")
    promtool("test", "rules", DEPLOY / "alerts.test.yaml")


def test_scrape_config():
    promtool("check", "config", "--agent", DEPLOY / "scrape.yaml")


def test_metrics_follow_the_conventions(running):
    daemons, _ = running
    for daemon in daemons.values():
        promtool("check", "metrics", stdin=daemon.get("/metrics").body)


def test_every_panel_has_data_and_only_trouble_raises_an_alert(running):
    daemons, stack = running
    [job] = yaml.safe_load((DEPLOY / "scrape.yaml").read_text())["scrape_configs"]
    job["scrape_interval"] = "1s"
    job["static_configs"] = [{"targets": [str(daemon.admin) for daemon in daemons.values()]}]
    config = stack.dir / "prometheus.yaml"
    config.write_text(json.dumps({"scrape_configs": [job]}))
    address = HostPort(stack.workers[0].ip, stack.workspace.free_port())
    flags = [f"--config.file={config}", f"--web.listen-address={address}"]
    flags.append(f"--storage.tsdb.path={stack.dir / 'tsdb'}")
    Process(stack.workspace, "prometheus", [PROMETHEUS, *flags]).start()

    def query(expression):
        expression = expression.replace("$instance", ".*").replace("$__rate_interval", "5m")
        with closing(HTTPConnection(*address, timeout=30)) as http:
            http.request("GET", "/api/v1/query?" + urlencode({"query": expression}))
            response = http.getresponse()
            assert response.status == 200, response.read()
            return json.load(response)["data"]["result"]

    def pending():
        return {rule["alert"] for rule in alert_rules() if query(rule["expr"])}

    for expression in dashboard_queries():
        eventually(lambda expression=expression: query(expression), expression)
    # A scrape that takes over a second counts as a daemon that is down, until the next.
    eventually(lambda: pending() == set(), "no alert")

    daemons["agent"].kill()
    expected = {"KubeGateDown", "KubeGateNodesWithoutAgent"}
    eventually(lambda: pending() == expected, "the alerts for a dead agent")
