"""Which gate settings are refused, given what the balancer was seen to do."""

from ipaddress import ip_address

import pytest

from cli.setup.balancer import Observation, judge
from cli.setup.gate import AccessSettings

BALANCER, NODE, NAT = map(ip_address, ("192.0.2.2", "192.0.2.11", "198.51.100.1"))
PLAIN = Observation(relayed_by=[BALANCER], without_header=[BALANCER])
HEADERS = Observation(relayed_by=[BALANCER], with_header=[BALANCER])


def gate(balancer="192.0.2.2", protocol="optional", mode="audit", **more):
    return AccessSettings.of(
        {"load-balancer": balancer, "proxy-protocol": protocol, "mode": mode} | more
    )


REQUIRED, ENFORCING = gate(protocol="required"), gate(protocol="required", mode="enforce")


def findings(wanted, running, seen):
    return {each.text: each.refuses for each in judge(wanted, running, seen, {NODE: "cp1"})}


@pytest.mark.parametrize(
    ("wanted", "running", "seen"),
    [
        (gate(), None, Observation(relayed_by=[BALANCER])),
        (REQUIRED, gate(), HEADERS),
        (REQUIRED, gate(), Observation()),  # A backup, to which the balancer sends nothing.
        (ENFORCING, REQUIRED, HEADERS),
        (gate(), ENFORCING, HEADERS),
        (gate("none", "off", "enforce"), gate("none", "off"), Observation()),
        (gate(["192.0.2.2", "192.0.2.3"], "required", "enforce"), ENFORCING, HEADERS),
        (
            gate(protocol="required", mode="enforce", inside=str(NAT)),
            REQUIRED,
            Observation(audited=[str(NAT)]),
        ),
    ],
)
def test_each_step_of_a_correct_rollout_passes_in_silence(wanted, running, seen):
    assert findings(wanted, running, seen) == {}


@pytest.mark.parametrize(
    ("wanted", "running", "seen", "cure"),
    [
        (gate("192.0.2.99"), None, Observation([BALANCER]), "pass --load-balancer 192.0.2.2"),
        (gate("192.0.2.99"), gate(), HEADERS, "pass --load-balancer 192.0.2.2"),
        (gate("none", "off"), gate(), HEADERS, "turn them off there first"),
        (REQUIRED, gate(), PLAIN, "sends no PROXY header yet"),
        (gate("192.0.2.0/24", "required"), gate(), HEADERS, "own addresses, such as 192.0.2.2"),
        (gate(str(NODE), "required"), gate(str(NODE)), Observation([NODE]), "address of its own"),
        (ENFORCING, REQUIRED, Observation(audited=[str(NAT)]), "the gate's `inside` setting"),
        *(
            (gate("none", "off", "enforce"), gate("none", "off"), Observation([peer]), cure)
            for peer, cure in [
                (BALANCER, "pass --load-balancer 192.0.2.2"),
                (NODE, "takes every outsider"),
                (ip_address("127.0.0.1"), "takes every outsider"),
            ]
        ),
    ],
)
def test_a_slip_is_refused_with_its_cure(wanted, running, seen, cure):
    assert any(
        cure in text and refuses for text, refuses in findings(wanted, running, seen).items()
    )


@pytest.mark.parametrize(
    ("wanted", "running", "seen"),
    [
        (gate("none", "off"), None, Observation([BALANCER])),
        (gate("192.0.2.0/24"), None, Observation([BALANCER])),
        (gate("192.0.2.99"), gate("192.0.2.99"), Observation([BALANCER])),
    ],
)
def test_what_breaks_nothing_yet_is_a_warning(wanted, running, seen):
    assert list(findings(wanted, running, seen).values()) == [False]
