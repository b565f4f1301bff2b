"""Each parser as a function of bytes, with good inputs to start from.

A target may raise only its own error. One that reads a stream must also come to the same result
whether it gets the bytes whole or in pieces.
"""

import base64
import copy
import json
import ssl
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gevent
import h2.config
import h2.connection
from prometheus_client.parser import text_string_to_metric_families

from cli.setup.replaced import Replaced
from gateway.lockdown import peers
from gateway.oidc.jwks import KeySet, KeySetError
from gateway.tickets import configmap
from gateway.tickets.policy import Policy, PolicyError
from gateway.tickets.ticket import BadTicketError, UnverifiedToken
from gateway.tickets.verify import TicketRefusedError
from gateway.tunnel import egress, packets
from gateway.tunnel.view_metrics import Exposition
from kubegate.cluster import members, topology_sync
from kubegate.cluster.events import EventParser
from kubegate.cluster.http import HttpError, parse_object
from kubegate.cluster.kubeconfig import Kubeconfig
from kubegate.cluster.topology import Topology
from kubegate.link import frames, messages
from kubegate.link.connection import Link
from kubegate.runtime.errors import SettingError
from kubegate.runtime.state import decode_state
from kubegate.view.merge import merge
from kubegate.view.snapshot import parse_snapshot
from kubegate.wire.address import HostPort
from kubegate.wire.client_hello import ClientHelloError, ClientHelloParser
from kubegate.wire.ends import End, join
from kubegate.wire.http_connect import HeadError, parse_head
from kubegate.wire.proxy_header import V2_SIGNATURE, ProxyHeaderError, parse_optional_proxy_header
from proxy import balancer
from proxy.repoint.edit import EditError, ServerConfig, point_at
from proxy.repoint.record import Record
from tests.fuzz import door

SAMPLES = Path(__file__).parent.parent / "samples"
_ODD_VALUES = [None, True, 0, -1, 0.5, 10**400, float("inf"), float("nan"), "", "\ud800", [], {}]


@dataclass(frozen=True)
class Target:
    parse: Callable[[bytes], object]
    error: type[Exception] | tuple[()]
    seeds: Sequence[bytes]

    def __call__(self, data):
        with suppress(self.error):
            self.parse(data)


_REPORT = {
    "gate": {"state": "ready", "version": "1", "settings": {"mode": "audit"}},
    "agent": {"state": "down", "problems": [{"text": "a", "cure": "b"}]},
    "proxy": {"state": "ready", "sightings": [{"peer": "10.0.0.1:6443", "state": "down"}]},
}
_VIEW = json.dumps(
    {
        "format": 1,
        "control_plane": "cp1",
        "control_planes": {"cp1": ["10.0.0.1"], "cp2": ["10.0.0.2"]},
        "host": _REPORT,
        "proxies": {"w1": "1"},
        "reports": [_REPORT],
        "nodes": [["w1", ["10.0.0.3"], True, "1", 0, "", 0.0], ["w2", [], True, None, 0, "a", 1.0]],
    }
).encode()


def _view(data):
    snapshot = parse_snapshot(parse_object(data))
    try:
        return merge([snapshot], 0.0).to_json()
    except ValueError as error:  # Only the parser may refuse.
        raise AssertionError from error


def _node_metrics(data):
    exposition = Exposition()
    exposition.add_host("w1", {"agent": data.decode(errors="replace")}, control_plane=False)
    return list(text_string_to_metric_families(b"".join(exposition).decode()))


def swap_json_value(data, chance):
    """`data` with one value replaced by one of another kind, which flipping bytes seldom does."""
    try:
        root = [json.loads(data)]
    except (ValueError, RecursionError):
        return None
    parent, key = root, 0
    while isinstance(inner := parent[key], dict | list) and inner and chance.random() < 0.9:
        parent = inner
        key = chance.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
    parent[key] = copy.copy(chance.choice([*_ODD_VALUES, [inner], {"name": inner}]))
    return json.dumps(root[0]).encode()


def _both_ways(read, error):
    def outcome(pieces):
        try:
            return read(pieces)
        except error:
            return error

    def parse(data):
        step = len(data) // 200 + 1  # Byte by byte, unless that would be slow.
        cut = [data[at : at + step] for at in range(0, len(data), step)]
        assert outcome([data]) == outcome(cut), "the result depends on how the input is cut"
        return read([data])

    return parse


def _stream(read, error, *seeds):
    return Target(_both_ways(read, error), error, seeds)


def _growing(parse, pieces):
    """For a parser that is shown all the input so far, until it has an answer."""
    seen = b""
    for piece in pieces:
        if (seen := seen + piece) and (found := parse(seen)) is not None:
            return found
    return None


def _fed(parser_type, pieces):
    parser = parser_type()
    return repr([item for piece in pieces for item in parser.feed(piece)])  # NaN equals nothing.


def _client_hello(pieces):
    parser = ClientHelloParser()
    return next((hello for piece in pieces if (hello := parser.feed(piece)) is not None), None)


def _frames(pieces):
    """DATA comes out in pieces, so it is compared as one run of bytes."""
    reader, payload, others = frames.FrameReader(expect_preface=True), bytearray(), []
    for kind, flags, stream_id, body in (frame for p in pieces for frame in reader.feed(p)):
        if kind == frames.DATA:
            payload += body
        if kind != frames.DATA or flags & frames.END_STREAM:
            others.append((kind, flags, stream_id, len(payload) if kind == 0 else bytes(body)))
    return payload, others


def _accept(stream):
    stream.accept()
    join(End(), stream)


def _link(opens, data):
    """A whole link, h2 included. Whatever its peer sends, it may close but must not raise."""
    transport = End()
    link = Link(transport, opens=opens, on_stream=None if opens else _accept)

    def dial():
        with suppress(OSError):
            join(End(), link.open("pod:80", 5))

    dialling = gevent.spawn(dial if opens else lambda: None)
    for half in (data[: len(data) // 2], data[len(data) // 2 :]):
        gevent.sleep(0)
        if half:
            transport.peer.write(half)
    gevent.sleep(0)
    cause = link.cause
    transport.abort("the input has ended")
    dialling.get()
    return cause is None


def _conversation():
    """What a plain h2 client and server say to each other over one stream."""
    client = h2.connection.H2Connection(h2.config.H2Configuration(client_side=True))
    server = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
    client.initiate_connection()
    server.initiate_connection()
    client.send_headers(1, [(":method", "CONNECT"), (":authority", "pod:80")])
    server.receive_data(request := client.data_to_send())
    server.send_headers(1, [(":status", "200")])
    for side in (client, server):
        side.send_data(1, b"payload" * 20, pad_length=3)
        side.increment_flow_control_window(1000, 1)
        side.ping(b"12345678")
        side.send_data(1, b"the end", end_stream=True)
        side.reset_stream(1)
    return request + client.data_to_send(), server.data_to_send()


def _hello_record():
    context, sent = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.set_alpn_protocols(["kubegate.1", "http/1.1"])
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname="KUBERNETES").do_handshake()
    return sent.read()


def _claims(data):
    return UnverifiedToken("", "key", data).ticket()


def _node(data):
    obj = parse_object(data)
    topology = Topology()
    topology.set_node("w1", topology_sync.project_node(obj))
    topology.set_cni_ranges("w1", topology_sync.project_cilium_node(obj))
    topology.set_service_ranges("s", topology_sync.project_service(obj))
    return topology.nodes, members.members_of_endpoints(obj)


def _state(parse, sample):
    return Target(partial(decode_state, version=1, parse=parse), ValueError, [_sample(sample)])


def _sample(name):
    return (SAMPLES / name).read_bytes()


_CLIENT, _SERVER = _conversation()
_TICKET = _sample("ticket-v1.jwt").strip()
_OBJECT = json.dumps(
    {
        "metadata": {"name": "w1", "labels": {"node-role.kubernetes.io/control-plane": ""}},
        "spec": {"podCIDRs": ["10.0.1.0/24"], "ipam": {"podCIDRs": ["fd00::/64"]}},
        "status": {"addresses": [{"type": "InternalIP", "address": "::ffff:10.0.0.1"}]},
        "subsets": [{"addresses": [{"ip": "10.0.0.1"}], "ports": [{"port": 6443}]}],
    }
).encode()


def _text(parse):
    return lambda data: parse(data.decode("latin-1"))


TARGETS = {
    "proxy-header": _stream(
        partial(_growing, parse_optional_proxy_header),
        ProxyHeaderError,
        b"PROXY TCP6 2001:db8::1 2001:db8::2 40000 6443\r\n",
        V2_SIGNATURE + b"\x21\x11\x00\x10" + bytes(range(1, 13)) + b"\x04\x00\x01\x00",
    ),
    "client-hello": _stream(_client_hello, ClientHelloError, _hello_record()),
    "connect-head": _stream(
        partial(_growing, parse_head),
        HeadError,
        b"CONNECT [fd00::1]:10250 HTTP/1.1\r\nHost: h\r\nProxy-Authorization: Bearer a.b.c\r\n\r\n",
    ),
    "egress-opening": _stream(
        partial(_growing, egress.parse_first_bytes),
        HeadError,
        b"CONNECT w1:10250 HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n",
        _CLIENT,
    ),
    "frames": _stream(_frames, frames.ViolationError, _CLIENT),
    "link-server": Target(partial(_link, False), (), [_CLIENT]),
    "link-client": Target(partial(_link, True), (), [_SERVER]),
    "control": Target(
        messages.decode, messages.ControlError, _sample("control-v1.jsonl").splitlines()
    ),
    "view": Target(_view, (HttpError, ValueError), [_VIEW]),
    "node-metrics": Target(_node_metrics, (), [b'kubegate_ready{a="b",daemon="agent"} 1e+09']),
    "grpc": _stream(
        partial(_fed, packets.PacketParser),
        packets.PacketError,
        b"".join(packets.encode(packets.Packet(k, "tcp", "a:1", 7, 1)) for k in packets.PacketType),
    ),
    "watch": _stream(
        partial(_fed, EventParser), HttpError, b'{"type": "ADDED", "object": %s}\n' % _OBJECT * 2
    ),
    "objects": Target(_node, HttpError, [_OBJECT]),
    "address": Target(_text(HostPort.parse), ValueError, [b"[::ffff:10.0.0.1]:80", b"w1:10250"]),
    "ticket": Target(
        _text(lambda token: UnverifiedToken.parse(token).ticket()), BadTicketError, [_TICKET]
    ),
    "ticket-claims": Target(
        _claims, BadTicketError, [base64.urlsafe_b64decode(_TICKET.split(b".")[1] + b"==")]
    ),
    "carrier": Target(door.carrier, (), [door.CARRIER]),
    "token": Target(door.token, TicketRefusedError, [door.signed(door.HEADER, door.CLAIMS)]),
    "token-header": Target(door.token_header, TicketRefusedError, [door.HEADER]),
    "token-claims": Target(door.token_claims, TicketRefusedError, [door.CLAIMS]),
    "link-proof": Target(door.link_proof, (), [door.HEADER]),
    "renewal": Target(door.renewal, ValueError, [door.RENEWAL]),
    "jwks": Target(KeySet.parse, KeySetError, [door.JWKS]),
    "issuers": Target(_text(configmap.decode_issuers), PolicyError, [door.ISSUERS]),
    "kubeconfig": Target(
        partial(Kubeconfig.parse, path=Path("kubelet.conf")),
        SettingError,
        [_sample("kubelet.conf")],
    ),
    "kubeconfig-edit": Target(
        _text(
            partial(point_at, cluster="default-cluster", endpoint=ServerConfig("https://h", "k"))
        ),
        EditError,
        [_sample("kubelet.conf")],
    ),
    "state-members": _state(members.parse_saved_members, "members-v1.json"),
    "state-topology": _state(topology_sync.Snapshot.parse, "topology-v1.json"),
    "state-policy": _state(Policy.from_document, "policy-v1.json"),
    "state-lockdown": _state(peers.from_state, "lockdown-v1.json"),
    "state-repoint": _state(Record.parse, "repoint-v1.json"),
    "state-balancer": _state(balancer._parse, "proxy-balancer-v1.json"),
    "state-setup": _state(Replaced._parse, "setup-replaced-v1.json"),
}
