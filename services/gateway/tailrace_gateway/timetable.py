"""When a schedule fires. No I/O and no clock; every time that goes in or out is an instant.

cronsim matches wall-clock readings. Turning those into instants is done here, so that a change of
the clocks has one rule, whatever the expression and wherever the search starts.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from difflib import get_close_matches
from functools import cache
from itertools import islice
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from tailrace.errors import RequestError
from tailrace_schemas.schedules import MAX_DELAY_SECONDS, Missed, NewSchedule

MOST_CAUGHT_UP = 100

_SECOND = timedelta(seconds=1)
_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}
_FIELDS = "minute, hour, day of month, month and day of week"


@dataclass(frozen=True, slots=True)
class Timetable:
    cron: str | None
    at: datetime | None
    timezone: str

    @classmethod
    def of(cls, wanted: NewSchedule, now: datetime) -> "Timetable":
        """Raise RequestError unless it is well formed."""
        if [wanted.cron, wanted.at, wanted.delay].count(None) != 2:
            raise RequestError("Give a schedule exactly one of cron, at and delay.")
        zone = _zone_named(wanted.timezone)
        if wanted.cron is not None:
            return cls(_checked(wanted.cron, now), None, zone.key)
        if wanted.at is None:
            return cls(None, now + timedelta(seconds=wanted.delay or 0), zone.key)
        # By the wall clock, since an instant in the year 1 or 9999 may have no UTC form.
        away = wanted.at.replace(tzinfo=UTC) - now
        if abs(away.total_seconds()) > MAX_DELAY_SECONDS:
            raise RequestError("at must be within ten years of now.")
        at = wanted.at.astimezone(UTC) if wanted.at.tzinfo else _instant(wanted.at, zone)
        return cls(None, at, zone.key)

    def after(self, moment: datetime) -> datetime | None:
        """The first time that is later than `moment`."""
        if self.cron is None:
            return self.at if self.at and self.at > moment else None
        return _next_match(self.cron, ZoneInfo(self.timezone), moment)

    def starting(self, first: datetime | None) -> Iterator[datetime]:
        while first is not None:
            yield first
            first = self.after(first)

    def first_kept(
        self, due: datetime, now: datetime, missed: Missed, grace: float
    ) -> datetime | None:
        """The first time from `due` on that is still to fire. Those before it are missed."""
        late_before = now - timedelta(seconds=grace)
        if due >= late_before:
            return due
        in_time = self.after(late_before - timedelta.resolution)
        if missed == "skip":
            return in_time
        recent = self._oldest_of_last(1 if missed == "latest" else MOST_CAUGHT_UP, due, now)
        return min(recent, in_time or recent)

    def _oldest_of_last(self, most: int, due: datetime, now: datetime) -> datetime:
        """By bisection, so that a long outage costs little more than a short one."""

        def leaves_few(first: datetime | None) -> bool:
            surplus = next(islice(self.starting(first), most, None), None)
            return surplus is None or surplus > now

        if leaves_few(due):
            return due
        seconds = range((now - due) // _SECOND + 1)
        skipped = bisect_left(
            seconds, True, key=lambda n: leaves_few(self.after(due + n * _SECOND))
        )
        return self.after(due + skipped * _SECOND) or due


def _next_match(cron: str, zone: ZoneInfo, moment: datetime) -> datetime | None:
    local = moment.astimezone(zone)
    walls = CronSim(cron, local.replace(tzinfo=None))
    if len(walls.hours) < 24:
        instants = (_instant(wall, zone) for wall in walls)
        return next((each for each in instants if each > moment), None)

    # What is set for every hour keeps its pace, so both passes of a repeated hour count.
    def in_pass(fold: int) -> datetime | None:
        offset = local.replace(fold=fold).utcoffset() or timedelta()
        for wall in CronSim(cron, (moment.astimezone(UTC) + offset).replace(tzinfo=None)):
            instant = wall.replace(tzinfo=zone, fold=fold).astimezone(UTC)
            if instant > moment and _exists(wall, zone):
                return instant
        return None

    return min(filter(None, map(in_pass, (0, 1))), default=None)


def _instant(wall: datetime, zone: ZoneInfo) -> datetime:
    """When the clocks first show this reading, or jump past it."""
    while not _exists(wall, zone):
        wall = wall.replace(second=0, microsecond=0) + timedelta(minutes=1)
    return wall.replace(tzinfo=zone, fold=0).astimezone(UTC)


def _exists(wall: datetime, zone: ZoneInfo) -> bool:
    return wall.replace(tzinfo=zone).astimezone(UTC).astimezone(zone).replace(tzinfo=None) == wall


def _checked(given: str, now: datetime) -> str:
    cron = _SHORTHANDS.get(given.strip().lower()) or " ".join(given.split())
    if len(cron.split()) != 5:
        shorthands = ", ".join(_SHORTHANDS)
        raise RequestError(f"cron takes five fields: {_FIELDS}. Or one of {shorthands}.")
    try:
        first = next(CronSim(cron, now.replace(tzinfo=None)), None)
    except CronSimError as error:
        raise RequestError(f"cron is not valid: {error}. Its fields are {_FIELDS}.") from None
    if first is None:
        raise RequestError("cron matches no date in the next 50 years.")
    return cron


@cache
def _zones() -> dict[str, str]:
    # `localtime` would mean something else on each gateway.
    return {name.lower(): name for name in available_timezones() - {"localtime"}}


def _zone_named(name: str) -> ZoneInfo:
    if known := _zones().get(name.lower()):
        return ZoneInfo(known)
    close = get_close_matches(name.lower(), _zones(), n=1, cutoff=0.7)
    hint = f"Did you mean {_zones()[close[0]]}?" if close else "Give one like Europe/Paris."
    raise RequestError(f"There is no time zone {name!r}. {hint}")
