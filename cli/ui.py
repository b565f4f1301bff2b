"""`kubegate ui`: serves the cluster view as a page, on this machine's loopback."""

import secrets
import signal
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import gevent
from gevent.event import Event

from admin.server import AdminServer
from admin.ui.app import create_app
from admin.ui.feed import Feed
from cli import cluster_status, options
from cli.browser import open_in_browser
from kubegate.cluster.kubeconfig_files import load_kubeconfig
from kubegate.runtime.errors import SettingError, describe
from kubegate.runtime.tasks import Tasks
from kubegate.wire.address import HostPort
from kubegate.wire.sockets import listen_tcp

LOOPBACK = "127.0.0.1"
SECRET_BYTES = 16


@click.command("ui")
@cluster_status.reader_options
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=0,
    help="The page's port on 127.0.0.1. 0 takes a free one.",
)
@click.option(
    "--timeout", type=options.DURATION, default="10s", help="How long to wait for an API server."
)
@click.option("--browser/--no-browser", default=True, help="Open the page in your browser.")
def command(
    kubeconfig: Path | None,
    context: str | None,
    servers: tuple[HostPort, ...],
    port: int,
    timeout: float,
    browser: bool,
) -> None:
    """Open the whole cluster as a live page.

    It shows what `kubegate status --cluster` does, and each daemon's own page. It only reads. The
    address that it prints holds a secret, without which the page is refused. Ctrl-C stops it.

    \b
    Examples:
      kubegate ui
      kubegate ui --context production
      kubegate ui --port 8190 --no-browser
    """
    place = context or f"at {load_kubeconfig(kubeconfig, context).address}"
    feed = Feed(cluster_status.reader(kubeconfig, context, servers, timeout), place)
    try:
        sock = listen_tcp(HostPort(LOOPBACK, port))
    except OSError as error:
        raise SettingError(f"cannot listen on --port {port}: {describe(error)}") from None
    secret = secrets.token_hex(SECRET_BYTES)
    url = f"http://{LOOPBACK}:{sock.getsockname()[1]}/{secret}/"
    AdminServer(()).serve_on(sock, create_app(feed, secret))

    tasks, stopped = Tasks(), Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        gevent.signal_handler(number, stopped.set)
    tasks.spawn_for_peer("read the cluster", feed.run)
    with TemporaryDirectory(prefix="kubegate-ui-") as folder:
        click.echo(url)
        click.echo("That address is the cluster's page. Ctrl-C stops it.", err=True)
        if browser:
            _open_privately(url, Path(folder))
        stopped.wait()
    tasks.stop()


def _open_privately(url: str, private_folder: Path) -> None:
    """Open a file that leads to the URL. As an argument, `ps` would show the secret to everyone."""
    file = private_folder / "open.html"
    file.write_text(f'<!doctype html><meta http-equiv="refresh" content="0;url={url}">\n')
    open_in_browser(file.as_uri())
