"""When held clients are closed, with a clock of our own."""

import math
import random

import pytest

from proxy.choice import (
    DOWN_CONFIRMATION,
    HOLD_DOWN,
    MOVE_WINDOW,
    PROBE_FRESHNESS,
    REVIVAL_GRACE,
    STEADY_SECONDS,
    MoveSlot,
    move_time,
    should_move,
    should_probe,
)
from proxy.health import GRACE, SERVING, SUSPECT, BackendState, Health

READY, SLOW, SILENT = BackendState.READY, BackendState.SLOW, BackendState.SILENT
FIRST, LAST = MoveSlot(0), MoveSlot(1)
MOVE_WITHIN = 5
PROBE_INTERVAL = 0.5
TICK = 0.05


def failing(state, at=100, **observed):
    health = Health(0, READY)
    health.report(state, at, **observed)
    return health


def closed_at(suspect, other, slot, until=200):
    """Run the sweep's loop against an alternative that answers every probe at once."""
    now = suspect.since
    while now < until:
        if should_move(suspect, [other], slot, MOVE_WITHIN, now):
            return now
        if should_probe(suspect, other, slot, MOVE_WITHIN, now):
            other.answered(now, now)
        now += TICK
    return math.inf


@pytest.mark.parametrize("state", [SILENT, BackendState.UNREACHABLE])
def test_every_client_of_a_backend_that_is_down_leaves_at_once(state):
    held_down = MoveSlot(1, not_before=150)
    assert closed_at(failing(state, down=True), Health(0, READY), held_down) < 100.2


def test_a_backend_must_stay_down_after_an_alternative_has_answered():
    dark, other = failing(SILENT, down=True), Health(0, READY)
    other.answered(99.9, 100.1)
    assert not should_move(dark, [other], FIRST, MOVE_WITHIN, 101)
    other.answered(100.5, 101)
    assert not should_move(dark, [other], FIRST, MOVE_WITHIN, 101)
    assert should_move(dark, [other], FIRST, MOVE_WITHIN, 101.01 + DOWN_CONFIRMATION)


@pytest.mark.parametrize(("state", "waited"), [(SILENT, 1), (SILENT, 2), (BackendState.UNREADY, 0)])
def test_a_fleet_stays_for_2_s_and_leaves_gradually_within_6_s(state, waited):
    rng, times = random.Random(1), []
    for _ in range(300):  # The fault begins at 100, and each node's next probe finds it.
        suspect = failing(state, 100 + rng.uniform(0, PROBE_INTERVAL) + waited, waited=waited)
        times.append(closed_at(suspect, Health(0, READY), MoveSlot(rng.random())))
    assert 102 < min(times) < max(times) < 106
    assert max(sum(t <= u < t + 1 for u in times) for t in times) < len(times) / 2


def test_a_long_silence_timeout_delays_the_window_and_does_not_shrink_it():
    suspect, other = failing(SILENT, waited=30), Health(0, READY)
    times = [move_time(suspect, other, slot, MOVE_WITHIN) for slot in (FIRST, LAST)]
    assert times == pytest.approx([100, 100 + MOVE_WINDOW])


def test_a_stopping_backend_is_left_over_the_operators_window():
    suspect, other = failing(BackendState.STOPPING), Health(0, READY)
    assert move_time(suspect, other, FIRST, 20) == 100
    assert move_time(suspect, other, MoveSlot(1, not_before=150), 20) == 120


def test_a_node_that_has_just_moved_is_slow_to_move_again():
    slot = MoveSlot(0, not_before=99 + HOLD_DOWN)
    assert 99 + HOLD_DOWN <= closed_at(failing(SILENT), Health(0, READY), slot) < 100 + HOLD_DOWN


def test_a_stall_of_our_own_leaves_no_fresh_answer_and_closes_nothing():
    suspect, other = failing(SILENT), Health(0, READY)
    other.answered(100 + GRACE, 100 + GRACE)
    assert not should_move(suspect, [other], LAST, MOVE_WITHIN, 130)
    other.answered(100 + GRACE + MOVE_WINDOW - PROBE_FRESHNESS, 130)
    assert should_move(suspect, [other], LAST, MOVE_WITHIN, 130)


@pytest.mark.parametrize("other", sorted(set(BackendState) - SERVING))
@pytest.mark.parametrize("state", sorted(SUSPECT))
def test_nobody_leaves_when_all_look_bad(state, other):
    assert closed_at(failing(state), Health(0, other), FIRST, until=120) == math.inf


@pytest.mark.parametrize("state", sorted(SERVING))
def test_nobody_leaves_a_server_that_serves(state):
    assert closed_at(Health(100, state), Health(0, READY), FIRST) == math.inf


@pytest.mark.parametrize("other", [BackendState.RECOVERING, BackendState.UNVERIFIED])
@pytest.mark.parametrize("state", [SLOW, BackendState.UNREADY])
def test_a_server_that_answers_is_left_only_for_one_known_to_be_ready(state, other):
    assert closed_at(failing(state), Health(0, other), FIRST) == math.inf


def test_a_slow_server_is_not_left_for_one_that_was_slow_a_moment_ago():
    other = failing(SLOW, at=97)
    other.report(READY, 99)
    assert move_time(failing(SLOW), other, FIRST, MOVE_WITHIN) == 99 + STEADY_SECONDS


def test_after_an_outage_of_all_the_first_one_back_empties_the_rest_late_and_gradually():
    first, second = failing(SILENT), failing(SILENT)
    first.report(READY, 120)
    assert move_time(second, first, FIRST, MOVE_WITHIN) == 120 + REVIVAL_GRACE
    assert move_time(second, first, LAST, MOVE_WITHIN) == 120 + REVIVAL_GRACE + MOVE_WINDOW


def test_the_window_opens_when_an_alternative_is_first_known_or_ends_its_probation():
    suspect, new = failing(BackendState.UNREADY), Health(0)
    new.report(READY, 150)
    recovered = failing(BackendState.UNREADY, at=90)
    recovered.report(READY, 91)
    recovered.report(READY, 150)
    assert {move_time(suspect, other, FIRST, MOVE_WITHIN) for other in (new, recovered)} == {150}


def test_a_window_that_opens_late_still_spreads_the_fleet():
    """The suspect was slow beside a backend that had only just recovered, and then fell silent."""

    def leaves(slot):
        suspect, other = failing(SLOW), failing(SLOW)
        other.report(READY, 102)
        suspect.report(SILENT, 109)
        return closed_at(suspect, other, slot)

    assert leaves(LAST) - leaves(FIRST) == pytest.approx(MOVE_WINDOW, abs=2 * TICK)


def test_the_window_opens_when_the_alternative_is_known_to_be_ready():
    other = failing(BackendState.UNVERIFIED)
    other.report(READY, 110)
    assert move_time(failing(BackendState.UNREADY), other, FIRST, MOVE_WITHIN) == 110
