"""Health and the choice of control plane, with a clock of our own."""

import random
from collections import Counter
from dataclasses import dataclass

import pytest

from proxy.choice import REVIVAL_GRACE, UNREADY_GRACE, choose, should_leave, worth_waiting
from proxy.health import FIRST_PROBATION, FORGIVEN_AFTER, LONGEST_PROBATION, SERVING, Health, State


@dataclass(eq=False)
class Place:
    health: Health
    load: int = 0
    is_balancer: bool = False


def place(state, load=0, balancer=False):
    return Place(Health(0, state), load, balancer)


def witness(asked_at, state=State.READY):
    return Health(0, state, vouched_at=asked_at)


def probation_after_failure(health, now):
    health.report(State.UNREADY, now)
    health.report(State.READY, now)
    assert health.state is State.RECOVERING
    return health.trusted_at - now


def test_a_server_is_trusted_at_its_first_answer():
    health = Health(0)
    health.report(State.UNREACHABLE, 1)
    assert health.report(State.READY, 2)
    assert not health.report(State.READY, 3)
    assert (health.state, health.since) == (State.READY, 2)


def test_a_failed_server_is_trusted_again_after_its_probation():
    health = Health(0, State.READY)
    assert probation_after_failure(health, 10) == FIRST_PROBATION
    assert not health.report(State.READY, 10 + FIRST_PROBATION - 0.1)
    assert health.report(State.READY, 10 + FIRST_PROBATION)
    assert health.state is State.READY


def test_probation_grows_while_a_server_flaps_and_is_forgiven_later():
    health = Health(0, State.READY)
    times = [probation_after_failure(health, now) for now in range(2000)]
    assert times[:3] == [FIRST_PROBATION, 2 * FIRST_PROBATION, 4 * FIRST_PROBATION]
    assert times[-1] == LONGEST_PROBATION
    assert probation_after_failure(health, 2001 + FORGIVEN_AFTER) == FIRST_PROBATION


@pytest.mark.parametrize("seconds", [0, 0.5, 2 * LONGEST_PROBATION])
def test_the_first_probation_is_the_operators_to_set(seconds):
    assert probation_after_failure(Health(0, State.READY, first_probation=seconds), 10) == seconds


@pytest.mark.parametrize("state", [State.SILENT, State.SLOW, State.STOPPING])
def test_a_late_answer_or_an_orderly_restart_costs_no_probation(state):
    health = Health(0, State.READY)
    health.report(state, 1)
    health.report(State.READY, 2)
    assert health.state is State.READY


def test_patience_follows_a_slow_path_within_bounds():
    health = Health(0)
    health.answered(0, 0.01)
    assert health.patience(1) == 1
    health.answered(1, 1.5)
    assert health.patience(1) == 1.5
    health.answered(2, 12)
    assert health.patience(1) == 2
    for now in range(20, 80):
        health.answered(now, now + 0.01)
    assert health.patience(1) == 1


def test_the_emptiest_healthy_server_is_chosen():
    places = [place(State.READY, 3), place(State.READY, 2), place(State.UNREADY, 0)]
    assert choose(places, random.Random(1)) is places[1]


def test_a_fleet_spreads_over_equal_servers():
    places = [place(State.READY) for _ in range(3)]
    counts = Counter(choose(places, random.Random(node)) for node in range(3000))
    assert all(900 < counts[each] < 1100 for each in places)


def test_everything_is_tried_in_order_of_promise():
    expected = [
        place(State.READY, 9),
        place(State.RECOVERING),
        place(State.UNVERIFIED),
        place(State.READY, balancer=True),
        place(State.STOPPING),
        place(State.UNREADY),
        place(State.SILENT),
        place(State.UNREACHABLE),
    ]
    left, order = expected[::-1], []
    while best := choose(left, random.Random(1)):
        left.remove(best)
        order.append(best)
    assert order == expected


def test_a_client_at_boot_waits_for_a_control_plane_rather_than_take_the_balancer():
    balancer = place(State.READY, balancer=True)
    assert worth_waiting([balancer, place(State.CONNECTING)])
    assert not worth_waiting([balancer, place(State.UNREACHABLE)])
    assert not worth_waiting([place(State.READY), place(State.CONNECTING)])


def test_clients_leave_a_silent_server_only_on_fresh_evidence():
    silent = Health(10, State.SILENT)
    assert not should_leave(silent, [witness(asked_at=9.9)])
    assert should_leave(silent, [witness(asked_at=10.1)])


@pytest.mark.parametrize("other", sorted(set(State) - SERVING))
@pytest.mark.parametrize("state", State)
def test_nobody_leaves_when_all_look_bad(state, other):
    assert not should_leave(Health(10, state), [witness(99, other)])


@pytest.mark.parametrize("state", sorted(SERVING))
def test_nobody_leaves_a_server_that_serves(state):
    assert not should_leave(Health(10, state), [witness(99)])


def test_a_slow_answer_that_turns_out_a_failure_costs_a_probation():
    health = Health(0, State.READY)
    health.report(State.SLOW, 1)
    assert probation_after_failure(health, 2) == FIRST_PROBATION


@pytest.mark.parametrize("state", [State.SLOW, State.UNREADY])
def test_a_server_that_answers_is_left_after_a_grace_and_only_for_a_trusted_one(state):
    unready, later = Health(10, state), 10 + UNREADY_GRACE
    assert not should_leave(unready, [witness(later - 0.1)])
    assert not should_leave(unready, [witness(later, State.RECOVERING)])
    assert should_leave(unready, [witness(later)])


def test_after_an_outage_of_all_the_first_one_back_does_not_empty_the_rest():
    first, second = Health(0, State.READY), Health(0, State.READY)
    for health in (first, second):
        health.report(State.SILENT, 10)
    first.report(State.READY, 20)
    first.answered(20.5, 20.6)
    assert not should_leave(second, [first])
    first.answered(20 + REVIVAL_GRACE, 24)
    assert should_leave(second, [first])


def test_a_slow_start_is_repeated_only_to_an_equal():
    slow, equal = place(State.READY), place(State.READY, 5)
    worse = [place(State.UNREADY), place(State.READY, balancer=True)]
    assert choose([*worse, equal], random.Random(1), [slow]) is equal
    assert choose(worse, random.Random(1), [slow]) is None
    assert choose(worse, random.Random(1), [place(State.SILENT)]) is worse[1]
