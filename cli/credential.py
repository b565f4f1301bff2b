"""`kubegate credential`: the exec plugin as a click command. `cli/start.py` has a quicker way."""

from typing import Any

import click

from cli.plugin import credential, options


@click.command("credential")
@options.ticket_file
@options.sources_but_file
@options.ticket_client_key
@click.option("--token-only", type=bool, help="Give the ticket as a token, with no carrier.")
def command(token_only: bool | None, **flags: Any) -> int:
    """Give kubectl a ticket and the user's credential, as its exec plugin.

    `kubegate login` and `kubegate ticket kubeconfig --plugin` write it into a kubeconfig.

    \b
    Examples:
      kubegate credential --ticket-file=/run/secrets/ticket
    """
    settings = options.settings_of(flags)
    return credential.main(settings | ({credential.TOKEN_ONLY_FLAG: "true"} if token_only else {}))
