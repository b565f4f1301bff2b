"""When repoint moves the kubelet."""

from dataclasses import replace

import pytest

from proxy.repoint.decision import (
    MAX_ELECTIVE_RESTARTS,
    MAX_RESTARTS,
    RESTART_WINDOW,
    KubeletState,
    MoveDecision,
    RoundOutcome,
    decide,
)
from proxy.repoint.edit import ServerConfig

ORIGINAL = ServerConfig("https://lb.example:6443")
PROXY = ServerConfig("https://127.0.0.1:7443", "kubernetes")
NAMELESS = ServerConfig(PROXY.server)
NOW = 100_000.0


def at(current, **more):
    return KubeletState(current, current != ORIGINAL, PROXY, ORIGINAL, **more)


@pytest.mark.parametrize(
    ("current", "working", "expected"),
    [
        (ORIGINAL, {PROXY, ORIGINAL}, MoveDecision(RoundOutcome.TO_PROXY, PROXY)),
        (ORIGINAL, {PROXY}, MoveDecision(RoundOutcome.TO_PROXY, PROXY)),
        (ORIGINAL, {ORIGINAL}, MoveDecision(RoundOutcome.ON_ORIGINAL)),
        (ORIGINAL, set(), MoveDecision(RoundOutcome.BOTH_DOWN)),
        (PROXY, {PROXY, ORIGINAL}, MoveDecision(RoundOutcome.ON_PROXY)),
        (PROXY, {ORIGINAL}, MoveDecision(RoundOutcome.TO_ORIGINAL, ORIGINAL)),
        (PROXY, set(), MoveDecision(RoundOutcome.BOTH_DOWN)),
        (NAMELESS, {NAMELESS, PROXY}, MoveDecision(RoundOutcome.ON_PROXY)),
        (NAMELESS, {PROXY, ORIGINAL}, MoveDecision(RoundOutcome.TO_PROXY, PROXY)),
    ],
)
def test_the_kubelet_goes_where_it_works(current, working, expected):
    assert decide(at(current), working.__contains__, NOW) == expected


@pytest.mark.parametrize("current", [PROXY, ORIGINAL])
def test_the_balancer_is_not_asked_while_the_proxy_works(current):
    asked = []
    decide(at(current), lambda path: not asked.append(path), NOW)
    assert asked == [PROXY]


def test_without_an_original_there_is_nowhere_to_go_back_to():
    situation = replace(at(PROXY), original=None)
    assert decide(situation, lambda _: False, NOW) == MoveDecision(RoundOutcome.BOTH_DOWN)


def test_an_interrupted_change_is_finished_unless_nothing_works():
    situation = at(PROXY, restart_owed=True)
    assert decide(situation, lambda _: True, NOW) == MoveDecision(RoundOutcome.FINISH, PROXY)
    assert decide(situation, lambda _: False, NOW) == MoveDecision(RoundOutcome.BOTH_DOWN)


def test_a_flapping_proxy_leaves_the_kubelet_on_the_original_server():
    current, restarts = ORIGINAL, []
    for round_ in range(200):
        working = {ORIGINAL} if round_ % 2 else {ORIGINAL, PROXY}
        now = NOW + 15 * round_
        if target := decide(at(current, restarts=restarts), working.__contains__, now).target:
            current = target
            restarts.append(now)
    assert current == ORIGINAL
    assert len(restarts) <= MAX_ELECTIVE_RESTARTS + 1


def test_even_rescues_are_bounded_and_resume_later():
    situation = at(PROXY, restarts=[NOW] * MAX_RESTARTS)
    works = {ORIGINAL}.__contains__
    assert decide(situation, works, NOW + 1) == MoveDecision(RoundOutcome.HELD_BACK)
    assert decide(situation, works, NOW + RESTART_WINDOW).target == ORIGINAL
