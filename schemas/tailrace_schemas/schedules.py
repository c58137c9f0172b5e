"""Schedules: tasks that the gateway sends at set times."""

from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tailrace_schemas import names
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.facts import Status
from tailrace_schemas.task import Task

SCHEDULE_NAME = names.AGENT
MAX_SCHEDULE_BYTES = 64 << 10
MAX_DELAY_SECONDS = 10 * 366 * 86_400
DEFAULT_GRACE_SECONDS = 300.0

type Overlap = Literal["skip", "wait", "cancel", "allow"]
type Missed = Literal["latest", "skip", "all"]
type ScheduleState = Literal["active", "paused", "stopped", "finished"]
type FiringOutcome = Literal["started", "skipped", "missed", "refused"]


class NewSchedule(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """It has one of `cron`, `at` and `delay`."""

    task: Annotated[Any, Meta(description="A task's data: agent, input, user, session and so on.")]
    cron: Annotated[str, Meta(max_length=256, description="Five fields, or @daily.")] | None = None
    at: Annotated[datetime, Meta(description="In `timezone`, if it has no offset.")] | None = None
    delay: Annotated[float, Meta(ge=0, le=MAX_DELAY_SECONDS, description="Seconds.")] | None = None
    timezone: Annotated[str, Meta(max_length=64, description="An IANA name.")] = "UTC"
    overlap: Annotated[Overlap, Meta(description="If the run before has not ended.")] = "skip"
    missed: Annotated[Missed, Meta(description="Which late times still fire.")] = "latest"
    grace: Annotated[
        float, Meta(ge=1, le=MAX_DELAY_SECONDS, description="Seconds until a time is late.")
    ] = DEFAULT_GRACE_SECONDS


class Firing(Struct, frozen=True):
    """What came of a scheduled time. `missed` stands for all from `time` to the next firing's."""

    time: datetime
    outcome: FiringOutcome
    reason: str = ""
    code: ErrorCode | None = None
    """Why it was refused."""
    run_id: str | None = None
    status: Status | None = None
    """The run's, while the run index has it."""


class ScheduleSummary(Struct, frozen=True):
    id: str
    name: str
    user: str | None
    agent: str
    cron: str | None
    at: datetime | None
    timezone: str
    state: ScheduleState
    reason: str
    """Why it has stopped, or what its next time is waiting for."""
    next_times: list[datetime]
    firings: list[Firing]
    """Newest first. A list of schedules gives one of these, and one next time."""


class Schedule(ScheduleSummary, frozen=True):
    task: Task
    redacted: tuple[str, ...]
    """The kinds of finding that the guardrail reported in its input and context."""
    overlap: Overlap
    missed: Missed
    grace: float
    principal: str
    """The credential whose rights its runs have."""
    created_at: datetime


class ScheduleList(Struct, frozen=True):
    schedules: list[ScheduleSummary]
    next: str | None
    """Pass as `after` for the next page."""
