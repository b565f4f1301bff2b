"""`kubegate ticket`: the life of a ticket."""

import click

from cli.ticket import issuers, issuing, kubeconfig, trusting

command = click.Group(
    "ticket",
    commands=[
        issuing.keygen,
        trusting.trust,
        trusting.untrust,
        issuers.trust_issuer,
        issuers.untrust_issuer,
        issuing.issue,
        kubeconfig.command,
        issuing.inspect,
        trusting.revoke,
        trusting.list_policy,
    ],
    help="""Trust keys and identity providers; issue, inspect and revoke tickets.

    A ticket opens the gate from outside the cluster. It grants nothing in Kubernetes.

    \b
    Examples:
      kubegate ticket keygen signing.key
      kubegate ticket trust signing.key.pub
      kubegate ticket issue --key signing.key --subject operator > operator.ticket
      kubegate ticket kubeconfig --ticket-file operator.ticket --output operator.conf
      kubegate ticket revoke --subject operator
    """,
)
