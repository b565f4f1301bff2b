"""A person outside a stand-in cluster, who uses `kubegate run`."""

import json
import signal
import sys
from contextlib import closing, contextmanager
from pathlib import Path

from demo.stack import OUTSIDER
from tests.login.laptop import Laptop, finish
from tests.run import client

GET_VERSION = (sys.executable, client.__file__, "/version")


class Outsider(Laptop):
    """A laptop with a plain kubeconfig for the balancer, and a ticket in the file `ticket`."""

    def __init__(self, home, stack, source=OUTSIDER):
        super().__init__(home)
        self.stack = stack
        self.balancer = stack.balancer.address_for(source)
        self.temporary = self.home / "tmp"
        self.temporary.mkdir()
        self.env["TMPDIR"] = str(self.temporary)
        self.ticket = self.home / "ticket"
        self.kubeconfig.parent.mkdir()
        self.use_server(self.balancer)

    def start(self, *command, **options):
        """A test run in a shell's background ignores SIGINT, and would hand that down."""
        return super().start("env", "--default-signal", *command, **options)

    def use_server(self, address, **cluster):
        document = json.loads(self.stack.kubeconfig.read_text())
        document["clusters"][0]["cluster"] |= {"server": f"https://{address}", **cluster}
        document["contexts"][0]["context"]["namespace"] = "web"
        self.kubeconfig.write_text(json.dumps(document))

    def use_ticket(self, ticket):
        """Put it into the kubeconfig's proxy-url, as `ticket kubeconfig` does."""
        door = {"proxy-url": f"https://ticket:{ticket}@{self.balancer}"}
        self.use_server(self.balancer, **door, **{"tls-server-name": "KUBERNETES"})

    def save_ticket(self, ticket):
        (scratch := self.home / "next").write_text(ticket)
        scratch.replace(self.ticket)

    def server_name(self, *flags, **options):
        """Which API server answers a command that runs under `kubegate run`."""
        result = self.run("kubegate", "run", *flags, "--", *GET_VERSION, **options)
        return json.loads(result.stdout)["server"]

    @contextmanager
    def forwarding(self, *flags, **options):
        """`kubegate run` with no command. Gives its kubeconfig, and leaves its output in `said`."""
        process = self.forwarder = self.start("kubegate", "run", *flags, **options)
        try:
            path = process.stdout.readline().strip()
            assert path, process.stderr.read()
            yield Path(path)
        finally:
            process.send_signal(signal.SIGTERM)
            self.said = finish(process).stderr

    @contextmanager
    def connected(self, *flags, **options):
        with self.forwarding(*flags, **options) as path, closing(client.connect(path)) as http:
            yield http
