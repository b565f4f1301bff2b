"""What the view makes of the tunnels' snapshots, and what a node can and cannot say in it."""

import json
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from admin.host_answers import summarize
from cli.cluster_status import lines
from gateway.gate.balancer import Balancers, PeerTable
from gateway.gate.report import ProcessReport
from gateway.gate.settings import Settings
from gateway.gate.sightings import balancer_sighting, observe
from gateway.tunnel import view_reports
from gateway.tunnel.view_metrics import MAX_SAMPLES, Exposition
from kubegate.link.messages import Readiness
from kubegate.view.merge import merge
from kubegate.view.model import State
from kubegate.view.reports import (
    MAX_REPORT_BYTES,
    Observations,
    Sighting,
    encode_report,
    parse_report,
)
from kubegate.view.snapshot import parse_snapshot
from kubegate.wire.address import HostPort, parse_ip
from tests.view.scenes import hops, node, states

PLANES = {"cp1": "10.0.0.1", "cp2": "10.0.0.2", "cp3": "10.0.0.3"}
DOWN = {"state": "down", "problems": [{"text": "it is not running", "cure": "start it"}]}


def part(**fields):
    return {"state": "ready", "version": "0.2.0", **fields}


def seeing(port, **unusual):
    usual = {"state": "ready", "release": "0.2.0"}
    return part(
        sightings=[
            {"peer": f"{ip}:{port}", **({"state": unusual[name]} if name in unusual else usual)}
            for name, ip in PLANES.items()
        ]
    )


def gate(api="ready", balancer="ready", **settings):
    sightings = [{"peer": "API server", "state": api}, {"peer": "balancer", "state": balancer}]
    return part(settings={"mode": "enforce", **settings}, sightings=sightings)


@pytest.fixture
def hosts():
    planes = {name: {"gate": gate(), "tunnel": part(), "agent": seeing(8180)} for name in PLANES}
    workers = {f"w{n}": {"agent": seeing(8180), "proxy": seeing(6443)} for n in (1, 2, 3)}
    return planes | workers


def snapshot(hosts, of="cp1", unlinked=(), deleted=(), proxies=None, **fields):
    linked = [name for name in hosts if "proxy" in hosts[name]] if proxies is None else proxies
    rows = [
        [name, [], name not in deleted, "0.2.0", place, "", 0.0]
        if name not in unlinked
        else [name, [], True, None, place, "its link ended", 1.0]
        for place, name in enumerate(hosts)
    ]
    document = {
        "format": 1,
        "control_plane": of,
        "control_planes": {name: [ip] for name, ip in PLANES.items()},
        "host": hosts[of],
        "proxies": dict.fromkeys(linked, "0.2.0"),
        "reports": list(hosts.values()),
        "nodes": rows,
    }
    return parse_snapshot(json.loads(json.dumps(document | fields)))


def view_of(hosts, **options):
    return merge([snapshot(hosts, **options)], 0.0)


def found(view):
    return [(finding.state, finding.part, *finding.nodes) for finding in view.findings]


def test_one_tunnel_is_enough_and_what_was_never_installed_is_not_dead(hosts):
    view = view_of(hosts)
    assert (view.ok, view.findings, view.drift, view.unseen) == (True, (), (), ())
    assert (hops(view)["repoint"], hops(view)["link"]) == (State.ABSENT, State.READY)
    assert [plane.answered for plane in view.control_planes] == [True, False, False]


def test_a_control_plane_without_power_is_reported_as_itself_and_not_on_each_node(hosts):
    for host in hosts.values():
        host["agent"] = seeing(8180, cp2="down")
        host |= {"proxy": seeing(6443, cp2="down")} if "proxy" in host else {}
    view = view_of(hosts, unlinked=["cp2"])
    assert found(view) == [(State.DOWN, name, "cp2") for name in ("gate", "tunnel", "agent")]
    assert [each.name for each in view.nodes if each.state.is_wrong] == ["cp2"]
    assert node(view, "w1").reach["cp2"].proxy is State.DOWN
    assert (view.paths[0].hops[-1].state, view.paths[0].hops[-1].nodes) == (State.UNKNOWN, ("cp2",))
    assert "nothing reports from cp2" in view.unseen[0].text


def test_a_node_that_alone_misses_a_control_plane_has_the_problem_itself(hosts):
    hosts["w1"] = {"agent": seeing(8180, cp2="down"), "proxy": seeing(6443, cp2="down")}
    for view in (view_of(hosts), view_of(hosts, unlinked=["cp2"])):
        assert not states(view)["cp2", "gate"].is_wrong
        assert not states(view)["cp2", "tunnel"].is_wrong
        assert found(view)[-2:] == [(State.ATTENTION, name, "w1") for name in ("agent", "proxy")]
        assert hops(view)["link"] is State.DOWN


def test_an_api_server_behind_a_dead_gate_is_not_green_with_or_without_proxies(hosts):
    hosts["cp2"]["gate"] = DOWN
    for name in ("w1", "w2", "w3"):
        hosts[name]["proxy"] = seeing(6443, cp2="down")
    for view in (view_of(hosts), view_of({name: hosts[name] for name in PLANES})):
        hop = view.paths[0].hops[-1]
        assert (hop.state, hop.nodes) == (State.UNKNOWN, ("cp2",))
        assert found(view) == [(State.DOWN, "gate", "cp2")]


def test_api_servers_that_nothing_looks_at_are_named_and_not_wrong():
    view = view_of({name: {"tunnel": part(), "agent": seeing(8180)} for name in PLANES})
    assert view.ok
    assert view.paths[0].hops[-1].detail == "1 of 3 ready, and not seen on cp2, cp3"


@pytest.mark.parametrize("name", ["agent", "proxy"])
@pytest.mark.parametrize("peer", ["10.0.0.9:6443", "cp.example:6443", "10.0.0.2:7000"])
def test_a_failing_address_that_stands_for_no_control_plane_is_the_nodes_problem(hosts, name, peer):
    hosts["w1"][name]["sightings"].append({"peer": peer, "state": "down", "detail": "refused"})
    view = view_of(hosts)
    assert (view.ok, found(view)) == (False, [(State.ATTENTION, name, "w1")])
    assert view.findings[0].text == f"it cannot use {peer}: refused"


def test_a_relay_does_not_hide_an_agent_that_fails_to_link(hosts):
    hosts["w1"]["agent"] = seeing(8180, cp1="down")
    snapshots = [snapshot(hosts, unlinked=["w1"], has_relay=True), snapshot(hosts, of="cp2")]
    assert found(merge(snapshots, 0.0)) == [(State.ATTENTION, "agent", "w1")]


def test_a_report_leaves_out_only_the_warnings_that_a_sighting_repeats():
    texts = [f"no link to {peer}" for peer in ("10.0.0.1:81", "110.0.0.1:81", "10.0.0.1:8180")]
    warnings = [{"text": text, "cure": "", "severity": "warning"} for text in texts]
    observed = Observations(sightings=(Sighting("10.0.0.1:81", State.DOWN),))
    report = summarize({"problems": warnings, "version": "0.2.0"}, observed)
    assert [each.text for each in report.problems] == texts[1:]


def test_a_dead_agent_does_not_hide_the_proxy_beside_it(hosts):
    for name in ("w1", "w2", "w3"):
        hosts[name]["repoint"] = part()
    view = view_of(hosts, unlinked=["w1", "w2"], proxies=["w1", "w3"])
    assert [states(view)["w1", name] for name in ("agent", "proxy", "repoint")] == [
        State.DOWN,
        State.READY,
        State.UNKNOWN,
    ]
    assert (states(view)["w2", "proxy"], view.drift) == (State.DOWN, ())


def test_a_node_that_one_tunnel_lacks_is_taken_from_another(hosts):
    view = merge([snapshot(hosts, unlinked=["w1"]), snapshot(hosts, of="cp2")], 0.0)
    assert [(f.nodes, f.text) for f in view.findings] == [(("w1",), "it has no link to cp1")]
    assert not view.unseen


def test_an_api_server_that_is_not_ready_is_the_broken_hop_and_not_its_gate(hosts):
    failing = {"state": "not ready", "problems": [{"text": "api-server: etcd failed"}]}
    hosts["cp3"]["gate"] = gate(api="not ready") | failing
    view = view_of(hosts)
    assert (hops(view)["gate"], hops(view)["API server"]) == (State.READY, State.NOT_READY)


def test_the_balancer_as_the_gates_find_it(hosts):
    hosts["cp2"]["gate"] = gate(balancer="down")
    assert found(view_of(hosts)) == [(State.ATTENTION, "balancer")]
    hosts["cp1"]["gate"] = hosts["cp3"]["gate"] = gate(balancer="down")
    assert found(view_of(hosts)) == [(State.DOWN, "balancer")]

    peers = PeerTable(Balancers())
    assert balancer_sighting(peers.rows, 1000).state is State.UNKNOWN
    peers.count_probe(parse_ip("10.0.0.9"), 1000)
    assert balancer_sighting(peers.rows, 1010).state is State.READY
    assert balancer_sighting(peers.rows, 1100).state is State.DOWN


@pytest.mark.parametrize(
    ("fault", "verdict"), [("down", State.DOWN), ("not ready", State.ATTENTION)]
)
def test_the_balancer_as_the_proxies_find_it(hosts, fault, verdict):
    for name, state in {"w1": fault, "w2": "ready", "w3": "ready"}.items():
        hosts[name]["proxy"]["sightings"].append({"peer": "balancer", "state": state})
    assert found(view_of(hosts)) == [(State.ATTENTION, "proxy", "w1")]
    hosts["w2"] = hosts["w1"]
    assert found(view_of(hosts)) == [(verdict, "balancer")]


def test_trusted_keys_and_issuers_are_compared_however_many_there_are(tmp_path):
    def trusted(*keys, **digests):
        issuers = {name: SimpleNamespace(digest=digest) for name, digest in digests.items()}
        settings = Settings(node_ips=(), api_server=HostPort("::1", 1), state_dir=tmp_path)
        policy = SimpleNamespace(keys=keys, issuers=issuers)
        observed = observe(settings, policy, Readiness(True), ProcessReport(), 0)
        return parse_report({"gate": part(settings=observed.settings)})["gate"].settings

    many = [f"{number:016x}" for number in range(100)]
    assert trusted(*many) == trusted(*reversed(many)) != trusted(*many[:-1])
    assert trusted(ci="one") != trusted(ci="another")


def test_the_tunnels_ranges_are_compared_however_many_there_are(hosts):
    many = [f"10.{number}.0.0/16" for number in range(100)]
    for name, ranges in {"cp1": many, "cp2": many[::-1], "cp3": many[:-1]}.items():
        bounds = SimpleNamespace(pod_cidrs=ranges, service_cidrs=(), node_cidrs=())
        observed = view_reports.observe(SimpleNamespace(bounds=bounds, accept_relays=False))
        hosts[name]["tunnel"] = part(settings=observed.settings)
    # The second reading, which the client does after the tunnel, changes nothing.
    hosts["cp2"] = json.loads(encode_report(parse_report(hosts["cp2"])))
    [drift] = view_of(hosts).drift
    assert drift.setting == "tunnel pod-cidr"
    assert list(drift.values.values()) == [("cp1", "cp2"), ("cp3",)]


def test_drift_names_the_odd_host_last(hosts):
    hosts["cp3"]["gate"] = gate(mode="audit")
    hosts["w2"]["proxy"]["version"] = "0.3.0"
    for name in hosts.keys() - {"w3"}:
        hosts[name]["lockdown"] = part()
    view = view_of(hosts)
    assert [(each.setting, *list(each.values.items())[-1]) for each in view.drift] == [
        ("gate mode", "audit", ("cp3",)),
        ("lockdown", "missing", ("w3",)),
        ("version", "0.3.0", ("w2",)),
    ]
    assert (view.ok, hops(view)["gate"]) == (False, State.ATTENTION)


def test_locking_down_only_the_control_planes_is_no_drift(hosts):
    for name in PLANES:
        hosts[name]["lockdown"] = part()
    assert view_of(hosts).ok


def test_a_worker_cannot_be_a_control_plane_and_a_deleted_node_cannot_report(hosts):
    hosts["w1"] |= {"gate": gate(mode="audit"), "tunnel": DOWN}
    hosts["w2"]["repoint"] = DOWN
    view = view_of(hosts, deleted=["w2"])
    assert (found(view), view.drift) == ([(State.NOT_READY, "agent", "w2")], ())


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text() | st.sampled_from(list(State)),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(
                ["state", "version", "problems", "text", "settings", "sightings", "peer"]
            ),
            inner,
        )
    ),
)


@settings(max_examples=30)
@given(st.dictionaries(st.sampled_from(["agent", "proxy", "lockdown", "gate", "x"]), _JSON))
def test_whatever_a_node_reports_stays_text_and_changes_no_other_node(report):
    planes = {name: {"gate": gate(), "tunnel": part(), "agent": seeing(8180)} for name in PLANES}
    view = view_of(planes | {"w1": report})
    assert all(each.state is State.READY for each in view.nodes if each.control_plane)
    json.dumps(view.to_json())
    assert all(c.isprintable() for each in view.findings for c in each.text + each.cure)
    assert list(lines(view))


def test_a_report_is_bounded_and_keeps_its_states():
    text = "\x1b[2J\N{RIGHT-TO-LEFT OVERRIDE}" + "\N{SNOWMAN}" * 5000
    full = part(problems=[{"text": text}] * 50, sightings=[{"peer": text, "detail": text}] * 500)
    report = parse_report({"agent": full, "proxy": DOWN})
    assert len(encode_report(report)) <= MAX_REPORT_BYTES
    assert [each.state for each in report.values()] == [State.READY, State.DOWN]
    [problem] = parse_report({"agent": part(problems=[{"text": text}])})["agent"].problems
    assert problem.text.isprintable()


def samples_of(metrics):
    exposition = Exposition()
    exposition.add_host("w1", metrics, control_plane=False)
    families = text_string_to_metric_families(b"".join(exposition).decode())
    return [s for family in families for s in family.samples if s.name != "kubegate_up"]


@pytest.mark.parametrize(
    "line",
    [
        'kubegate_ready{node="w2"} 0',
        'kubegate_ready{instance="cp1/gate"} 0',
        'kubegate_ready{__name__="up"} 0',
        'kubegate_ready{a="1",a="2"} 0',
        'kubegate_ready{a="\\"} 0',
        'kubegate_ready{a="\ud800"} 0',
        "kubegate_ready 0 1700000000",
        "kubegate_ready 1e999",
        "kubegate_ready zero",
        "kubegate_scrape_agent_missing 1",
        "kubegate_gate_enforcing 0",
        "kubegate_tunnel_links 0",
        "kubegate_proxy_control_planes 0",
        'kubegate_stalled_calls{severity="a"} 1',
        'kubegate_stalled_calls{alertname="a"} 1',
        'kubegate_ready{kubegate_control_plane="cp1"} 0',
        "up 0",
        "# EOF",
    ],
)
def test_a_line_of_metrics_that_is_not_sound_is_dropped_alone(line):
    [sample] = samples_of({"agent": f'{line}\nkubegate_greenlets{{daemon="gate"}} 3.0'})
    assert (sample.name, sample.labels) == ("kubegate_greenlets", {"node": "w1", "daemon": "agent"})


def test_a_node_has_a_bounded_number_of_series_and_a_worker_none_of_a_gate():
    many = "\n".join(f'kubegate_x{{n="{n}"}} 1' for n in range(2 * MAX_SAMPLES))
    assert len(samples_of({"agent": many, "gate": many, "other": many})) == MAX_SAMPLES
