"""The options of `kubegate setup`, and showing, applying or rendering a plan."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import click

from cli import options
from cli.setup import (
    api_server,
    certificates,
    changes,
    control_plane,
    render,
    run,
    services,
    worker,
)
from cli.setup.settings import Config
from cli.setup.steps import Machine, StepError, run_step
from cli.setup.transaction import Safety
from kubegate.runtime.errors import SettingError, describe
from kubegate.wire.address import HostPort, IPAddress, IPNetwork

_RENDERED_EXECUTABLE = "/usr/local/bin/kubegate"


def _plan_options(
    parts: Sequence[str], usual: Sequence[str]
) -> Callable[[options.Command], options.Command]:
    return options.together(
        click.option("--apply", is_flag=True, help="Make the changes, rather than show them."),
        click.option("--undo", is_flag=True, help="Take the parts away again."),
        click.option(
            "--check",
            is_flag=True,
            help=f"Show the changes, and exit with {run.EXIT_WOULD_CHANGE} if there are any.",
        ),
        click.option(
            "--json",
            "as_json",
            is_flag=True,
            help="Print the outcome as JSON, and all else on stderr.",
        ),
        click.option(
            "--force", is_flag=True, help="Go ahead although a check says that it is not safe."
        ),
        click.option(
            "--no-rollback",
            is_flag=True,
            help="Keep the changes even if they break a path that worked before.",
        ),
        click.option(
            "--render",
            "render_to",
            type=options.DIRECTORY,
            help="Write the files into this folder, for another machine.",
        ),
        click.option(
            "--part",
            "parts",
            type=click.Choice(parts),
            multiple=True,
            help="Deal with this part only, and leave the others as they are. Repeatable.  "
            f"[default: those that this node has; at first {', '.join(usual)}]",
        ),
        click.option(
            "--executable",
            metavar="PATH",
            help="The kubegate that the units run.  "
            f"[default: this one; with --render, {_RENDERED_EXECUTABLE}]",
        ),
    )


# `cli/main.py` loads each subcommand by the name `command`.
@click.group("setup")
def command() -> None:
    """Show or write what a kubeadm node needs to run KubeGate.

    Nothing changes without --apply. A change that the live cluster shows to be unsafe is refused,
    and one that breaks a path is put back. It is safe to run again, and --undo takes it back.

    \b
    Examples:
      kubegate setup worker
      kubegate setup control-plane --load-balancer 192.0.2.10 --apply
    """


@command.command("control-plane")
@_plan_options(control_plane.PARTS, control_plane.USUAL_PARTS)
@click.option(
    "--load-balancer",
    "load_balancers",
    type=options.BALANCER,
    multiple=True,
    help="The addresses that the balancer connects from, or `none`. Repeatable.",
)
@click.option(
    "--proxy-protocol",
    type=click.Choice(["off", "optional", "required"]),
    help="Whether the balancer sends PROXY headers.  [default: as it is; at first optional]",
)
@click.option(
    "--mode",
    type=click.Choice(["audit", "enforce"]),
    help="Whether the gate turns outsiders away.  [default: as it is; at first audit]",
)
@click.option(
    "--node-ip",
    type=options.IP,
    multiple=True,
    help="This control plane's address. Repeatable, for dual stack.  "
    "[default: the one its API server advertises]",
)
@click.option(
    "--floating-ip",
    "floating_ips",
    type=options.IP,
    multiple=True,
    help="A further address for the gate, which this host need not hold now. Repeatable.  "
    "[default: those on which the API server answers]",
)
@options.cidrs("--pod-cidr", "pod_cidrs", "The pod network, if Nodes do not name their ranges.")
@click.option(
    "--preserve-client-ip/--no-preserve-client-ip",
    default=None,
    help="Whether the API server's audit log gets each client's own address.  "
    "[default: as it is; at first on, if a test of the path passes]",
)
@click.option(
    "--loopback",
    type=click.Choice(api_server.LOOPBACKS),
    help="Where the API server listens behind the gate. Only ::1 shows it IPv6 clients whole.  "
    "[default: as on the other control planes; at first 127.0.0.1]",
)
@click.option(
    "--admin-kubeconfig",
    type=options.FILE,
    default=options.ADMIN_KUBECONFIG,
    help="The credentials with which to write the RBAC and kubeadm-config.",
)
@click.option(
    "--timeout",
    type=options.DURATION,
    default="5m",
    help="How long the API server may take to come back before everything is put back.",
)
@click.option(
    "--kubeadm-api",
    type=click.Choice(render.KUBEADM_APIS),
    default=render.KUBEADM_APIS[0],
    help="The version of the kubeadm files that --render writes. Kubernetes 1.30 needs v1beta3.",
)
def set_up_control_plane(
    apply: bool,
    undo: bool,
    render_to: Path | None,
    parts: tuple[str, ...],
    executable: str | None,
    load_balancers: tuple[tuple[IPNetwork, ...], ...],
    proxy_protocol: str | None,
    mode: str | None,
    node_ip: tuple[IPAddress, ...],
    pod_cidrs: tuple[IPNetwork, ...],
    admin_kubeconfig: Path,
    timeout: float,
    floating_ips: tuple[IPAddress, ...] = (),
    force: bool = False,
    no_rollback: bool = False,
    check: bool = False,
    as_json: bool = False,
    kubeadm_api: str = render.KUBEADM_APIS[0],
    preserve_client_ip: bool | None = None,
    loopback: str | None = None,
) -> None:
    """Set up the gate, the tunnel and the agent, and put the API server behind them.

    The first --apply restarts this node's API server. Later ones change only what is given.
    Control planes take turns by themselves. On a new machine, run it before and after kubeadm.

    \b
    Examples:
      kubegate setup control-plane --load-balancer 192.0.2.10
      kubegate setup control-plane --load-balancer 192.0.2.10 --apply
      kubegate setup control-plane --proxy-protocol required --mode enforce --apply
      kubegate setup control-plane --load-balancer 192.0.2.10 --render files
      kubegate setup control-plane --undo --apply
    """
    with run.reporting(as_json) as outcome:
        balancers = tuple(map(str, options.balancer_ranges(load_balancers)))
        machine = Machine()
        usual = control_plane.USUAL_PARTS if render_to else control_plane.default_parts(machine)
        request = control_plane.Request(
            parts=_chosen(parts, control_plane.PARTS, usual, undo),
            executable=_executable(executable, render_to),
            node_ip=str(node_ip[0]) if node_ip else None,
            more_node_ips=tuple(map(str, node_ip[1:])),
            floating_ips=tuple(map(str, floating_ips)),
            force=force,
            pod_cidrs=tuple(map(str, pod_cidrs)),
            load_balancers=("none",) if () in load_balancers else balancers,
            proxy_protocol=proxy_protocol,
            mode=mode,
            admin_kubeconfig=admin_kubeconfig,
            timeout=timeout,
            preserve_client_ip=preserve_client_ip,
            loopback=loopback,
        )
        if (mode or proxy_protocol) and (undo or "gate" not in request.parts):
            raise SettingError("--mode and --proxy-protocol are for a run that sets up the gate")
        for_gate = {
            "--floating-ip": floating_ips or None,
            "--preserve-client-ip": preserve_client_ip,
            "--loopback": loopback,
        }
        for flag, value in for_gate.items():
            if value is not None and (undo or "gate" not in request.parts):
                raise SettingError(f"{flag} is for a run that sets up the gate")
        if render_to:
            wanted = control_plane.installation(request, Config(None))
            files = render.control_plane(
                wanted,
                request.parts,
                request.executable,
                request.node_ip,
                kubeadm_api,
                loopback or api_server.LOOPBACK,
            )
            _render(files, render_to, apply or undo or check or as_json)
            return
        if not undo:
            services.check_settings(machine, request.parts)
        change = partial(changes.for_control_plane, machine, request, undo, apply=apply)
        safety = Safety(force, not no_rollback, timeout)
        run.carry_out(machine, change, safety, outcome, apply=apply, check=check)
        if not machine.exists(api_server.MANIFEST) and request.serving and not undo:
            click.echo(
                "This node has no API server yet. Run kubeadm with the settings that --render "
                "writes, then run this again.",
            )


@command.command("worker")
@_plan_options(worker.PARTS, worker.USUAL_PARTS)
@click.option(
    "--balancer",
    type=options.host_port(6443),
    help="The cluster's endpoint, for a node that is to join through its proxy.",
)
@click.option("--ca-file", type=options.FILE, help="The cluster's CA, for such a node.")
@click.option("--ticket-file", type=options.FILE, help="The ticket that lets such a node in.")
@options.cidrs("--pod-cidr", "pod_cidrs", "The pod network, for lockdown.")
@options.cidrs("--node-range", "node_ranges", "A range that holds only nodes, for lockdown.")
@click.option(
    "--separate/--combined",
    default=None,
    help="Run the agent, the proxy and repoint as three processes, or as one. Later runs keep it."
    "  [default: one, but three with --render, or for a daemon with its own drop-in or log]",
)
def set_up_worker(
    apply: bool,
    undo: bool,
    render_to: Path | None,
    parts: tuple[str, ...],
    executable: str | None,
    balancer: HostPort | None,
    ca_file: Path | None,
    ticket_file: Path | None,
    pod_cidrs: tuple[IPNetwork, ...] = (),
    node_ranges: tuple[IPNetwork, ...] = (),
    force: bool = False,
    no_rollback: bool = False,
    check: bool = False,
    as_json: bool = False,
    separate: bool | None = None,
) -> None:
    """Set up the agent, and the proxy with the service that points the kubelet at it.

    The kubelet is restarted once, when the proxy has been proved to work. Pods keep running.

    \b
    Examples:
      kubegate setup worker
      kubegate setup worker --apply
      kubegate setup worker --part proxy --apply
      kubegate setup worker --undo --apply
    """
    with run.reporting(as_json) as outcome:
        machine = Machine()
        usual = worker.USUAL_PARTS if render_to else worker.default_parts(machine)
        request = worker.Request(
            parts=_chosen(parts, worker.PARTS, usual, undo),
            executable=_executable(executable, render_to),
            balancer=balancer,
            ca_file=ca_file,
            ticket_file=ticket_file,
            pod_cidrs=tuple(map(str, pod_cidrs)),
            node_ranges=tuple(map(str, node_ranges)),
            separate=separate,
            prefers_one=not render_to,
        )
        if (pod_cidrs or node_ranges) and "lockdown" not in request.parts:
            raise SettingError("--pod-cidr and --node-range are for lockdown: add --part lockdown")
        if render_to:
            files = render.worker(worker.installation(request, Config(None)), request.executable)
            _render(files, render_to, apply or undo or check or as_json)
            return
        was_worker = undo and services.is_installed(machine, "worker")
        if machine.exists(api_server.MANIFEST) and not was_worker:
            raise SettingError(
                "this node runs an API server: run `kubegate setup control-plane` here"
            )
        if (balancer or ca_file or ticket_file) and "proxy" not in request.parts:
            raise SettingError("--balancer, --ca-file and --ticket-file need --part proxy")
        if not undo:
            services.check_settings(machine, request.daemons)
        change = partial(changes.WorkerChange, machine, request, undo)
        safety = Safety(force, not no_rollback)
        run.carry_out(machine, change, safety, outcome, apply=apply, check=check)


@command.command()
def renew() -> None:
    """Renew the certificate of the gate and the tunnel if it is due. A timer runs this daily.

    \b
    Examples:
      kubegate setup renew
    """
    machine = Machine()
    if signer := certificates.load_signer(machine):
        steps = list(certificates.renew_identity(machine, signer))
    elif not machine.exists(api_server.MANIFEST) and not machine.exists(options.KUBELET_KUBECONFIG):
        steps = list(certificates.remove_identity(machine))  # `kubeadm reset` has run.
    else:
        click.echo(f"Nothing can be renewed here without {certificates.CA_KEY}.")
        return
    for step in steps:
        click.echo(step.summary)
        run_step(step)
    if not steps:
        click.echo(run.NOTHING)


def _chosen(
    given: Sequence[str], known: Sequence[str], usual: Sequence[str], undo: bool
) -> Sequence[str]:
    return [part for part in known if part in given] or (known if undo else usual)


def _executable(given: str | None, render_to: Path | None) -> str:
    if render_to:
        return given or _RENDERED_EXECUTABLE
    path = Path(given or sys.argv[0]).absolute()
    if not given and path.name != "kubegate":
        path = Path(sys.executable).with_name("kubegate")
    if not path.is_file():
        raise SettingError(f"there is no {path} for the units to run; pass --executable")
    return str(path)


def _render(files: Mapping[str, str], folder: Path, changes_this_node: bool) -> None:
    if changes_this_node:
        raise SettingError(
            "--render touches no node, so it goes with neither --apply nor --undo, "
            "nor --check or --json"
        )
    target = Machine(folder)
    for name, text in files.items():
        try:
            target.store(name, text.encode())
        except OSError as error:
            raise StepError(f"cannot write into {folder}: {describe(error)}") from None
        click.echo(target.path(name))
