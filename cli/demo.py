"""`kubegate demo`."""

import signal
import textwrap
import time
from contextlib import ExitStack, suppress
from http.client import HTTPException

import click

from demo.cluster_page import UiProcess
from demo.stack import OUTSIDER, Stack
from demo.waiting import WaitError
from demo.walkthrough import DemoError, Walkthrough
from kubegate.runtime.errors import describe

INDENT = "   "


@click.command()
@click.option("--keep", is_flag=True, help="Leave it running, and print the admin pages' URLs.")
@click.option("--ui", is_flag=True, help="As --keep, and open the cluster's page in your browser.")
def command(keep: bool, ui: bool) -> None:
    """Run the real daemons around a stand-in cluster, without root.

    Starts 3 control planes and 2 workers on loopback addresses, with a throwaway CA, and then
    shows the three paths at work and breaks things. The exit code is 1 if a step fails.
    However it ends, no process and no file is left.

    \b
    Examples:
      kubegate demo
      kubegate demo --keep
      kubegate demo --ui
    """
    # Set outright, because a shell starts its background jobs with SIGINT ignored.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with ExitStack() as cleanup:
        stack = Stack(control_planes=3, workers=2)
        _run_steps(Walkthrough(stack, cleanup))
        if keep or ui:
            with suppress(KeyboardInterrupt):
                if ui:
                    _open_cluster_page(stack)
                _print_addresses(stack)
                signal.pause()


def _run_steps(walkthrough: Walkthrough) -> None:
    began = time.monotonic()
    for number, (title, step) in enumerate(walkthrough.steps.items(), start=1):
        click.secho(f"{number}. {title}", bold=True)
        try:
            for line in step():
                click.echo(textwrap.fill(line, 96, initial_indent=INDENT, subsequent_indent=INDENT))
        except (DemoError, WaitError, OSError, HTTPException) as error:
            raise click.ClickException(f"step {number} failed: {describe(error)}") from error
        click.echo()
    seconds = time.monotonic() - began
    click.secho(
        f"All {len(walkthrough.steps)} steps passed in {seconds:.1f} s.", fg="green", bold=True
    )


def _open_cluster_page(stack: Stack) -> None:
    server = f"https://{stack.plan.balancer}"
    kubeconfig = stack.authority.kubeconfig("viewer", stack.operator, server)
    try:
        url = UiProcess(stack.workspace, kubeconfig, "--browser").start().wait_url()
    except WaitError as error:
        raise click.ClickException(str(error)) from None
    click.secho("\nThe cluster's page, and daemons to kill while you watch it", bold=True)
    click.echo(f"{INDENT}{url}")
    first, second, _ = stack.control_planes
    for daemon in (first.gate, second.tunnel, stack.workers[0].proxy):
        click.echo(f"{INDENT}kill {daemon.pid:<9} # {daemon.name}")


def _print_addresses(stack: Stack) -> None:
    click.secho("\nAdmin pages", bold=True)
    for daemon in stack.daemons:
        click.echo(f"{INDENT}{daemon.name:<15} {daemon.url}")
    server = f"https://{stack.balancer.address_for(OUTSIDER)}"
    without = stack.authority.kubeconfig("outsider", stack.operator, server)
    ticket, holder = stack.dir / "ticket", stack.dir / "ticket.kubeconfig"
    ticket.write_text(stack.ticket("operator", "--ttl", "12h"))
    holder.write_text(
        stack.kubegate("ticket", "kubeconfig", "--ticket-file", ticket, "--kubeconfig", without)
    )
    click.secho("\nAs an outsider, with a ticket and without", bold=True)
    click.echo(f"{INDENT}kubectl --kubeconfig {holder} logs {stack.workers[0].pod}")
    click.echo(f"{INDENT}kubectl --kubeconfig {without} get nodes")
    click.echo(f"\nThe daemons' logs are in {stack.dir}. Ctrl-C stops it all.")
