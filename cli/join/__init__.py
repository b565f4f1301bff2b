"""`kubegate join`: print one line on the operator's side, and run it on the new node."""

import click

from cli.join import printing, running

command = click.Group(
    "join",
    commands=[printing.command, running.command],
    help="""Add a node through enforcing gates with one pasted line.

    \b
    Examples:
      kubegate join print --key signing.key
      kubegate join print --key signing.key --cloud-init --ttl 30d > user-data
      kubegate join print --control-plane 203.0.113.14
    """,
)
