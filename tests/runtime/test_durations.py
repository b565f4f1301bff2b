import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubegate.runtime.durations import flag_duration, parse_duration, readable_duration


@given(st.integers(0, 10**9))
def test_a_duration_shown_for_a_flag_is_read_back_exactly(seconds):
    assert parse_duration(flag_duration(seconds)) == seconds


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (0, "0 ms"),
        (0.0123, "12 ms"),
        (2.54, "2.5 s"),
        (9.99, "10 s"),
        (3601, "1 h"),
        (93784, "1 d 2 h"),
    ],
)
def test_a_duration_at_a_glance(seconds, text):
    assert readable_duration(seconds) == text
