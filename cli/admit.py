"""`kubegate admit`: count an address as inside for a while."""

import math
import time
from pathlib import Path

import click

from cli import options
from cli.ticket import inputs
from gateway.tickets import configmap
from gateway.tickets.fields import show_time
from gateway.tickets.policy import Admission
from kubegate.runtime.durations import flag_duration
from kubegate.runtime.errors import SettingError
from kubegate.wire.address import IPAddress

# An admission is for a join. An address that should stay inside belongs in the gate's --inside.
MAX_ADMISSION_SECONDS = 30 * 86400


@click.command("admit")
@click.argument("address", type=options.IP)
@click.option("--control-plane", is_flag=True, help="Have `lockdown` open etcd to it as well.")
@click.option("--ttl", type=options.DURATION, default="1h", help="How long it stays admitted.")
@click.option("--remove", is_flag=True, help="End its admission now.")
@inputs.kubeconfig
@inputs.context
def command(
    address: IPAddress,
    control_plane: bool,
    ttl: float,
    remove: bool,
    kubeconfig: Path | None,
    context: str | None,
) -> None:
    """Let ADDRESS in without a ticket for a while, as a machine needs before it joins.

    Gates count it as inside and `lockdown` counts it as a node. Once it has joined, its Node
    keeps it inside. `kubegate ticket list` shows who is admitted.

    \b
    Examples:
      kubegate admit 203.0.113.14 --control-plane
      kubegate admit 2001:db8::14 --ttl 20m
      kubegate admit 203.0.113.14 --remove
    """
    if address.is_unspecified or address.is_multicast:
        raise SettingError(f"{address} is not the address of a machine")
    if ttl > MAX_ADMISSION_SECONDS:
        raise SettingError(
            f"--ttl may be {flag_duration(MAX_ADMISSION_SECONDS)} at most; for an address that"
            " should stay inside, give the gates --inside"
        )
    with inputs.cluster(kubeconfig, context) as api:
        if remove:
            configmap.update(api, lambda policy: policy.end_admission(address))
            click.echo(f"{address} is no longer admitted.")
            return
        admission = Admission(math.ceil(time.time() + ttl), control_plane)
        configmap.update(api, lambda policy: policy.admit(address, admission))
    role = "a control plane" if control_plane else "a node"
    click.echo(f"Admitted {address} as {role} until {show_time(admission.until)}.")
