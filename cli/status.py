"""`kubegate status`: ask each daemon on this host how it is, or the tunnels how all are."""

import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

import click

from admin import formatting
from cli import cluster_status, config, options
from kubegate.runtime.durations import readable_duration
from kubegate.runtime.errors import describe
from kubegate.runtime.unit_names import service_name
from kubegate.wire.address import HostPort

DAEMONS = ("gate", "tunnel", "agent", "proxy", "repoint")
UNIT_FOLDER = Path("/etc/systemd/system")
MAX_STATUS_BYTES = 64 * 1024 * 1024  # The status of 5,000 nodes is about a megabyte.
NOT_RUNNING, NO_ANSWER = "not running", "no answer"

Report = dict[str, Any]
_REPORT_KEYS = {"daemon", "version", "started_at", "reported_at", "verdict", "checks", "warnings"}
_COLOURS = {"ready": "green", "needs attention": "yellow"}


@click.command("status")
@click.option(
    "--admin",
    type=options.HOST_PORT,
    multiple=True,
    help="Ask this admin address. Repeatable.  [default: each daemon's own, from the config file]",
)
@click.option(
    "--timeout",
    type=options.DURATION,
    default="3s",
    help="How long to wait for an answer. With --cluster the default is 10s.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the whole status as JSON.")
@click.option("--cluster", is_flag=True, help="Show every node, through the API server.")
@cluster_status.reader_options
@click.option(
    "--node",
    "nodes",
    metavar="NAME",
    multiple=True,
    help="Ask for the view under this Node's name. Repeatable.  [default: the control planes']",
)
@click.option(
    "--print-rbac", is_flag=True, help="Print the ClusterRole that may read this cluster's view."
)
def command(
    admin: tuple[HostPort, ...],
    timeout: float,
    as_json: bool,
    cluster: bool = False,
    print_rbac: bool = False,
    **where: Any,
) -> None:
    """Show the daemons on this host, or with --cluster on every node.

    Exits 0 if there is at least one and all are ready, else 1. A daemon that does not run is
    listed only if it has a systemd unit here, or if --admin names it.

    With --cluster it needs only a kubeconfig, puts the worst first, and exits 1 if anything is
    wrong, differs between hosts or cannot be seen.

    \b
    Examples:
      kubegate status
      kubegate status --json | jq '.[] | select(.daemon == "tunnel") | .tables.nodes'
      kubegate status --admin 127.0.0.1:18181
      kubegate status --cluster
      kubegate status --cluster --json | jq '.drift'
      kubegate status --print-rbac | kubectl apply -f -
    """
    cluster_status.check_flags(whole_cluster=cluster or print_rbac)
    if cluster or print_rbac:
        cluster_status.show(timeout, as_json=as_json, print_rbac=print_rbac, **where)
        return
    reports = gather(admin, timeout)
    if as_json:
        click.echo(json.dumps(reports, indent=2))
    elif reports:
        click.echo("\n".join(_table(reports)))
    if not reports:
        tried = ", ".join(str(address) for address, _ in _configured())
        raise click.ClickException(f"no daemon listens on {tried}; name another with --admin")
    if not all(report["ready"] for report in reports):
        raise click.exceptions.Exit(1)


def gather(admin: Sequence[HostPort], timeout: float) -> list[Report]:
    """A report for each of these addresses, or with none for each daemon that belongs here."""
    targets: dict[HostPort, str | None] = dict.fromkeys(admin) or dict(_configured())
    with ThreadPoolExecutor() as pool:
        answers = pool.map(lambda address: ask(targets[address], address, timeout), targets)
    return [report for report in answers if admin or _is_expected(report)]


def _configured() -> Iterator[tuple[HostPort, str]]:
    for name in DAEMONS:
        for address in (config.settings_of(name).get("admin") or ())[:1]:
            yield address, name


def _is_expected(report: Report) -> bool:
    """Whether to list the daemon: it runs or has a unit. Other programs use port 8080 too."""
    installed = (UNIT_FOLDER / service_name(report["daemon"])).exists()
    return installed or report["verdict"] != NOT_RUNNING


def ask(name: str | None, address: HostPort, timeout: float) -> Report:
    """Fetch a daemon's /status. If there is none, return a report that says why."""
    try:
        return {"admin": str(address), **_fetch(address, timeout)}
    except ConnectionRefusedError:
        verdict, error = NOT_RUNNING, "nothing listens on its admin address"
    except (HTTPException, ValueError):
        verdict, error = NOT_RUNNING, "what listens there is not a KubeGate admin port"
    except TimeoutError:
        verdict, error = NO_ANSWER, f"its admin port was silent for {readable_duration(timeout)}"
    except OSError as failure:
        verdict, error = NO_ANSWER, describe(failure)
    return {
        "admin": str(address),
        "daemon": name,
        "ready": False,
        "verdict": verdict,
        "error": error,
    }


def _fetch(address: HostPort, timeout: float) -> Report:
    with closing(HTTPConnection(address.host, address.port, timeout=timeout)) as http:
        http.request("GET", "/status")
        report = json.loads(http.getresponse().read(MAX_STATUS_BYTES))
    if not isinstance(report, dict) or not report.keys() >= {"ready", *_REPORT_KEYS}:
        raise ValueError("not a status")
    return report


def _table(reports: Sequence[Report]) -> Iterator[str]:
    header = ["DAEMON", "STATE", "VERSION", "UP", "PAGE"]
    rows = [_row(report) for report in reports]
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    yield "  ".join(map(str.ljust, header, widths)).rstrip()
    for row in rows:
        cells = list(map(str.ljust, row, widths))
        cells[1] = click.style(cells[1], fg=_COLOURS.get(row[1], "red"))
        yield "  ".join(cells).rstrip()
    lines = [
        line
        for report in reports
        for line in _with_cures(report, report["daemon"] or report["admin"])
    ]
    if lines:
        yield ""
        yield from map(formatting.escaped, lines)


def _with_cures(report: Report, name: str) -> Iterator[str]:
    if "problems" not in report:  # No answer, or release 0.1.0.
        yield from (f"{name}: {problem}" for problem in problems(report))
    for problem in report.get("problems", ()):
        yield from (f"{name}: {problem['text']}", f"  {problem['cure']}")


def _row(report: Report) -> list[str]:
    up = None if "error" in report else max(1, round(report["reported_at"] - report["started_at"]))
    critical = any(each["severity"] == "critical" for each in report.get("problems", ()))
    cells = [
        report["daemon"],
        "failing" if critical and report["ready"] else report["verdict"],
        report.get("version"),
        up and readable_duration(up),
        f"http://{report['admin']}/",
    ]
    return [formatting.escaped(str(cell or "-")) for cell in cells]


def problems(report: Report) -> list[str]:
    """A report's failing checks and warnings, as sentences. A notice is no fault."""
    if "error" in report:
        return [report["error"]]
    failing = [check for check in report["checks"] if not check["ok"]]
    notices = {each["text"] for each in report.get("problems", ()) if each["severity"] == "notice"}
    warnings = [text for text in report["warnings"] if text not in notices]
    return [*(f"{check['name']}: {check['detail']}" for check in failing), *warnings]
