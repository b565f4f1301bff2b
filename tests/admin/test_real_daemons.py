"""Pages, charts, alert rules, the dashboard and the manual, held against the real daemons."""

import re

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from admin.cures import cure_of_check, general_cure
from admin.layout import LAYOUTS
from cli.options import ADMIN_ADDRESSES
from tests.admin.monitored import DEPLOY, alert_rules, dashboard_queries, exercised_daemons
from tests.support import REPOSITORY

MANUAL = (REPOSITORY / "docs/monitoring.md").read_text()
SCRAPE_METRICS = ("kubegate_up", "kubegate_scrape_nodes", "kubegate_scrape_agent_missing")


@pytest.fixture(scope="module")
def daemons():
    with exercised_daemons() as (daemons, _):
        yield daemons


@pytest.fixture(scope="module")
def families(daemons):
    texts = [daemon.get("/metrics").body.decode() for daemon in daemons.values()]
    return [family for text in texts for family in text_string_to_metric_families(text)]


@pytest.fixture(scope="module")
def samples(families):
    return [sample for family in families for sample in family.samples]


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("gate", ["Admissions", "Refusals", "no_ticket", "ci-deploy", "Audit", "days left"]),
        ("tunnel", ["worker1", "Round trip", "Streams", "unrouted.invalid", "days left"]),
        ("agent", ["Tunnels", "linked", "Since", "Timeline", "days left"]),
        ("proxy", ["cp1", "balancer", "Since", "Timeline", "days left"]),
        ("repoint", ["on the proxy"]),
    ],
)
def test_each_page_shows_what_matters_there(daemons, name, shown):
    page = daemons[name].get("/").body.decode()
    assert [words for words in shown if words not in page] == []


def test_each_page_names_its_node_and_each_check_has_a_cure_of_its_own(daemons):
    for name, daemon in daemons.items():
        node = "cp1" if name in ("gate", "tunnel") else "worker1"
        assert f"{name} on {node} · KubeGate</title>" in daemon.get("/").body.decode()
        for check in daemon.status()["checks"]:
            assert cure_of_check(name, check["name"]) != general_cure(name)


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts_name_real_tables_and_series(daemons, samples, name):
    assert LAYOUTS[name].notes.keys() <= daemons[name].status()["tables"].keys()
    for series in (series for chart in LAYOUTS[name].charts for series in chart.series):
        labels = [sample.labels.items() for sample in samples if sample.name == series.metric]
        assert any({**series.having, **series.lacking}.items() <= each for each in labels), series


def test_queries_name_only_metrics_and_labels_that_exist(samples):
    # These come only by the cluster's scrape, which adds `node` and `daemon` to the others.
    labels = {name: {"instance", "daemon", "result"} for name in SCRAPE_METRICS}
    for sample in samples:
        labels.setdefault(sample.name, {"instance", "node"}).update(sample.labels)
    for query in [*dashboard_queries(), *(rule["expr"] for rule in alert_rules())]:
        query = query.replace("kubegate_control_plane", "a_label")
        selectors = re.findall(r"(kubegate_\w+)(\{[^}]*\})?", query)
        assert selectors or query == "kubegate:control_plane_broken", query
        for name, matchers in selectors:
            assert set(re.findall(r"(\w+)[=!][=~]?\"", matchers)) <= labels[name], query


def test_the_manual_lists_exactly_the_real_metrics(families):
    listed = set()
    for prefix, section in re.findall(r"^### .*`(kubegate_\w*)`\n([^#]*)", MANUAL, re.MULTILINE):
        for cell in re.findall(r"^\| (`[^|]*)", section, re.MULTILINE):
            listed |= {prefix + name for name in re.findall(r"`(\w+)`", cell)}
    assert listed == {family.name + "_total" * (family.type == "counter") for family in families}


def test_every_alert_is_in_the_manual_and_has_a_test():
    alerts = [(rule["alert"], rule["labels"]["severity"]) for rule in alert_rules()]
    assert re.findall(r"^\| `(KubeGate\w+)` \| (\w+)", MANUAL, re.MULTILINE) == alerts
    cases = yaml.safe_load((DEPLOY / "alerts.test.yaml").read_text())["tests"]
    tested = {test["alertname"] for case in cases for test in case["alert_rule_test"]}
    assert tested == {name for name, _ in alerts}


def test_the_scrape_config_names_the_default_addresses():
    [job] = yaml.safe_load((DEPLOY / "scrape.yaml").read_text())["scrape_configs"]
    assert job["static_configs"][0]["targets"] == [each[0] for each in ADMIN_ADDRESSES.values()]
