"""A stack with a reader of its view, and the release's source to run some of its daemons from."""

import subprocess

from kubegate.cluster.identity import Credentials
from kubegate.view.client import ClusterReader
from tests.compat.released import RELEASE
from tests.support import REPOSITORY, eventually


def laptop_kubeconfig(stack):
    """The administrator's, through the balancer, which takes the control planes in turn."""
    server = f"https://{stack.balancer.address_for(stack.workers[0].ip)}"
    return stack.authority.kubeconfig("laptop", stack.operator, server)


def reader_of(stack, servers=()):
    return ClusterReader(Credentials.for_command(laptop_kubeconfig(stack)), servers, timeout=30)


def states(view):
    return {(n.name, str(name)): part.state for n in view.nodes for name, part in n.parts.items()}


def hops(view):
    return {hop.name: hop.state for path in view.paths for hop in path.hops}


def node(view, name):
    return next(each for each in view.nodes if each.name == name)


def view_when(reader, holds):
    def look():
        view = reader.view()
        if not (view.nodes and holds(view)):
            raise OSError(f"{states(view)} {view.findings} {view.drift} {view.unseen}")
        return view

    return eventually(look, "the view", timeout=90)


def released_source(folder):
    command = ["git", "-c", "safe.directory=*", "archive", RELEASE]
    archive = subprocess.run(command, cwd=REPOSITORY, capture_output=True, check=True)
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder
