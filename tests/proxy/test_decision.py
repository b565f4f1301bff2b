"""When repoint moves the kubelet."""

from dataclasses import replace

import pytest

from proxy.repoint.decision import (
    MAX_ELECTIVE_RESTARTS,
    MAX_RESTARTS,
    RESTART_WINDOW,
    Decision,
    Outcome,
    Situation,
    decide,
)
from proxy.repoint.edit import Endpoint

ORIGINAL = Endpoint("https://lb.example:6443")
PROXY = Endpoint("https://127.0.0.1:7443", "kubernetes")
NAMELESS = Endpoint(PROXY.server)
NOW = 100_000.0


def at(current, **more):
    return Situation(current, current != ORIGINAL, PROXY, ORIGINAL, **more)


@pytest.mark.parametrize(
    ("current", "working", "expected"),
    [
        (ORIGINAL, {PROXY, ORIGINAL}, Decision(Outcome.TO_PROXY, PROXY)),
        (ORIGINAL, {PROXY}, Decision(Outcome.TO_PROXY, PROXY)),
        (ORIGINAL, {ORIGINAL}, Decision(Outcome.ON_ORIGINAL)),
        (ORIGINAL, set(), Decision(Outcome.BOTH_DOWN)),
        (PROXY, {PROXY, ORIGINAL}, Decision(Outcome.ON_PROXY)),
        (PROXY, {ORIGINAL}, Decision(Outcome.TO_ORIGINAL, ORIGINAL)),
        (PROXY, set(), Decision(Outcome.BOTH_DOWN)),
        (NAMELESS, {NAMELESS, PROXY}, Decision(Outcome.ON_PROXY)),
        (NAMELESS, {PROXY, ORIGINAL}, Decision(Outcome.TO_PROXY, PROXY)),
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
    assert decide(situation, lambda _: False, NOW) == Decision(Outcome.BOTH_DOWN)


def test_an_interrupted_change_is_finished_unless_nothing_works():
    situation = at(PROXY, restart_owed=True)
    assert decide(situation, lambda _: True, NOW) == Decision(Outcome.FINISH, PROXY)
    assert decide(situation, lambda _: False, NOW) == Decision(Outcome.BOTH_DOWN)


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
    assert decide(situation, works, NOW + 1) == Decision(Outcome.HELD_BACK)
    assert decide(situation, works, NOW + RESTART_WINDOW).target == ORIGINAL
