"""When a schedule fires, against a clock that is read every quarter of an hour."""

from datetime import UTC, datetime, timedelta
from itertools import islice, takewhile
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace.errors import RequestError
from tailrace_gateway.timetable import MOST_CAUGHT_UP, Timetable
from tailrace_schemas.schedules import NewSchedule

NOW = datetime(2030, 1, 1, tzinfo=UTC)
QUARTER = timedelta(minutes=15)
CHANGES = [
    ("America/New_York", "2024-03-10 07:00"),
    ("America/New_York", "2024-11-03 06:00"),
    ("Australia/Lord_Howe", "2024-04-06 15:00"),  # By half an hour.
    ("Australia/Lord_Howe", "2024-10-05 15:30"),
    ("America/Santiago", "2024-04-07 03:00"),  # At midnight.
    ("America/Santiago", "2024-09-08 04:00"),
    ("Europe/Dublin", "2024-10-27 01:00"),  # Its winter is the exception.
    ("Antarctica/Troll", "2024-10-27 01:00"),  # By two hours.
    ("Pacific/Apia", "2011-12-30 10:00"),  # By a whole day.
]


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def timetable(**wanted):
    return Timetable.of(NewSchedule(None, **wanted), NOW)


def watched(minutes, hours, zone, start, end):
    """The rule in the docs, as someone who watches the clock would apply it."""

    def matches(wall):
        return wall.minute in minutes and (hours is None or wall.hour in hours)

    times, moment = [], start
    furthest = start.astimezone(zone).replace(tzinfo=None)
    while (moment := moment + QUARTER) <= end:
        wall, reached = moment.astimezone(zone).replace(tzinfo=None), False
        while furthest < wall:
            furthest += QUARTER
            reached |= matches(furthest)
        if matches(wall) if hours is None else reached:
            times.append(moment)
    return times


@settings(max_examples=200)
@given(
    st.sampled_from(CHANGES),
    st.sets(st.sampled_from([0, 15, 30, 45]), min_size=1),
    st.none() | st.sets(st.sampled_from([0, 1, 2, 3, 12, 23]), min_size=1),
    st.integers(-3 * 3600, 3 * 3600),
)
def test_times_across_a_change_of_the_clocks_are_the_same_from_any_start(
    change, minutes, hours, seconds
):
    zone, at = change[0], utc(change[1])
    cron = f"{','.join(map(str, minutes))} {','.join(map(str, hours or '*'))} * * *"
    start, end = at + timedelta(seconds=seconds), at + timedelta(hours=26)
    times = timetable(cron=cron, timezone=zone)

    found = list(takewhile(lambda time: time <= end, times.starting(times.after(start))))

    expected = watched(minutes, hours, ZoneInfo(zone), at - timedelta(hours=6), end)
    assert found == [time for time in expected if time > start]


@settings(max_examples=60)
@given(
    st.sampled_from(["* * * * *", "*/7 1-2 * * *", "0 * * * *", "30 1 * * *"]),
    st.integers(0, 30 * 3600),
    st.sampled_from(["skip", "latest", "all"]),
    st.sampled_from([1, 300, 7200]),
)
def test_the_rule_for_missed_times_is_that_of_counting_them(cron, away, missed, grace):
    times = timetable(cron=cron, timezone="America/New_York")
    due = times.after(utc("2024-11-03 03:00"))
    now = due + timedelta(seconds=away)
    passed = list(takewhile(lambda time: time <= now, times.starting(due)))
    most = {"skip": 0, "latest": 1, "all": MOST_CAUGHT_UP}[missed]
    kept = passed[::-1][:most] + [time for time in passed if (now - time).total_seconds() <= grace]

    assert times.first_kept(due, now, missed, grace) == min(kept, default=times.after(now))


def test_years_of_missed_minutes_are_not_counted_one_by_one(monkeypatch):
    looks, after = [], Timetable.after
    monkeypatch.setattr(Timetable, "after", lambda *given: looks.append(1) or after(*given))
    now = NOW + timedelta(days=3000, seconds=30)

    assert timetable(cron="* * * * *").first_kept(NOW, now, "latest", 1) == now.replace(second=0)
    assert len(looks) < 100


@pytest.mark.parametrize(
    ("at", "meant"),
    [
        ("2030-03-10 02:30", "2030-03-10 07:00"),
        ("2030-11-03 01:30", "2030-11-03 05:30"),
        ("2030-11-03 01:30-05:00", "2030-11-03 06:30"),
    ],
)
def test_a_single_time_follows_the_same_rule(at, meant):
    times = timetable(at=datetime.fromisoformat(at), timezone="america/new_york")
    assert list(islice(times.starting(times.after(NOW)), 2)) == [utc(meant)]


@pytest.mark.parametrize(
    ("wanted", "said"),
    [
        ({}, "exactly one of"),
        ({"cron": "@daily", "delay": 0}, "exactly one of"),
        ({"cron": "* * * * * *"}, "five fields"),
        ({"cron": "@reboot"}, "@hourly"),
        ({"cron": "0 24 * * *"}, "Bad hour"),
        ({"cron": "0 0 31 2 *"}, "Bad day-of-month"),
        ({"cron": "0 0 */31 * MON#5"}, "no date"),
        ({"delay": 1, "timezone": "Europe/Pariss"}, "mean Europe/Paris"),
        ({"delay": 1, "timezone": "localtime"}, "no time zone"),
        ({"delay": 1, "timezone": ""}, "no time zone"),
        ({"at": datetime.fromisoformat("0001-01-01 00:00+10:00")}, "ten years"),
    ],
)
def test_a_mistake_is_named(wanted, said):
    with pytest.raises(RequestError, match=said):
        timetable(**wanted)


@settings(max_examples=300)
@given(st.lists(st.just("*") | st.text("0123*/,-#LW\u0663", max_size=5), min_size=5, max_size=5))
def test_any_expression_is_refused_or_has_a_next_time(fields):
    try:
        times = timetable(cron=" ".join(fields), timezone="Europe/Paris")
    except RequestError:
        return
    assert times.after(NOW) > NOW
