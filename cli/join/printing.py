"""`kubegate join print`: have the cluster expect a new node, and print that node's command."""

import math
import secrets
import shlex
import string
import tempfile
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import click

from cli import admit, options, pinning
from cli.join import carried, discovery, kubeadm
from cli.join.grant import Grant
from cli.setup import api_server, worker
from cli.setup.steps import Machine, StepError
from cli.ticket import inputs
from gateway.tickets import configmap
from gateway.tickets.fields import show_time
from gateway.tickets.keys import SigningKey
from gateway.tickets.policy import Admission
from gateway.tickets.ticket import UnverifiedToken, issue
from gateway.tickets.verify import TicketRefusedError, recheck
from kubegate.cluster import objects
from kubegate.cluster.api import Api, ApiError
from kubegate.cluster.kubeconfig_files import KubeconfigFiles
from kubegate.runtime.durations import flag_duration
from kubegate.runtime.errors import SettingError
from kubegate.wire.address import HostPort, IPAddress, IPNetwork

SECRETS = "/api/v1/namespaces/kube-system/secrets"
LINE_SECONDS = 3600
CLOUD_INIT_SECONDS = 30 * 86400
_GRANT_FILE = "/run/kubegate-join"


@click.command("print", options_metavar="[OPTIONS] [--")
@click.argument("for_kubeadm", nargs=-1, metavar="KUBEADM_ARGUMENTS...]")
@click.option("--key", type=inputs.INPUT, help="The signing key, for a worker; - is stdin.")
@click.option(
    "--control-plane",
    "address",
    type=options.IP,
    help="Admit this address as a new control plane. Run it on one of the present ones.",
)
@click.option("--cloud-init", is_flag=True, help="Print user-data for any number of workers.")
@click.option(
    "--ttl",
    type=options.DURATION,
    help=f"How long it works.  [default: {flag_duration(LINE_SECONDS)}; "
    f"with --cloud-init, {flag_duration(CLOUD_INIT_SECONDS)}]",
)
@options.cidrs("--source-cidr", "sources", "Make a worker's ticket valid only from this range.")
@click.option(
    "--subject",
    type=inputs.NAME,
    help="Who holds the ticket, for the logs.  [default: join- and the token's id]",
)
@click.option("--no-agent", is_flag=True, help="Give a worker no agent, as with no tunnel.")
@click.option(
    "--no-upload-certs",
    is_flag=True,
    help="Leave the CAs out of the cluster. You copy them to the new control plane.",
)
@click.option(
    "--endpoint",
    type=options.host_port(6443),
    help="Where the new node reaches the gates.  [default: the one that the cluster publishes]",
)
@inputs.cluster_name
@inputs.kubeconfig
@inputs.context
def command(
    *,
    for_kubeadm: tuple[str, ...],
    key: Path | None,
    address: IPAddress | None,
    cloud_init: bool,
    ttl: float | None,
    sources: tuple[IPNetwork, ...],
    subject: str | None,
    no_agent: bool,
    no_upload_certs: bool,
    endpoint: HostPort | None,
    cluster_name: str,
    kubeconfig: Path | None,
    context: str | None,
) -> None:
    """Print the command that joins a new node. It is a secret until it expires.

    It holds a new bootstrap token, the hash of the cluster's CA, and for a worker a ticket.

    \b
    Examples:
      kubegate join print --key signing.key
      kubegate join print --key signing.key --cloud-init --source-cidr 192.0.2.0/24 > user-data
      kubegate join print --key signing.key -- --cri-socket unix:///run/crio/crio.sock
      kubegate join print --control-plane 203.0.113.14
    """
    ttl = ttl or (CLOUD_INIT_SECONDS if cloud_init else LINE_SECONDS)
    if address and (cloud_init or sources or subject or no_agent):
        raise SettingError("--cloud-init, --source-cidr, --subject and --no-agent are for workers")
    if no_upload_certs and not address:
        raise SettingError("--no-upload-certs goes with --control-plane")
    token, now = _new_token(), time.time()
    expires_at = math.ceil(now + ttl)
    with inputs.cluster(kubeconfig, context) as api:
        if address:
            _check_admission(address, ttl, uploads=not no_upload_certs)
            parts, settings = carried.collect(Machine())
            endpoint, pins = _published(api, endpoint)
            secret = "" if no_upload_certs else _upload_certificates(api, kubeconfig, context)
            grant = Grant(token, expires_at, parts, "", str(address), secret, settings)
            admission = Admission(expires_at, True)
            configmap.update(api, lambda policy: policy.admit(address, admission))
        else:
            holder = subject or f"join-{token.partition('.')[0]}"
            ticket = _issue(key, holder, cluster_name, ttl, now, sources)
            _check_ticket(api, ticket)
            endpoint, pins = _published(api, endpoint)
            parts = [part for part in worker.USUAL_PARTS if not (no_agent and part == "agent")]
            grant = Grant(token, expires_at, parts, ticket)
        _create_token(api, grant)
    hashes = [word for pin in pins for word in ("--ca-cert-hash", pin)]
    run = shlex.join(["kubegate", "join", "run", *hashes, str(endpoint), *for_kubeadm])
    # A here-string keeps the secret out of the process list and of sudo's log.
    click.echo(_user_data(run, grant) if cloud_init else f"{run} <<< {grant.pack()}")
    click.echo(_advice(grant, cloud_init), err=True)


def _new_token() -> str:
    alphabet = string.ascii_lowercase + string.digits
    return ".".join("".join(secrets.choice(alphabet) for _ in range(size)) for size in (6, 16))


def _check_admission(address: IPAddress, ttl: float, *, uploads: bool) -> None:
    if address.is_unspecified or address.is_multicast:
        raise SettingError(f"{address} is not the address of a machine")
    longest = kubeadm.UPLOAD_SECONDS if uploads else admit.MAX_ADMISSION_SECONDS
    if ttl > longest:
        why = ": kubeadm keeps uploaded certificates no longer" if uploads else ""
        raise SettingError(f"--ttl may be {flag_duration(longest)} at most{why}")


def _issue(
    key: Path | None,
    subject: str,
    cluster_name: str,
    ttl: float,
    now: float,
    sources: Sequence[IPNetwork],
) -> str:
    if key is None:
        raise SettingError("pass --key, the signing key, or --control-plane with an address")
    signing_key = inputs.read_key(key, "--key", SigningKey.parse)
    try:
        return issue(signing_key, subject, cluster_name, ttl, now, sources)
    except ValueError as error:
        raise SettingError(str(error)) from None


def _check_ticket(api: Api, token: str) -> None:
    """Better now than on a machine that an autoscaler makes next week."""
    ticket, policy = UnverifiedToken.parse(token).ticket(), configmap.read(api)
    if ticket.key_id not in policy.keys:
        inputs.warn(
            "the cluster does not trust this key, so only gates that have it as a --ticket-key "
            "will take the line; see `kubegate ticket trust`"
        )
        return
    try:
        recheck(ticket, policy, ticket.issued_at)
    except TicketRefusedError as refusal:
        cause = str(refusal).partition(";")[0]
        raise SettingError(f"the gates would refuse it: the {cause}") from None


def _published(api: Api, given: HostPort | None) -> tuple[HostPort, list[str]]:
    """The endpoint, and a pin for each of the cluster's CAs."""
    try:
        endpoint, authorities = discovery.published(api.get(discovery.CLUSTER_INFO))
    except (ApiError, ValueError) as error:
        raise StepError(f"cannot use kubeadm's kube-public/cluster-info: {error}") from None
    return given or endpoint, list(dict.fromkeys(map(pinning.pin_of, authorities)))


def _upload_certificates(api: Api, kubeconfig: Path | None, context: str | None) -> str:
    if context:
        raise SettingError("kubeadm uploads the certificates, and it knows no --context")
    kubeadm.require_installed()
    try:
        text = objects.text(api.get(discovery.KUBEADM_CONFIG), "data", "ClusterConfiguration")
    except ApiError as error:
        raise StepError(f"cannot read kube-system/kubeadm-config: {error}") from None
    with tempfile.TemporaryDirectory() as folder:  # kubeadm reads one file, and no list of them.
        KubeconfigFiles.find(kubeconfig).save_as(merged := Path(folder, "kubeconfig"))
        return kubeadm.upload_certificates(Machine(), merged, text)


def _create_token(api: Api, grant: Grant) -> None:
    """As `kubeadm token create` does. Kubernetes deletes it when it expires."""
    token_id, _, token_secret = grant.token.partition(".")
    secret = {
        "apiVersion": "v1",
        "kind": "Secret",
        "type": "bootstrap.kubernetes.io/token",
        "metadata": {"name": f"bootstrap-token-{token_id}"},
        "stringData": {
            "description": "Made by kubegate join print.",
            "token-id": token_id,
            "token-secret": token_secret,
            "expiration": f"{datetime.fromtimestamp(grant.expires_at, UTC):%Y-%m-%dT%H:%M:%SZ}",
            "usage-bootstrap-authentication": "true",
            "auth-extra-groups": "system:bootstrappers:kubeadm:default-node-token",
        },
    }
    try:
        api.post(SECRETS, secret)
    except ApiError as error:
        raise StepError(f"cannot create a bootstrap token: {error}") from None


def _user_data(run: str, grant: Grant) -> str:
    document = {
        "write_files": [{"path": _GRANT_FILE, "permissions": "0600", "content": grant.pack()}],
        "runcmd": [f"{run} < {_GRANT_FILE} && rm {_GRANT_FILE}"],
    }
    return f"#cloud-config\n{api_server.dump(document).rstrip()}"


def _advice(grant: Grant, cloud_init: bool) -> str:
    how = "Machines can join with this" if cloud_init else "Run this as root on the new node"
    withdraw = f"kubectl -n kube-system delete secret bootstrap-token-{grant.token_id}"
    if grant.ticket:
        ticket_id = UnverifiedToken.parse(grant.ticket).ticket().id
        withdraw += f"\n  kubegate ticket revoke --id {ticket_id}"
    else:
        withdraw += f"\n  kubegate admit {grant.address} --remove"
    files = carried.needed_files(grant.settings)
    first = f" First copy {', '.join(files)} to it." if files else ""
    return f"{how} until {show_time(grant.expires_at)}.{first} To withdraw it:\n  {withdraw}"
