"""A backend's state, and the choice of backend for a new client, with a clock of our own."""

import random
from collections import Counter
from dataclasses import dataclass

import pytest

from proxy.choice import choose, worth_waiting
from proxy.health import (
    FAILURE_MEMORY,
    FIRST_PROBATION,
    LONGEST_PROBATION,
    BackendState,
    Health,
)


@dataclass(eq=False)
class FakeBackend:
    health: Health
    load: int = 0
    is_balancer: bool = False


def backend(state, load=0, balancer=False):
    return FakeBackend(Health(0, state), load, balancer)


def probation_after_failure(health, now):
    health.report(BackendState.UNREADY, now)
    health.report(BackendState.READY, now)
    assert health.state is BackendState.RECOVERING
    return health.trusted_at - now


def test_a_server_is_trusted_at_its_first_answer():
    health = Health(0)
    health.report(BackendState.UNREACHABLE, 1)
    assert health.report(BackendState.READY, 2)
    assert not health.report(BackendState.READY, 3)
    assert (health.state, health.since) == (BackendState.READY, 2)


def test_a_failed_server_is_trusted_again_after_its_probation():
    health = Health(0, BackendState.READY)
    assert probation_after_failure(health, 10) == FIRST_PROBATION
    assert not health.report(BackendState.READY, 10 + FIRST_PROBATION - 0.1)
    assert health.report(BackendState.READY, 10 + FIRST_PROBATION)
    assert health.state is BackendState.READY


def test_probation_grows_while_a_server_flaps_and_is_forgotten_later():
    health = Health(0, BackendState.READY)
    times = [probation_after_failure(health, now) for now in range(2000)]
    assert times[:3] == [FIRST_PROBATION, 2 * FIRST_PROBATION, 4 * FIRST_PROBATION]
    assert times[-1] == LONGEST_PROBATION
    assert probation_after_failure(health, 2001 + FAILURE_MEMORY) == FIRST_PROBATION


@pytest.mark.parametrize("seconds", [0, 0.5, 2 * LONGEST_PROBATION])
def test_the_first_probation_is_the_operators_to_set(seconds):
    assert (
        probation_after_failure(Health(0, BackendState.READY, first_probation=seconds), 10)
        == seconds
    )


@pytest.mark.parametrize("state", [BackendState.SILENT, BackendState.SLOW, BackendState.STOPPING])
def test_a_late_answer_or_an_orderly_restart_costs_no_probation(state):
    health = Health(0, BackendState.READY)
    health.report(state, 1)
    health.report(BackendState.READY, 2)
    assert health.state is BackendState.READY


def test_the_probe_timeout_follows_a_slow_path_within_bounds():
    health = Health(0)
    health.answered(0, 0.01)
    assert health.probe_timeout(1) == 1
    health.answered(1, 1.5)
    assert health.probe_timeout(1) == 1.5
    health.answered(2, 12)
    assert health.probe_timeout(1) == 2
    for now in range(20, 80):
        health.answered(now, now + 0.01)
    assert health.probe_timeout(1) == 1


def test_the_emptiest_healthy_server_is_chosen():
    backends = [
        backend(BackendState.READY, 3),
        backend(BackendState.READY, 2),
        backend(BackendState.UNREADY, 0),
    ]
    assert choose(backends, random.Random(1)) is backends[1]


def test_a_fleet_spreads_over_equal_servers():
    backends = [backend(BackendState.READY) for _ in range(3)]
    counts = Counter(choose(backends, random.Random(node)) for node in range(3000))
    assert all(900 < counts[each] < 1100 for each in backends)


def test_everything_is_tried_in_order_of_promise():
    expected = [
        backend(BackendState.READY, 9),
        backend(BackendState.RECOVERING),
        backend(BackendState.UNVERIFIED),
        backend(BackendState.READY, balancer=True),
        backend(BackendState.STOPPING),
        backend(BackendState.UNREADY),
        backend(BackendState.SILENT),
        backend(BackendState.UNREACHABLE),
    ]
    left, order = expected[::-1], []
    while best := choose(left, random.Random(1)):
        left.remove(best)
        order.append(best)
    assert order == expected


def test_a_client_at_boot_waits_for_a_control_plane_rather_than_take_the_balancer():
    balancer = backend(BackendState.READY, balancer=True)
    assert worth_waiting([balancer, backend(BackendState.CONNECTING)])
    assert not worth_waiting([balancer, backend(BackendState.UNREACHABLE)])
    assert not worth_waiting([backend(BackendState.READY), backend(BackendState.CONNECTING)])


def test_a_slow_answer_that_turns_out_a_failure_costs_a_probation():
    health = Health(0, BackendState.READY)
    health.report(BackendState.SLOW, 1)
    assert probation_after_failure(health, 2) == FIRST_PROBATION


def test_a_slow_start_is_repeated_only_to_an_equal():
    slow, equal = backend(BackendState.READY), backend(BackendState.READY, 5)
    worse = [backend(BackendState.UNREADY), backend(BackendState.READY, balancer=True)]
    assert choose([*worse, equal], random.Random(1), [slow]) is equal
    assert choose(worse, random.Random(1), [slow]) is None
    assert choose(worse, random.Random(1), [backend(BackendState.SILENT)]) is worse[1]


def test_trouble_is_dated_from_its_first_probe_through_every_suspect_state():
    health = Health(0, BackendState.READY)
    health.report(BackendState.SLOW, 11, waited=1)
    health.report(BackendState.UNREADY, 12)
    health.report(BackendState.SILENT, 14, waited=1)
    assert health.failing_since == 10
    health.report(BackendState.READY, 15)
    health.report(BackendState.UNREADY, 16)
    assert health.failing_since == 16


@pytest.mark.parametrize(("seconds", "failing_since"), [(0.5, 10), (60, 71)])
def test_a_few_answers_that_say_nothing_do_not_clear_a_failure(seconds, failing_since):
    health = Health(0, BackendState.READY)
    health.report(BackendState.UNREADY, 10)
    health.report(BackendState.UNVERIFIED, 11)
    health.report(BackendState.UNREADY, 11 + seconds)
    assert health.failing_since == failing_since


def test_a_host_is_down_from_the_first_such_report_until_any_other():
    health = Health(0, BackendState.READY)
    health.report(BackendState.SILENT, 10, down=True)
    health.report(BackendState.UNREACHABLE, 11, down=True)
    assert health.down_since == 10
    health.report(BackendState.UNREACHABLE, 12)
    assert health.down_since is None


def test_a_copy_keeps_the_history_and_then_goes_its_own_way():
    health = Health(0, BackendState.READY)
    health.report(BackendState.SLOW, 11, waited=1)
    copy = health.copy()
    assert copy == health
    health.answered(12, 13)
    assert not copy.answered_between(0, 99)
