"""What lockdown decides and prints. Nothing here runs nft; tests/cluster sends the packets."""

import json
import re
from collections import Counter
from ipaddress import ip_address, ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cli.main import main
from demo import objects
from demo.stack import Stack
from demo.store import StatusError
from gateway.lockdown import peers
from gateway.lockdown.plan import IP_PROTOCOLS, LockdownSettings, NodeRole, Peers, PortRange
from gateway.lockdown.ruleset import render
from gateway.tickets.policy import Admission
from kubegate.cluster.api import Api, ApiError
from kubegate.cluster.topology import Bounds, Node
from kubegate.runtime.state import decode_state
from kubegate.runtime.tasks import Tasks
from tests.support import REPOSITORY, eventually
from tests.tickets.test_verify import json_values

NOW = 1_700_000_000
SAMPLE = (REPOSITORY / "tests" / "samples" / "lockdown-v1.json").read_bytes()
FIRST, SECOND = ip_address("192.0.2.11"), ip_address("192.0.2.12")
WORKER = LockdownSettings(NodeRole.WORKER)


@pytest.fixture(scope="module")
def stack():
    with Stack(control_planes=2, workers=2, parts=[]) as stack:
        yield stack


@pytest.fixture
def printed(stack, capsys, monkeypatch):
    monkeypatch.setenv("KUBEGATE_CONFIG", "/dev/null")

    def run(*flags, code=0):
        usual = ["--role=control-plane", f"--kubeconfig={stack.kubeconfig}"]
        assert main(["lockdown", "print", *usual, *flags]) == code
        return capsys.readouterr()

    return run


def members(script, name):
    listed = re.search(rf"set {name} {{.*?elements = {{(.*?)}}", script, re.DOTALL)[1]
    return [element.strip() for element in listed.split(",")[:-1]]


def test_print_follows_the_cluster_and_names_only_its_own_table(stack, printed):
    script = printed("--load-balancer=none", "--etcd-port=12379").out
    assert set(re.findall(r"table (\w+ \w+)", script)) == {"inet kubegate"}
    assert "tcp dport 12379 ip saddr @control_planes_v4 accept" in script
    assert "2380" not in script

    def holds(name, host):
        return any(ip_address(host.ip) in ip_network(text) for text in members(script, name))

    assert all(holds("nodes_v4", host) for host in stack.hosts)
    assert [
        host for host in stack.hosts if holds("control_planes_v4", host)
    ] == stack.control_planes


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ([], "needs --load-balancer"),
        (["--load-balancer=none", "--load-balancer=192.0.2.2"], "not both"),
        (["--load-balancer=none", "--ssh-source=192.0.2.0/24"], "without --default-deny"),
        (["--load-balancer=none", "--etcd-port=6443"], "port 6443 is given to two"),
        (["--allow=80/sctp"], "not a port"),
        (["--allow=256/ip"], "or an IP protocol"),
        (["--allow=90-80"], "not a port"),
        (["--allow=80@"], "not an address range"),
        (["--allow=80@node"], "the named sources are"),
    ],
)
def test_a_bad_setting_is_one_sentence(printed, flags, complaint):
    outcome = printed(*flags, code=2)
    assert complaint in outcome.err
    assert (outcome.out, outcome.err.count("\n")) == ("", 1)


def test_a_control_plane_does_not_make_do_with_a_kubelets_view(stack, printed):
    flags = ["--load-balancer=none", f"--kubeconfig={stack.control_planes[0].kubeconfig}"]
    assert "cannot list Nodes" in printed(*flags, code=2).err


def test_nothing_is_made_of_a_cluster_that_cannot_be_read(stack, printed):
    api = stack.control_planes[0].api
    api.unauthorized.add("operator")
    try:
        outcome = printed("--load-balancer=none", code=1)
    finally:
        api.unauthorized.clear()
    assert (outcome.out, "nothing was changed" in outcome.err) == ("", True)


def test_a_nodes_claims_count_only_within_the_bounds():
    ranges = ip_network("10.244.1.0/24"), ip_network("0.0.0.0/0")
    node = Node("w1", addresses=(FIRST, ip_address("198.51.100.9")), pod_ranges=ranges)
    bounds = Bounds(node_cidrs=(ip_network("192.0.2.0/24"),))
    found = peers.gather(bounds, [node], [SECOND], [[ip_network("203.0.113.0/24")]], {})
    assert found == Peers(frozenset([SECOND]), frozenset([FIRST]), frozenset(ranges[:1]))


def test_overlapping_claims_merge_and_a_scope_never_reaches_nft():
    ranges = ["10.244.0.0/16", "10.244.1.0/24", "fd00::%}; flush ruleset;/64"]
    found = Peers(
        nodes=frozenset([ip_address("10.244.0.9")]), pod_ranges=frozenset(map(ip_network, ranges))
    )
    script = render(WORKER, found, NOW)
    assert members(script, "inside_v4") == ["10.244.0.0/16"]
    assert members(script, "inside_v6") == ["fd00::/64"]


def test_an_ended_admission_is_left_out_rather_than_given_no_timeout():
    admitted = {FIRST: Admission(NOW), SECOND: Admission(NOW + 0.2)}
    script = render(WORKER, Peers(admitted=admitted), NOW)
    assert members(script, "admitted_nodes_v4") == [f"{SECOND} timeout 1s"]


def test_a_control_plane_that_leaves_the_endpoints_lingers_for_a_while():
    both, one = Peers(frozenset([FIRST, SECOND])), Peers(frozenset([FIRST]))
    after = peers.with_lingering(both, one, NOW)
    assert list(after.admitted) == [SECOND]
    assert peers.with_lingering(after, one, NOW + peers.LINGER_SECONDS - 1) == after
    assert peers.with_lingering(after, one, NOW + peers.LINGER_SECONDS) == one
    assert peers.with_lingering(after, both, NOW + 1) == both


def test_etcd_stays_open_to_a_restarting_api_server_at_an_address_that_no_node_lists():
    with Stack(control_planes=2, workers=0, parts=[]) as stack:
        own = [host.ip for host in stack.control_planes]
        labelled = ip_address(own[1])

        def advertise(*addresses):
            stack.store.put(objects.endpoints(addresses, 6443))

        advertise(*own, str(SECOND))
        view, tasks = (
            peers.ClusterView(Api.from_kubeconfig(stack.kubeconfig), Bounds(), None),
            Tasks(),
        )
        view.start(tasks)
        try:
            assert SECOND in eventually(view.peers).control_planes
            advertise(own[0])
            eventually(lambda: SECOND not in view.peers().control_planes)
            stack.store.delete("nodes", stack.control_planes[1].name)
            eventually(lambda: labelled not in view.peers().control_planes)
            admitted = view.peers().admitted
            assert {ip: entry.control_plane for ip, entry in admitted.items()} == {SECOND: True}
        finally:
            tasks.stop()


def test_a_floating_address_that_a_balancer_sends_from_is_no_control_plane():
    settings = LockdownSettings(
        NodeRole.CONTROL_PLANE, (ip_network(FIRST),), floating_ips=(FIRST, SECOND)
    )
    assert members(render(settings, Peers(), NOW), "control_planes_v4") == [str(SECOND)]


@pytest.mark.parametrize("status", [404, 429, 500, 503, 200])
def test_an_answer_that_says_nothing_takes_nobody_out_of_the_table(stack, monkeypatch, status):
    monkeypatch.setattr(peers, "POLL_SECONDS", 0.02)
    server, worker = stack.control_planes[0].api, stack.workers[0]
    api, tasks = Api.from_kubeconfig(stack.kubeconfig), Tasks()
    views = [peers.NodeView(api, Bounds(), None, worker.name)]
    known = [peers.read_as_node(api, Bounds(), worker.name)]
    if status != 200:  # An empty list is an answer.
        known.append(peers.read_cluster(api, Bounds()))
        views.append(peers.ClusterView(api, Bounds(), known[-1]))
    asked = Counter()

    def say_nothing(request, query):
        asked[query.resource] += 1
        if status != 200:
            raise StatusError(status, "Unavailable", "try again")
        request.reply(200, {})

    try:
        views[0].start(tasks)
        eventually(views[0].peers)
        monkeypatch.setattr(server, "_serve_objects", say_nothing)
        for view in views[1:]:
            view.start(tasks)
        eventually(lambda: asked["nodes"] > 10)
        assert [view.peers() for view in views] == known
    finally:
        tasks.stop()


@pytest.mark.parametrize("resource", ["nodes", "endpoints", "configmaps"])
def test_one_empty_answer_among_good_ones_is_an_error(stack, monkeypatch, resource):
    server, api = stack.control_planes[0].api, Api.from_kubeconfig(stack.kubeconfig)
    serve = server._serve_objects

    def say_nothing(request, query):
        return request.reply(200, {}) if query.resource == resource else serve(request, query)

    monkeypatch.setattr(server, "_serve_objects", say_nothing)
    with pytest.raises(ApiError, match=f"/{resource}/.*: the answer is not that object"):
        peers.read_as_node(api, peers.with_pod_subnet(api, Bounds()), stack.workers[0].name)


def test_the_sample_state_reads():
    saved = decode_state(SAMPLE, peers.STATE_VERSION, peers.from_state)
    assert saved == Peers(
        frozenset([FIRST]),
        frozenset([FIRST, ip_address("2001:db8::101")]),
        frozenset([ip_network("10.244.1.0/24")]),
        {ip_address("2001:db8::14"): Admission(NOW + 3600, control_plane=True)},
    )
    assert peers.from_state(peers.to_state(saved)) == saved


@given(st.dictionaries(st.sampled_from(list(json.loads(SAMPLE))), json_values))
def test_damaged_state_is_rejected_or_still_names_a_machine(changes):
    data = json.dumps(json.loads(SAMPLE) | changes).encode()
    try:
        saved = decode_state(data, peers.STATE_VERSION, peers.from_state)
    except ValueError:
        return
    assert saved.nodes or saved.control_planes


@given(st.text(max_size=12) | st.from_regex(r"\d{1,6}(-\d{0,6})?(/(tcp|udp|ip|))?", fullmatch=True))
def test_any_text_is_a_valid_port_or_a_value_error(text):
    try:
        port = PortRange.parse(text)
    except ValueError:
        return
    if port.numbers is None:
        assert 0 <= int(IP_PROTOCOLS.get(port.protocol, port.protocol)) <= 255
        return
    assert port.protocol in ("tcp", "udp")
    assert 1 <= port.numbers[0] <= port.numbers[1] <= 65535
