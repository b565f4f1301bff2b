"""`kubegate join run`: the new node's command."""

import os
import sys
from functools import partial
from pathlib import Path

import click

from cli import options, pinning
from cli.join import discovery, kubeadm
from cli.join.grant import CUT_SHORT, MAX_GRANT_BYTES, Grant
from cli.join.node import NewControlPlane, NewWorker
from cli.setup.steps import Machine, StepError
from kubegate.runtime.documents import read_bytes
from kubegate.runtime.errors import SettingError, describe
from kubegate.wire.address import HostPort
from kubegate.wire.certificates import load_certificates


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option(
    "--ca-cert-hash",
    "pins",
    type=options.Parsed("sha256:hex", pinning.parse_pin),
    multiple=True,
    help="The hash of the cluster CA's public key. Repeatable.",
)
@click.option("--ca-file", type=options.FILE, help="The CA, where the endpoint does not show it.")
@click.option(
    "--timeout",
    type=options.DURATION,
    default="2m",
    help="How long to wait for the endpoint, and later for the Node.",
)
@click.argument("endpoint", type=options.host_port(6443), required=False, metavar="ENDPOINT")
@click.argument("for_kubeadm", nargs=-1, metavar="[KUBEADM_ARGUMENTS]...")
def command(
    pins: tuple[str, ...],
    ca_file: Path | None,
    timeout: float,
    endpoint: HostPort | None,
    for_kubeadm: tuple[str, ...],
) -> None:
    """Join this machine, with the line from `kubegate join print`.

    It reads the line's secret from standard input. All that follows ENDPOINT goes to `kubeadm
    join`, --config included. After a failure, run it again.

    \b
    Examples:
      kubegate join run --ca-cert-hash sha256:HASH lb.example.com:6443 <<< SECRET
      kubegate join run --ca-cert-hash sha256:HASH lb.example.com:6443 --node-name w7 < FILE
    """
    if not pins or endpoint is None or sys.stdin.isatty():
        raise SettingError(CUT_SHORT)
    grant = Grant.unpack("".join(sys.stdin.buffer.read(MAX_GRANT_BYTES).decode("latin-1").split()))
    arguments = kubeadm.Arguments(for_kubeadm)
    if os.geteuid() != 0:
        raise SettingError("only root can join this machine; put sudo before the line")
    kubeadm.require_installed()
    try:
        given = load_certificates(read_bytes(ca_file), "CA bundle") if ca_file else []
    except ValueError as error:
        raise SettingError(f"--ca-file: {error}") from None
    discover = partial(discovery.discover, endpoint, pins, grant, timeout, given)
    kind = NewWorker if grant.ticket else NewControlPlane
    try:
        kind(Machine(), endpoint, grant, arguments, timeout).join(discover)
    except OSError as error:
        raise StepError(f"cannot join: {describe(error)}") from None
