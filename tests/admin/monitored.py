"""Every daemon after a little of each kind of work, and what deploy/ asks of their metrics."""

import json
from contextlib import contextmanager

import pytest
import yaml

from demo.client import ConnectRefusedError
from demo.daemon import DaemonProcess
from demo.stack import Stack
from kubegate.wire.address import HostPort
from tests.support import REPOSITORY, eventually

DEPLOY = REPOSITORY / "deploy"


@contextmanager
def exercised_daemons():
    """Gives one of each daemon by its name, and the stack."""
    with Stack(control_planes=1, workers=1) as stack:
        host, worker = stack.control_planes[0], stack.workers[0]
        eventually(lambda: host.tunnel.metric("kubegate_tunnel_links") == 2, "both agents")
        with stack.ticket_client(stack.ticket("ci-deploy")) as client:
            logs = client.get(f"/api/v1/namespaces/default/pods/{worker.pod}/log")
            assert logs.status == 200
        with stack.client(worker.proxy_address) as client:
            assert client.get("/version").status == 200
        with pytest.raises(ConnectRefusedError):
            stack.ticket_client(None).get("/version")
        with pytest.raises(ConnectRefusedError):
            host.dial("unrouted.invalid:443")

        repoint = repoint_daemon(stack).start().wait_ready()
        yield host.daemons | worker.daemons | {"repoint": repoint}, stack


def repoint_daemon(stack, *flags):
    """A `kubegate repoint` for the first worker, on a kubeconfig of its own. Not yet started."""
    worker, server = stack.workers[0], f"https://{stack.control_planes[0].address}"
    kubeconfig = stack.authority.kubeconfig("repointed", worker.identity, server)
    flags += ("--kubeconfig", kubeconfig, "--state-dir", stack.dir, "--restart-command", "true")
    admin = HostPort(worker.ip, stack.workspace.free_port())
    arguments = ["repoint", *flags, "--proxy", worker.proxy_address]
    return DaemonProcess(stack.workspace, "repoint", arguments, admin)


def alert_rules():
    groups = yaml.safe_load((DEPLOY / "alerts.yaml").read_text())["groups"]
    return [rule for group in groups for rule in group["rules"] if "alert" in rule]


def dashboard_queries():
    panels = json.loads((DEPLOY / "dashboard.json").read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel.get("targets", ())]
