"""Starts the forwarder for a kubeconfig: its route to the cluster, its ticket and its memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import click

from cli.plugin import cache
from cli.plugin.sources import Settings
from cli.run.tickets import TicketRenewer
from gateway.tickets.kubeconfig import uses_door
from kubegate.cluster.identity import Credentials
from kubegate.cluster.kubeconfig import Kubeconfig, url_address
from kubegate.cluster.kubeconfig_files import KubeconfigFiles
from kubegate.runtime import state
from kubegate.runtime.documents import read_bytes
from kubegate.runtime.errors import SettingError
from kubegate.runtime.tasks import Tasks
from kubegate.wire.address import HostPort
from kubegate.wire.local_peer import can_tell_users_apart
from proxy.forwarder import Forwarder
from proxy.user_credentials import UserCredentials


@contextmanager
def forwarding(
    path: Path | None,
    context: str | None,
    ticket_settings: Settings,
    servers: Sequence[HostPort],
    allow_other_users: bool,
) -> Iterator[tuple[Kubeconfig, HostPort]]:
    """Forward within the block, which gets the kubeconfig's context and the local address."""
    files = KubeconfigFiles.find(path)
    config = files.select(context)
    balancer, proxy_url = route_of(config)
    trust = _trust_of(config)
    if not allow_other_users and not can_tell_users_apart():
        raise SettingError(
            "this system does not tell which user makes a connection; if nobody else uses the "
            "machine, pass --allow-other-users"
        )
    credentials = UserCredentials(trust)
    renewer = TicketRenewer(files, config, ticket_settings, credentials)
    tasks = Tasks()
    with state.saving_in_background():
        forwarder = Forwarder(
            credentials,
            balancer,
            _state_dir(config, balancer),
            servers=servers,
            proxy_url=proxy_url,
            allow_other_users=allow_other_users,
        )
        try:
            _start(forwarder, tasks, proxy_url)
            tasks.spawn("renew the ticket", renewer.keep_renewing, forwarder)
            yield config, forwarder.address
        finally:
            tasks.stop()
            forwarder.close()


def route_of(config: Kubeconfig) -> tuple[HostPort, str | None]:
    """Where kubectl would find a gate, and the URL of the proxy that it would go through."""
    if config.proxy_url and uses_door(config):
        return url_address(config.proxy_url, "proxy-url"), None
    url = config.proxy_url or config.environment_proxy
    if url:
        origin = "proxy-url" if config.proxy_url else "HTTPS_PROXY"
        url_address(url, origin)
        if not url.lower().startswith(("http://", "socks5")):
            raise SettingError(f"`kubegate run` needs {origin} to begin with http:// or socks5://")
    return config.address, url


def _trust_of(config: Kubeconfig) -> Credentials:
    if config.ca is None:
        raise SettingError(
            f"{config.path}: cluster {config.cluster_name!r} needs a certificate-authority, by "
            "which a gate is known before it is shown the ticket"
        )
    return Credentials.of(replace(config, certificate=None, key=None, token=None, user={}))


def _state_dir(config: Kubeconfig, balancer: HostPort) -> Path:
    """One folder for each cluster. Clusters may share a CA, or an address that was used again."""
    ca = read_bytes(config.ca) if isinstance(config.ca, Path) else config.ca or b""
    name = cache.digest(str(balancer), ca.hex())
    return Path(cache.user_caches(), "kubegate-clusters", name)


def _start(forwarder: Forwarder, tasks: Tasks, proxy_url: str | None) -> None:
    try:
        forwarder.start(tasks)
    except ConnectionError as error:
        via = f" through the proxy at {url_address(proxy_url, 'proxy')}" if proxy_url else ""
        raise click.ClickException(f"cannot reach the cluster{via}: {error}") from None
