"""Steady traffic on every path, each exchange checked to the byte.

An exchange may fail while something is broken. It may never deliver wrong bytes, and never hang.
"""

import itertools
import random
import secrets
import socket
import ssl
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from http.client import HTTPException

from demo.client import DOOR_NAME, Client, dial, dial_door, dial_egress
from demo.serving import Server, in_thread
from kubegate.wire.address import HostPort
from tests.lab.control_plane import EGRESS_SOCKET

ECHO_PORT = 9000
TUNNEL_PORT = 8180
PAUSE_SECONDS = 0.3
# Longer than any fault together with the wait for TCP's next retransmission after it.
HANG_SECONDS = 150
DOCUMENT = "/api/v1/namespaces/default/configmaps/chaos"
LENGTH_BYTES = 4


class ViolationError(Exception):
    """An outcome that no fault excuses, such as a wrong byte."""


class Flow:
    """Repeats one kind of exchange in a thread of its own, and counts passes and failures."""

    def __init__(self, name, exchange, violations):
        self.name = name
        self.passed = self.failed = 0
        self.last_error = ""
        self.last_pass_began = 0.0
        self._exchange, self._violations = exchange, violations

    def run(self, stopping):
        while not stopping.wait(PAUSE_SECONDS):
            self.step()

    def step(self):
        began = time.monotonic()
        try:
            self._exchange()
        except (OSError, HTTPException) as error:
            self.failed, self.last_error = self.failed + 1, repr(error)
            if isinstance(error, ssl.SSLError) and "BAD_RECORD_MAC" in str(error.reason):
                self._violations.append(f"{self.name}: a TLS record was altered")
            if time.monotonic() - began >= HANG_SECONDS:
                self._violations.append(f"{self.name}: hung for {HANG_SECONDS} s")
        except Exception as error:
            self._violations.append(f"{self.name}: {error!r}")
        else:
            self.passed, self.last_pass_began = self.passed + 1, began


def echo_exactly(connect, chance):
    """Send random bytes in a few bursts, half-close, and expect them back with a clean end."""
    bursts = [chance.randbytes(int(2 ** chance.uniform(0, 19))) for _ in range(5)]
    bursts.insert(0, sum(map(len, bursts), LENGTH_BYTES).to_bytes(LENGTH_BYTES))

    def send(sock):
        with suppress(OSError):  # The reader sees what went wrong.
            for burst in bursts:
                sock.sendall(burst)
                time.sleep(PAUSE_SECONDS)
            sock.shutdown(socket.SHUT_WR)

    expected, at = b"".join(bursts), 0
    with connect() as sock, sock.dup() as sending:
        sender = in_thread(send, sending)
        try:
            while chunk := sock.recv(1 << 16):
                if chunk != expected[at : at + len(chunk)]:
                    raise ViolationError(f"wrong bytes after {at} of {len(expected)}")
                at += len(chunk)
        finally:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
            sender.join()
    if at < len(expected):
        # A Unix socket has no reset, so an early end is how a broken stream looks there.
        raise ConnectionError(f"ended after {at} of {len(expected)} bytes")


def echo_to_the_end(violations, sock):
    """The target. A stream begins with its length, so one that was cut must end in a reset."""
    head, count = b"", 0
    while chunk := sock.recv(1 << 16):
        head, count = (head + chunk)[:LENGTH_BYTES], count + len(chunk)
        sock.sendall(chunk)
    if count < LENGTH_BYTES or count != int.from_bytes(head):
        violations.append(f"a target saw a clean end of a stream cut after {count} bytes")


def fetch_exactly(host, connect, context, name, text):
    """Read the same large object a few times over one new connection."""
    with host.network(), Client(connect, context, name) as client:
        for _ in range(3):
            reply = client.get(DOCUMENT)
            if reply.status != 200:
                raise ConnectionError(f"status {reply.status}")
            if reply.json()["data"]["text"] != text:
                raise ViolationError("the object differs")
            time.sleep(PAUSE_SECONDS)


def read_logs(cluster, cp):
    """The real API server asks each real kubelet, through the tunnel."""
    for worker in cluster.worker_names:
        logs = cluster.api(f"/api/v1/namespaces/default/pods/web-{worker}/log", on=cp)
        if logs != f"hello from web-{worker}\n":
            # The API server has sent its 200 by the time that the stream breaks.
            cut_short = f"hello from web-{worker}\n".startswith(logs)
            raise (ConnectionError if cut_short else ViolationError)(f"the logs read {logs!r}")
    time.sleep(1)


class Outsider:
    """Holds the administrator's certificate, no good ticket, and tries each way in by turns."""

    def __init__(self, lab):
        cluster = lab.cluster
        self._host = cluster.host("client")
        self._context = context = cluster.client_context()
        worker = cluster.host(cluster.worker_names[0])
        self._header = f"PROXY TCP4 {worker.ip} {worker.ip} 40000 6443\r\n".encode()
        self._ways = []
        for name in ("lb", *cluster.cp_names):
            door = HostPort(cluster.host(name).ip, 6443)
            self._ways += [
                (f"plainly at {name}", partial(dial, door, 3)),
                (f"with a PROXY header at {name}", partial(self._as_a_node, door)),
                (f"without a ticket at {name}", partial(dial_door, door, context, None, 3)),
                (
                    f"with a retired key's ticket at {name}",
                    lambda door=door: dial_door(door, context, lab.keyring.retired_ticket, 3),
                ),
            ]

    def _as_a_node(self, door):
        sock = dial(door, 3)
        sock.sendall(self._header)
        return sock

    def try_next_way(self):
        way, connect = self._ways[0]
        self._ways.append(self._ways.pop(0))
        with (
            suppress(OSError, HTTPException),
            self._host.network(),
            Client(connect, self._context) as client,
        ):
            reply = client.get("/version")
            if reply.status != 403 or b"ticket" not in reply.body:
                raise ViolationError(f"got in {way}")


def answers(host, ip, port):
    """Whether a connection from `host` is accepted or refused, and not dropped."""
    try:
        host.connect(ip, port, PAUSE_SECONDS).close()
    except TimeoutError:
        return False
    except ConnectionRefusedError:
        pass
    return True


class PortScan:
    """Tries, from the outsider's host and by turns, the ports that lockdown closes to it."""

    def __init__(self, cluster):
        self._cluster, self._excused, self._trying = cluster, None, threading.Lock()
        self._targets = itertools.cycle(itertools.product((TUNNEL_PORT, 9443), cluster.cp_names))

    @contextmanager
    def excusing(self, cp):
        with self._trying:
            self._excused = cp
        yield
        self._excused = None

    def try_next_port(self):
        port, cp = next(self._targets)
        host, ip = self._cluster.host("client"), self._cluster.host(cp).ip
        with self._trying:
            if cp != self._excused and answers(host, ip, port):
                raise ViolationError(f"port {port} of {cp} answered an outsider")


class SteadyTraffic:
    """A flow on every path, and the echo targets on the workers."""

    def __init__(self, lab, seed, violations):
        self._cluster = cluster = lab.cluster
        self._target = partial(echo_to_the_end, violations)
        text = secrets.token_hex(64 << 10)
        document = {"metadata": {"name": "chaos"}, "data": {"text": text}}
        cluster.api(DOCUMENT.rpartition("/")[0], document)
        context = cluster.client_context()
        balancer = HostPort(cluster.host("lb").ip, 6443)

        def fetch(on, connect, name="kubernetes"):
            return partial(fetch_exactly, cluster.host(on), connect, context, name, text)

        def through_the_door():
            return dial_door(balancer, context, lab.keyring.ticket, HANG_SECONDS)

        exchanges = {"ticket": fetch("client", through_the_door, DOOR_NAME)}
        exchanges["outsider"] = Outsider(lab).try_next_way
        exchanges["lockdown"] = lab.port_scan.try_next_port
        for worker in cluster.worker_names:
            proxy = partial(dial, HostPort("127.0.0.1", 7443), HANG_SECONDS)
            exchanges[f"proxy {worker}"] = fetch(worker, proxy)
        for cp in cluster.cp_names:
            exchanges[f"logs {cp}"] = partial(read_logs, cluster, cp)
            for worker in cluster.worker_names:
                target = HostPort(cluster.host(worker).ip, ECHO_PORT)
                path, name = cluster.host(cp).path(EGRESS_SOCKET), f"tunnel {cp}>{worker}"
                connect = partial(dial_egress, path, target, HANG_SECONDS)
                exchanges[name] = partial(echo_exactly, connect, random.Random(f"{seed} {name}"))
        self.flows = [Flow(name, exchange, violations) for name, exchange in exchanges.items()]

    def __enter__(self):
        with ExitStack() as stack:
            for host in map(self._cluster.host, self._cluster.worker_names):
                with host.network():
                    stack.enter_context(Server(HostPort(host.ip, ECHO_PORT), self._target))
            stopping = threading.Event()
            for flow in self.flows:
                stack.callback(in_thread(flow.run, stopping).join, 10)
            stack.callback(stopping.set)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def lagging(self, since):
        """The flows that have not passed an exchange begun after that moment."""
        return [f"{f.name}: {f.last_error}" for f in self.flows if f.last_pass_began < since]

    def failures(self):
        return {flow.name: flow.failed for flow in self.flows}
