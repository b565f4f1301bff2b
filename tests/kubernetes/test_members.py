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

    def wait(self, minutes, *answering):
        for _ in range(minutes):
            self.now += 60
            self.members.age(set(answering))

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
