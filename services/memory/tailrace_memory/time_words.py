"""The time that an English question is about, such as "last week" or "in March 2024"."""

import calendar
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple


class Period(NamedTuple):
    start: datetime
    end: datetime


type _Reading = Callable[[re.Match[str], datetime], Period]

_MONTHS = "january february march april may june july august september october november december"
_DAYS = "monday tuesday wednesday thursday friday saturday sunday"
_NUMBERS = "one two three four five six seven eight nine ten eleven twelve"
_VAGUE = {"a": 1, "an": 1, "a couple of": 2, "couple of": 2, "a few": 3, "few": 3, "several": 4}
_UNIT_DAYS = {"hour": 1 / 24, "day": 1, "week": 7, "month": 30.44, "year": 365.25}
_SEASONS = {"spring": 3, "summer": 6, "autumn": 9, "fall": 9, "winter": 12}

_MONTH = rf"(?P<month>{_MONTHS.replace(' ', '|')}|jan|feb|mar|apr|jun|jul|aug|sept?|oct|nov|dec)"
_YEAR = r"(?P<year>(?:19|20)\d\d)"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_COUNT = rf"(?P<count>\d{{1,3}}|{'|'.join([*_NUMBERS.split(), *sorted(_VAGUE, reverse=True)])})"
_UNIT = rf"(?P<unit>{'|'.join(_UNIT_DAYS)})s?"

_OF_THE_PAST = re.compile(
    r"\b(?:used to|did(?:n't)? \w+ use to|previous(?:ly)?|former(?:ly)?|original(?:ly)?|at first"
    r"|in the past|no longer|back then|history)\b",
    re.IGNORECASE,
)
# These look back only in the past tense: not in "I need it before Friday".
_OF_ANOTHER_TIME = re.compile(r"\b(?:before|earlier|prior|ever|changed?|until)\b", re.IGNORECASE)
# No bare "-ed", which "I need it delivered" has too.
_PAST_TENSE = re.compile(
    r"\b(?:did|was|were|had|(?:what|who|ha(?:s|ve) (?!it |th)\w+(?: ever)?) \w+[^\We]ed)\b",
    re.IGNORECASE,
)
_OF_THE_CALENDAR = re.compile(rf"\b(?:{_YEAR}|{_MONTH})\b", re.IGNORECASE)
_SURELY_DATED = re.compile(
    rf"\b(?:{_YEAR}|ago|back|last|past|yesterday|since|recently|lately|other)\b", re.IGNORECASE
)
_OF_THE_LATEST = re.compile(r"\b(?:latest|last time|most recent(?:ly)?|newest)\b", re.IGNORECASE)


def is_about_the_past(question: str) -> bool:
    if _OF_THE_PAST.search(question):
        return True
    return any(_OF_ANOTHER_TIME.search(each) for each in _in_the_past_tense(question))


def _in_the_past_tense(question: str) -> list[str]:
    return [each for each in re.split(r"[.?!\n]", question) if _PAST_TENSE.search(each)]


def surely_means_its_period(question: str, naming: str) -> bool:
    """Not so "on Friday" or "in June", which may be still to come, unless the tense tells."""
    if _SURELY_DATED.search(naming):
        return True
    return any(naming in each for each in _in_the_past_tense(question))


def calendar_words(naming: str) -> str:
    """Those that mean the same whenever they were written, as "yesterday" does not."""
    return " ".join(found[0] for found in _OF_THE_CALENDAR.finditer(naming))


def wants_the_latest(question: str) -> bool:
    return _OF_THE_LATEST.search(question) is not None


def period_in(question: str, now: datetime) -> tuple[Period | None, str, str]:
    """The period, in the zone of `now`; the words that name it; and the question without them."""
    for pattern, read in _READINGS:
        if found := pattern.search(question):
            # There is no such date, or a letter matched only by Unicode's rules of case.
            with suppress(ValueError, KeyError, OverflowError):
                start, end = read(found, now)
                period = {
                    "since": Period(start, now),
                    "after": Period(start, now),
                    "before": Period(start.replace(year=1, month=2, day=1), start),
                }.get((found["side"] or "").lower(), Period(start, end))
                return period, found[0], f"{question[: found.start()]} {question[found.end() :]}"
    return None, "", question


def _midnight(moment: datetime) -> datetime:
    return moment.replace(hour=0, minute=0, second=0, microsecond=0)


def _days(first: datetime, count: int = 1) -> Period:
    return Period(_midnight(first), _midnight(first) + timedelta(count))


def _months(now: datetime, year: int, month: int, count: int = 1) -> Period:
    def first_of(number: int) -> datetime:
        return _midnight(now).replace(year=year + number // 12, month=number % 12 + 1, day=1)

    return Period(first_of(month - 1), first_of(month - 1 + count))


def _count(found: re.Match[str]) -> int:
    word = (found["count"] or "one").lower()
    return int(word) if word.isdigit() else _VAGUE.get(word) or _NUMBERS.split().index(word) + 1


def _date(found: re.Match[str], now: datetime) -> Period:
    """With no year, the latest such time that has begun."""
    parts = found.groupdict()
    name = parts["month"].lower()[:3]
    month = int(name) if name.isdigit() else [m[:3] for m in _MONTHS.split()].index(name) + 1
    day = int(parts.get("day") or 0)
    year = int(parts.get("year") or now.year - ((month, day) > (now.month, now.day)))
    if parts.get("last") and not parts.get("year") and month == now.month:
        year -= 1
    whole = _months(now, year, month)
    if not 1 <= month <= 12 or day > calendar.monthrange(year, month)[1]:
        raise ValueError
    return _days(whole.start.replace(day=day)) if day else whole


def _ago(found: re.Match[str], now: datetime) -> Period:
    unit, count = timedelta(_UNIT_DAYS[found["unit"].lower()]), _count(found)
    slack = unit * (2 if found["count"].lower().endswith(("few", "several")) else 0.6)
    if unit == timedelta(1) and slack < unit:
        return _days(now - unit * count)
    return Period(now - unit * count - slack, now - unit * count + slack)


def _lately(found: re.Match[str], now: datetime) -> Period:
    return Period(now - timedelta(_UNIT_DAYS[found["unit"].lower()] * _count(found)), now)


def _this_or_last(found: re.Match[str], now: datetime) -> Period:
    back, unit = found["which"].lower() != "this", found["unit"].lower()
    monday = now - timedelta(now.weekday() + 7 * back)
    if unit in _SEASONS:
        begun = _months(now, now.year - (_SEASONS[unit] > now.month), _SEASONS[unit], 3)
        return _months(now, begun.start.year - (back and begun.end > now), _SEASONS[unit], 3)
    return {
        "week": _days(monday, 7),
        "weekend": _days(monday + timedelta(5), 2),
        "month": _months(now, now.year, now.month - back),
        "year": _months(now, now.year - back, 1, 12),
    }[unit]


def _weekday(found: re.Match[str], now: datetime) -> Period:
    since = (now.weekday() - _DAYS.split().index(found["day"].lower())) % 7
    return _days(now - timedelta(since or 7))


def _reading(pattern: str, read: _Reading) -> tuple[re.Pattern[str], _Reading]:
    lead = r"\b(?:(?P<side>since|after|before) |(?:back )?(?:in|on|during) )?"
    return re.compile(rf"{lead}(?:{pattern})\b", re.IGNORECASE), read


_AFTER_A_PREPOSITION = r"(?:(?<=in )|(?<=during )|(?<=since )|(?<=after )|(?<=before )|(?<=of ))"
_READINGS = [
    _reading(rf"{_YEAR}-(?P<month>\d\d)-(?P<day>\d\d)", _date),
    _reading(rf"(?:the )?{_DAY} (?:of )?{_MONTH}(?:,? {_YEAR})?", _date),
    _reading(rf"{_MONTH} {_DAY}(?:,? {_YEAR})?", _date),
    _reading(rf"{_MONTH},? (?:of )?{_YEAR}", _date),
    _reading(rf"(?:{_AFTER_A_PREPOSITION}|(?P<last>last )){_MONTH}", _date),
    _reading(rf"{_AFTER_A_PREPOSITION}{_YEAR}", lambda f, now: _months(now, int(f["year"]), 1, 12)),
    _reading("the day before yesterday", lambda _, now: _days(now - timedelta(2))),
    _reading("yesterday|last night", lambda _, now: _days(now - timedelta(1))),
    _reading("today|tonight|this (?:morning|afternoon|evening)", lambda _, now: _days(now)),
    _reading(rf"{_COUNT} {_UNIT} (?:ago|back)", _ago),
    _reading(rf"(?:the (?:last|past)|past) (?:{_COUNT} )?{_UNIT}", _lately),
    _reading(
        rf"(?P<which>this|last) (?P<unit>weekend|week|month|year|{'|'.join(_SEASONS)})",
        _this_or_last,
    ),
    _reading(rf"(?:last |(?<=on )|(?<=since ))(?P<day>{_DAYS.replace(' ', '|')})", _weekday),
    _reading("recently|lately|the other day", lambda _, now: Period(now - timedelta(14), now)),
]
