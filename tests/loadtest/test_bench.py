"""The benchmark still runs against today's daemons. Its figures are nobody's business here."""

import subprocess
import sys

import pytest

from loadtest.bench import workloads
from loadtest.bench.report import Table
from loadtest.bench.stampede import summarise
from tests.support import REPOSITORY


def bench(*arguments):
    command = [sys.executable, "-m", "loadtest.bench", "--seconds=0.02", "--rounds=1", *arguments]
    return subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, timeout=280)


def tables(*arguments):
    """Each table by its title, as rows by their name, as cells by their column."""
    result = bench(*arguments)
    assert result.returncode == 0, result.stderr
    found = {}
    for block in result.stdout.split("### ")[1:]:
        title, *lines = block.splitlines()
        header, _, *rows = (line[2:-2].split(" | ") for line in lines if line.startswith("|"))
        found[title] = {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}
    return found


def number(cell):
    return float(cell.replace(",", ""))


def test_every_kind_of_route_carries_its_workloads():
    found = tables("relay", "grpc", "door")
    for title, route in (
        ("Gate and proxy", "direct"),
        ("Gate and proxy", "gate, inside traffic"),
        ("Gate and proxy", "proxy, bare API server"),
        ("Tunnel, GRPC mode", "tunnel and agent"),
        ("Ticket door", "ticket door"),
    ):
        assert number(found[title][route]["bulk MB/s"]) > 0
        assert number(found[title][route]["dials /s"]) > 0


def test_a_simulated_fleet_links_and_comes_back():
    fleet = tables("fleet", "--links=20")["A fleet"]
    assert fleet.keys() == {"tunnel", "gate"}
    for row in fleet.values():
        assert (row["links"], row["messages for one Node's change"]) == ("20", "0")
        assert (row["failed /healthz"], row["links dropped"]) == ("0", "0")


def test_idle_connections_of_both_kinds_are_held():
    idle = tables("idle", "--connections=20")["Idle connections at a gate"]
    assert {name: row["connections"] for name, row in idle.items()} == {
        "inside traffic": "20",
        "ticket door": "20",
    }


def test_a_revocation_and_a_frozen_api_server_are_timed():
    revoked, frozen = tables("gate")["The gate"].values()
    assert revoked.keys() == frozen.keys() == {"median", "worst"}


def test_a_folder_without_konnectivity_is_refused(tmp_path):
    result = bench("tunnel", "--konnectivity", tmp_path)
    assert result.returncode == 2
    assert "no program proxy-server" in result.stderr


@pytest.mark.parametrize("workload", workloads.ALL, ids=lambda workload: workload.name)
def test_a_ratio_is_against_the_best_peer_and_above_one_when_ours_is_better(workload):
    ours, peers = (50, [100, 400]) if workload.unit == "µs" else (800, [100, 400])
    assert workload.ratio(ours, peers) == 2


def test_the_busiest_second_of_a_move_may_begin_at_any_close():
    assert summarise([0.2, 1.7, 1.9, 2.3, 2.6, 4]) == [0.2, 2.3, 4, 4]
    assert summarise([]) == [None, None, None, 0]


def test_a_table_is_markdown_with_few_digits():
    table = Table("Title", ["", "a", "b", "c"], [["row", 1234.56, 0.126, None]], "A note.")
    assert str(table).splitlines() == [
        "### Title",
        "",
        "|  | a | b | c |",
        "| --- | ---: | ---: | ---: |",
        "| row | 1,235 | 0.13 |  |",
        "",
        "A note.",
    ]


def test_the_plugin_is_timed_with_each_kind_of_source():
    calls = tables("plugin")["The exec plugin"]
    assert calls.keys() >= {"plugin, file", "plugin, command", "plugin, login"}
