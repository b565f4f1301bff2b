"""Questions to a worker's proxy, and a client of it, for the failover tests."""

import http.client
import json
from contextlib import ExitStack, closing, contextmanager, suppress

from tests.lab import wait_for
from tests.lab.deployment import PROXY_URL

SERVICES = "/api/v1/namespaces/default/services"


class Worker:
    def __init__(self, lab, name):
        self.cluster, self.name = lab.cluster, name
        self.proxy = lab.daemon("proxy", name)

    def row(self, cp):
        rows = self.proxy.status()["tables"]["control_planes"]
        address = f"{self.cluster.host(cp).ip}:6443"
        return next((row for row in rows if row["address"] == address), {})

    def await_state(self, state, *cps):
        for cp in cps or self.cluster.cp_names:
            wait_for(f"{state} {cp}", lambda cp=cp: self.row(cp).get("state") == state, timeout=120)

    def connect(self):
        """One TLS connection through the proxy, as the kubelet. It never reconnects."""
        cluster = self.cluster
        context = cluster.ca.client_context(cluster.node_identities[self.name])
        connection = http.client.HTTPConnection("kubernetes")
        connection.auto_open = 0
        sock = cluster.host(self.name).connect("127.0.0.1", 7443, timeout=30)
        connection.sock = context.wrap_socket(sock, server_hostname="kubernetes")
        return connection

    def server_of(self, connection):
        """Which control plane answers on this connection."""
        connection.request("GET", "/api")
        address = json.load(connection.getresponse())["serverAddressByClientCIDRs"][0]
        ip = address["serverAddress"].partition(":")[0]
        return next(cp for cp in self.cluster.cp_names if self.cluster.host(cp).ip == ip)

    def ask(self):
        with closing(self.connect()) as connection:
            return self.server_of(connection)

    def connect_to(self, cp):
        """The emptiest comes first, so holding on to the misses gives each its turn."""
        with ExitStack() as misses:

            def attempt():
                connection = self.connect()
                if self.server_of(connection) == cp:
                    return connection
                misses.callback(connection.close)
                return None

            return wait_for(f"connection to {cp}", attempt)

    @contextmanager
    def quiet_streams(self, pod):
        """A watch and an exec through the proxy, which say nothing until the block has ended."""
        cluster, host = self.cluster, self.cluster.host(self.name)
        kubeconfig = cluster.write_kubeconfig(host, "/run/admin.conf", cluster.admin, PROXY_URL)
        script = "echo begun; until test -e /tmp/go; do sleep 0.2; done; rm /tmp/go; echo ended"
        command = ["kubectl", f"--kubeconfig={kubeconfig}", "exec", pod, "--", "sh", "-c", script]
        host.log("quiet").unlink(missing_ok=True)
        kubectl = host.spawn(command, name="quiet")
        host.await_daemon("quiet", lambda: "begun" in host.read_log("quiet"))
        selector = "fieldSelector=metadata.name=awaited"
        with closing(self.connect()) as connection:
            connection.request("GET", f"{SERVICES}?watch=1&resourceVersion=0&{selector}")
            watch = connection.getresponse()
            yield
            service = {"metadata": {"name": "awaited"}, "spec": {"ports": [{"port": 80}]}}
            cluster.api(SERVICES, service)
            assert b'"awaited"' in (line := watch.readline()), line
            cluster.api(f"{SERVICES}/awaited", method="DELETE")
        cluster.kubectl("exec", pod, "--", "touch", "/tmp/go", on=cluster.cp_names[-1])
        assert kubectl.wait(30) == 0
        assert host.read_log("quiet").split() == ["begun", "ended"]


def await_closed(connection):
    """Return once the other side has ended the connection. A timeout is a failure."""
    with closing(connection), suppress(ConnectionError):
        assert not connection.sock.recv(1)
