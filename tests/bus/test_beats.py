"""Periodic work wakes on shared beats."""

import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace.tasks import until_beat


def seconds_to_beat(now, period):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: now)
        return until_beat(period)


@settings(derandomize=True)
@given(st.floats(0, 1e8), st.sampled_from([0.5, 1, 2, 3, 5]))
def test_a_beat_is_on_the_clocks_multiple_and_no_later_than_a_sleep_would_be(now, period):
    seconds = seconds_to_beat(now, period)
    beats = (now + seconds) / period
    assert beats == pytest.approx(round(beats), abs=1e-6)
    assert 0 < seconds < period + 0.003


def test_a_timer_that_fires_a_little_early_does_not_beat_twice():
    assert seconds_to_beat(99.999, 5) == pytest.approx(5.001)
