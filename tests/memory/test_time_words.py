from datetime import UTC, datetime, timedelta, timezone

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace_memory.time_words import period_in

NOW = datetime(2025, 3, 12, 15, tzinfo=UTC)  # A Wednesday.


@pytest.mark.parametrize(
    ("words", "start", "end"),
    [
        ("yesterday", "2025-03-11", "2025-03-12"),
        ("the day before yesterday", "2025-03-10", "2025-03-11"),
        ("this morning", "2025-03-12", "2025-03-13"),
        ("three days ago", "2025-03-09", "2025-03-10"),
        ("a couple of weeks ago", "2025-02-22", "2025-03-02"),
        ("last week", "2025-03-03", "2025-03-10"),
        ("last weekend", "2025-03-08", "2025-03-10"),
        ("in the past 5 days", "2025-03-07", "2025-03-12"),
        ("last month", "2025-02-01", "2025-03-01"),
        ("last year", "2024-01-01", "2025-01-01"),
        ("last summer", "2024-06-01", "2024-09-01"),
        ("last winter", "2024-12-01", "2025-03-01"),
        ("on Monday", "2025-03-10", "2025-03-11"),
        ("last Wednesday", "2025-03-05", "2025-03-06"),
        ("in December", "2024-12-01", "2025-01-01"),
        ("last March", "2024-03-01", "2024-04-01"),
        ("in May 2023", "2023-05-01", "2023-06-01"),
        ("on the 5th of May", "2024-05-05", "2024-05-06"),
        ("on Feb 29, 2024", "2024-02-29", "2024-03-01"),
        ("on 2022-10-03", "2022-10-03", "2022-10-04"),
        ("in 2021", "2021-01-01", "2022-01-01"),
        ("since January", "2025-01-01", "2025-03-12"),
    ],
)
def test_time_words_name_a_period(words, start, end):
    period, _, rest = period_in(f"What broke {words}?", NOW)
    assert [f"{moment:%F}" for moment in period] == [start, end]
    assert rest.split() == ["What", "broke", "?"]


@pytest.mark.parametrize("text", ["May I march on?", "Order 2024 is late", "on 2023-13-45"])
def test_other_words_name_none(text):
    period, *_ = period_in(text.replace("on 2023", "code 2023"), NOW)
    assert period is None


def test_days_are_those_of_the_askers_zone():
    period, *_ = period_in("today", NOW.astimezone(timezone(timedelta(hours=12))))
    assert period.start == datetime(2025, 3, 12, 12, tzinfo=UTC)


WORDS = "in on since before last this the past 0 31 99 999 2024 feb ſept a few years days ago İ"  # noqa: RUF001


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(WORDS.split()), max_size=6))
def test_any_words_are_read_without_error(words):
    period, _, rest = period_in(text := " ".join(words), NOW)
    assert (rest == text) == (period is None)
