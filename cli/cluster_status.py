"""`kubegate status --cluster`: the options that name the cluster, and its view as text."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import yaml
from click.core import ParameterSource

from cli import options
from kubegate.cluster.identity import Credentials
from kubegate.cluster.kubeconfig_files import load_kubeconfig
from kubegate.runtime.errors import SettingError
from kubegate.runtime.text import short_list
from kubegate.view.client import ClusterReader, ViewError
from kubegate.view.model import ClusterView, NodeView, PartName, State
from kubegate.view.rbac import cluster_role
from kubegate.wire.address import HostPort

TIMEOUT_SECONDS = 10.0
MAX_FINDINGS = 40  # --json has them all.
_COLOURS = {
    State.DOWN: "red",
    State.NOT_READY: "red",
    State.ATTENTION: "yellow",
    State.UNKNOWN: "yellow",
    State.READY: "green",
}

reader_options = options.together(
    click.option(
        "--kubeconfig",
        type=options.FILE,
        show_default=f"$KUBECONFIG, ~/.kube/config or {options.ADMIN_KUBECONFIG}",
        help="The cluster, and your credentials there.",
    ),
    click.option("--context", help="The kubeconfig's context, if not its current one."),
    click.option(
        "--server",
        "servers",
        type=options.host_port(6443),
        multiple=True,
        help="A control plane to ask directly if the kubeconfig's server fails. Repeatable.",
    ),
)


def reader(
    kubeconfig: Path | None,
    context: str | None,
    servers: Sequence[HostPort] = (),
    timeout: float = TIMEOUT_SECONDS,
    nodes: Sequence[str] = (),
) -> ClusterReader:
    """A reader with a person's kubeconfig. Raises SettingError."""

    def load() -> Credentials:
        return Credentials.of(load_kubeconfig(kubeconfig, context))

    return ClusterReader(load(), servers, timeout, nodes=nodes, renew=load)


def check_flags(*, whole_cluster: bool) -> None:
    """Refuse a flag that the other form of the command would silently ignore."""
    ctx = click.get_current_context()
    for option in ctx.command.params:
        if ctx.get_parameter_source(option.name) is ParameterSource.COMMANDLINE:
            if option.name == "admin" and whole_cluster:
                raise SettingError("--admin names a daemon on this host; leave it or --cluster out")
            if option.name in ("kubeconfig", "context", "servers", "nodes") and not whole_cluster:
                raise SettingError(f"{option.opts[0]} counts only with --cluster")


def show(timeout: float, *, as_json: bool, print_rbac: bool, **where: Any) -> None:
    """Print the view or its ClusterRole, and exit 1 unless all is well."""
    ctx = click.get_current_context()
    if ctx.get_parameter_source("timeout") is ParameterSource.DEFAULT:
        timeout = TIMEOUT_SECONDS
    client = reader(timeout=timeout, **where)
    if print_rbac:
        try:
            role = cluster_role(client.node_names())
        except ViewError as error:
            raise click.ClickException(f"cannot list the control planes: {error}") from None
        click.echo(json.dumps(role) if as_json else yaml.safe_dump(role, sort_keys=False).rstrip())
        return
    view = client.view()
    click.echo(json.dumps(view.to_json()) if as_json else "\n".join(lines(view)))
    if not view.ok:
        ctx.exit(1)


def lines(view: ClusterView) -> Iterator[str]:
    """What is wrong and its cure, then the paths, then every node. The worst comes first."""
    for finding in view.findings[:MAX_FINDINGS]:
        where = f" on {short_list(finding.nodes)}" if finding.nodes else ""
        yield from _entry(finding.state, f"{finding.part}{where}: {finding.text}", finding.cure)
    if len(view.findings) > MAX_FINDINGS:
        yield f"... and {len(view.findings) - MAX_FINDINGS} more, which --json lists"
    for drift in view.drift:
        yield from _entry(State.ATTENTION, drift.text, drift.cure, "drift")
    for problem in view.unseen:
        yield from _entry(State.UNKNOWN, problem.text, problem.cure, "not seen")
    if view.nodes:
        yield from [""] * bool(view.findings or view.drift or view.unseen)
        yield from _paths(view)
        yield ""
        yield from _table(view.nodes)
        wrong = sum(node.state.is_wrong for node in view.nodes)
        verdict = "All is well." if view.ok else f"The cluster's state: {view.state}."
        yield f"\n{len(view.nodes) - wrong} of {len(view.nodes)} nodes are well. {verdict}"


def _entry(state: State, text: str, cure: str, label: str = "") -> Iterator[str]:
    yield f"{_styled(f'{label or state:15}', state)}  {text}"
    if cure:
        yield f"{'':15}  cure: {cure}"


def _paths(view: ClusterView) -> Iterator[str]:
    width = max(len(path.title) for path in view.paths) + 1
    for path in view.paths:
        hops = (
            _styled(
                hop.name if hop.state is State.READY else f"{hop.name} ({hop.state})", hop.state
            )
            for hop in path.hops
            if hop.state is not State.ABSENT
        )
        yield f"{f'{path.title}:':{width}}  {' > '.join(hops) or State.ABSENT}"


def _table(nodes: Sequence[NodeView]) -> Iterator[str]:
    names = [name for name in PartName if any(name in node.parts for node in nodes)]
    header = ["NODE", "ROLE", *(name.upper() for name in names), "VERSION"]
    rows = [
        [
            node.name,
            "control-plane" if node.control_plane else "worker",
            *(node.parts[name].state if name in node.parts else "-" for name in names),
            node.version or "-",
        ]
        for node in nodes
    ]
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        cells = (
            _styled(cell.ljust(width), cell) if isinstance(cell, State) else cell.ljust(width)
            for cell, width in zip(row, widths, strict=True)
        )
        yield "  ".join(cells).rstrip()


def _styled(text: str, state: State) -> str:
    return click.style(text, fg=_COLOURS.get(state))
