"""Members are learned at once and forgotten slowly, and their messages outlive a release."""

import json
import shutil
from contextlib import suppress
from ipaddress import ip_address as ip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from demo import objects
from kubegate.cluster.member_watcher import list_members
from kubegate.cluster.members import Members, members_of_endpoints
from kubegate.cluster.topology import Node
from kubegate.link.messages import (
    MAX_MEMBERS,
    ControlError,
    Draining,
    Hello,
    Member,
    MemberList,
    Overdue,
    Readiness,
    Refusal,
    Role,
    decode,
    encode,
)
from kubegate.wire.address import HostPort
from tests.kubernetes.conftest import json_values
from tests.support import REPOSITORY

SAMPLES = REPOSITORY / "tests/samples"
A, B, C = (HostPort(f"10.0.0.{number}", 6443) for number in (1, 2, 3))


class Memory:
    def __init__(self, path, fixed=()):
        self.now, self.changes = 0, []
        self.members = Members(path, fixed, lambda: self.changes.append(1), lambda: self.now)

    def learn(self, source, *addresses):
        self.members.learn(source, map(Member, addresses))

    def learn_nodes(self, source, *addresses):
        self.members.learn(source, [Member(address, "a-node") for address in addresses])

    def wait(self, minutes, *answering):
        for _ in range(minutes):
            self.now += 60
            self.members.age(set(answering))

    @property
    def retired(self):
        return set(filter(self.members.is_retired, self.known))

    @property
    def known(self):
        return {member.address for member in self.members.all()}


@pytest.fixture
def memory(tmp_path):
    memory = Memory(tmp_path / "members.json")
    memory.learn(A, A, B)
    return memory


def test_forgets_after_an_hour_unlisted_and_unreachable(memory, tmp_path):
    memory.learn(A, A)
    memory.wait(59, A)
    assert memory.known == {A, B}
    memory.wait(1, A)
    assert memory.known == Memory(tmp_path / "members.json").known == {A}
    assert len(memory.changes) == 2


@pytest.mark.parametrize(
    ("listed", "answering"),
    [([A, B], [A]), ([A], [A, B]), ([A], []), ([], [A])],
    ids=["listed", "reachable", "all is dark", "the list is empty"],
)
def test_keeps_a_member(memory, listed, answering):
    memory.learn(A, *listed)
    memory.wait(600, *answering)
    assert memory.known == {A, B}


def test_one_stale_list_does_not_overrule_another(memory):
    memory.learn(C, A, C)
    memory.wait(600, A, C)
    assert B in memory.known


def test_an_answer_or_a_pause_of_this_process_does_not_count(memory):
    memory.learn(A, A)
    memory.wait(59, A)
    memory.wait(1, A, B)
    memory.now += 86400
    memory.wait(50, A)
    assert B in memory.known


def test_a_silent_member_is_retired_when_its_node_goes_and_returns_with_it(memory):
    memory.learn_nodes(A, A, B)
    memory.wait(1, A)
    assert memory.retired == set()
    memory.learn_nodes(A, A)
    assert (memory.retired, memory.known) == ({B}, {A, B})
    memory.learn_nodes(A, A, B)
    assert memory.retired == set()


def test_a_member_without_a_node_is_retired_only_while_it_does_not_answer(memory):
    memory.wait(1, A, B)
    memory.learn_nodes(A, A)
    assert memory.retired == set()
    memory.wait(1, A)
    assert memory.retired == {B}
    memory.wait(1, A, B)
    assert memory.retired == set()


def test_only_lists_of_nodes_that_all_agree_retire_a_member(memory):
    memory.learn(A, A)  # The Endpoints, after B's API server has crashed.
    memory.learn_nodes(A)
    assert memory.retired == set()
    memory.learn_nodes(C, A, B, C)
    memory.learn_nodes(A, A, C)
    memory.wait(1, A, C)
    assert memory.retired == set()


def test_a_power_cut_retires_nobody_and_brings_nobody_back(memory, tmp_path):
    memory.learn_nodes(A, A, C)
    memory.wait(600)
    restarted = Memory(tmp_path / "members.json")
    restarted.wait(600)
    assert (restarted.retired, restarted.known) == ({B}, {A, B, C})


def test_a_fixed_member_that_was_listed_stays_retired_and_a_balancer_never_is(tmp_path):
    memory = Memory(tmp_path / "members.json", fixed=[B, C])
    memory.learn_nodes(A, A, B)
    memory.learn_nodes(A, A)
    memory.wait(600, A)
    assert memory.retired == {B}


def test_fixed_members_stay_and_are_not_saved(tmp_path):
    memory = Memory(tmp_path / "members.json", fixed=[C])
    memory.learn(A, A)
    memory.wait(600, A)
    assert memory.known == {A, C}
    assert Memory(tmp_path / "members.json").known == {A}


def test_the_newest_list_displaces_old_members_at_the_limit(memory):
    many = [HostPort("10.1.0.1", port) for port in range(1, MAX_MEMBERS + 1)]
    memory.learn(A, *many)
    assert memory.known == set(many)


def test_a_list_that_could_not_be_saved_is_saved_later(tmp_path):
    (tmp_path / "state").touch()
    memory = Memory(tmp_path / "state/members.json")
    memory.learn(A, A)
    assert "cannot write" in memory.members.problem
    (tmp_path / "state").unlink()
    memory.wait(1, A)
    assert Memory(tmp_path / "state/members.json").known == {A}


@pytest.mark.parametrize("text", ["", "[]", '{"version": 1, "members": [7]}', '{"version": 9}'])
def test_a_damaged_list_is_an_empty_one(tmp_path, text):
    (tmp_path / "members.json").write_text(text)
    members = Members(tmp_path / "members.json", [A])
    assert members.all() == [Member(A)]
    assert "cannot read" in members.problem


def test_reads_the_saved_list_of_version_1(tmp_path):
    path = tmp_path / "members.json"
    shutil.copy(SAMPLES / "members-v1.json", path)
    assert Members(path).all() == [Member(A, "cp1"), Member(HostPort("fd00::2", 6443))]


def test_endpoints_give_their_port_or_take_another():
    endpoints = objects.endpoints([A.host], 6443)
    assert members_of_endpoints(endpoints) == (Member(A),)
    assert members_of_endpoints(endpoints, 8180) == (Member(HostPort(A.host, 8180)),)
    assert members_of_endpoints(objects.endpoints([], 6443)) == ()


def test_a_control_plane_is_listed_once_and_before_it_is_ready():
    nodes = [
        Node("cp2", (ip("192.168.0.2"), ip(B.host))),
        Node("cp3", (ip(C.host), ip("fd00::3"))),
        Node("cp4"),
    ]
    assert list_members(A, [B], nodes) == (Member(A), Member(B, "cp2"), Member(C, "cp3"))


TUNNEL = HostPort("10.0.0.1", 8180)
MESSAGES = [
    Hello("cp1", Role.TUNNEL, TUNNEL, None, (TUNNEL, HostPort("fd00::1", 8180)), 12, "1.0.0"),
    Hello("w1", Role.PROXY, ticket="a.b.c", release="1.0.0"),
    MemberList((Member(TUNNEL, "cp1"),)),
    Readiness(False, "shutdown", stopping=True),
    Readiness(True, overdue=Overdue.SILENT),
    Draining(),
    Refusal("a ticket is needed"),
]
LINES = (SAMPLES / "control-v1.jsonl").read_bytes().splitlines()


@pytest.mark.parametrize("replaced", [True, False, None])
def test_a_draining_message_says_whether_there_is_a_successor(replaced):
    assert decode(encode(Draining(replaced))).replaced is replaced


def test_reads_and_writes_the_messages_of_version_1():
    assert list(map(decode, LINES)) == MESSAGES
    assert list(map(encode, MESSAGES)) == LINES


def test_a_later_release_is_understood_for_as_long_as_it_says():
    hello = json.loads(LINES[1]) | {"version": 3, "colour": "green"}
    assert decode(json.dumps(hello).encode()) == MESSAGES[1]
    assert decode(b'{"type": "weather"}') is None
    with pytest.raises(ControlError, match=r"versions 2 to 3 .* upgrade the older one"):
        decode(json.dumps(hello | {"oldest": 2}).encode())


def test_a_peers_words_are_short_and_printable_and_a_ticket_is_not_shown():
    assert decode(encode(Refusal("a\r\n\x1b" * 1000))).reason == "a   " * 128
    assert "a.b.c" not in repr(MESSAGES[1])


@given(st.sampled_from(LINES), st.data())
def test_a_field_of_any_shape_raises_only_control_error(line, data):
    fields = json.loads(line)
    fields[data.draw(st.sampled_from(sorted(fields)))] = data.draw(json_values("address", "h:1"))
    with suppress(ControlError):
        message = decode(json.dumps(fields).encode())
        assert message is None or decode(encode(message)) == message
