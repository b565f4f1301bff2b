"""The temporary kubeconfig that points a command at the forwarder."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from cli.plugin.entry import without_carrier
from cli.run.helpers import Cleaner
from gateway.tickets.kubeconfig import DOOR_NAME, cluster_without_door
from kubegate.cluster.connect import CONTROL_PLANE_NAME
from kubegate.cluster.kubeconfig import Kubeconfig, named_entries
from kubegate.cluster.kubeconfig_writer import dump
from kubegate.runtime.errors import SettingError, describe
from kubegate.wire.address import HostPort


def local_document(config: Kubeconfig, address: HostPort) -> dict[str, Any]:
    """The chosen context alone, with the user's own credential, no ticket and no proxy."""
    cluster = cluster_without_door(config)
    cluster.pop("proxy-url", None)
    cluster["server"] = f"https://{address}{config.path_prefix}"
    # Every control plane's certificate has this name. Not all have 127.0.0.1, or the balancer's.
    if cluster.get("tls-server-name") in (None, "", DOOR_NAME):
        cluster["tls-server-name"] = CONTROL_PLANE_NAME
    context = named_entries(config.document, "context").get(config.context_name, {})
    # Some clients take an empty name for a missing one.
    context_name, cluster_name, user_name = (
        name or "default" for name in (config.context_name, config.cluster_name, config.user_name)
    )
    names = {"cluster": cluster_name, "user": user_name}
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": context_name,
        "clusters": [{"name": cluster_name, "cluster": cluster}],
        "users": [{"name": user_name, "user": without_carrier(config.user)}],
        "contexts": [{"name": context_name, "context": context | names}],
    }


@contextmanager
def private_kubeconfig(config: Kubeconfig, address: HostPort) -> Iterator[tuple[Path, Cleaner]]:
    """The file, in a folder of its own, for as long as the block or this process lasts."""
    text = dump(local_document(config, address))
    with _explained():
        folder = Path(tempfile.mkdtemp(prefix="kubegate-run-"))
    with closing(Cleaner(folder)) as cleaner:
        try:
            path = folder / "kubeconfig"
            with _explained():
                path.touch(0o600)
                path.write_text(text, encoding="utf-8")
            yield path, cleaner
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SettingError(
            f"cannot write the temporary kubeconfig ({describe(error)}); set TMPDIR"
        ) from None
